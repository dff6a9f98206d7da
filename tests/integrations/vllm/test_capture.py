"""Image files go through a real vLLM engine and our plugin, and the learner's pixels must equal vLLM's."""

import asyncio
import dataclasses
import gc
import io
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError, rollout
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.core.runs import Tokens, find_runs
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.vllm import capture, captured_record
from nemo_automodel_patch.integrations.vllm import images as image_reader
from nemo_automodel_patch.media.registry import modality_of
from nemo_automodel_patch.rollout import ImageSettings, Level, Record
from tests.support.cpu_engine import release
from tests.support.vllm_checkpoints import write_checkpoint
from tests.support.vllm_engine import IMAGE, one_token, prompt, start, tower_input
from tests.support.vllm_images import awkward_files, data_url, page, photo

needs_vllm = pytest.mark.vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(folder):
    return start(folder, allowed_local_media_path=str(folder))


def generate(engine, images):
    return engine[0].generate([prompt(images)], one_token(), use_tqdm=False)[0]


def sent(engine):
    return [feature.data for feature in engine[1].requests[-1].mm_features]


def counts(output):
    return [
        run.length for run in find_runs(output.prompt_token_ids, Tokens(IMAGE, IMAGE + 1, IMAGE + 2), has_media=True)
    ]


def defaults(folder):
    """What a user of this vLLM release passes, with no record to go by."""
    newer = {"resize": "uint8", "color_key": True} if release() >= (0, 35) else {}
    return ImageSettings.from_checkpoint(folder, max_model_len=8192, **newer)


def assert_same_pixels(batch, items):
    for index, (ours, item) in enumerate(
        zip(modality_of("image").views(batch.pixel_values, batch.record), items, strict=True)
    ):
        assert torch.equal(ours, tower_input(item)), f"image {index}"


@needs_vllm
@pytest.mark.parametrize("route", ["chat", "generate"])
def test_files_of_every_kind_give_vllms_pixels(engine, folder, route):
    paths = []
    for name, content in awkward_files().items():
        paths.append(folder / name)
        paths[-1].write_bytes(content)
    engine[0].reset_mm_cache()
    if route == "chat":
        urls = [path.as_uri() if index % 2 else data_url(path.read_bytes()) for index, path in enumerate(paths)]
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        output = engine[0].chat([{"role": "user", "content": content}], one_token(), use_tqdm=False)[0]
    else:
        output = generate(engine, [Image.open(io.BytesIO(path.read_bytes())) for path in paths])

    assert_same_pixels(rollout.reproduce(paths, counts(output), defaults(folder)), sent(engine))
    record = captured_record(output)
    assert {image.settings for image in record} == {defaults(folder)}
    assert all(image.source for image in record)
    batch = rollout.reproduce(paths, counts(output), ImageSettings(), Record.from_json(record.to_json()))
    assert_same_pixels(batch, sent(engine))
    assert batch.levels == [Level.PIXELS] * len(paths)


@needs_vllm
def test_the_cache_keeps_an_earlier_size(engine, folder):
    images = [photo(1536, 2048, seed) for seed in range(3)]
    first = generate(engine, images)
    items = sent(engine)
    assert counts(first) == [2700] * 3
    assert_same_pixels(rollout.reproduce(images, counts(first), defaults(folder)), items)

    again = generate(engine, images[1:2])
    assert sent(engine) == [None]  # a hit carries no pixels
    assert counts(again) == [2700] != [grid.tokens for grid in rollout.plan([(1536, 2048)], defaults(folder))]
    assert captured_record(again)[0].index == 0
    assert_same_pixels(rollout.reproduce(images[1:2], [2700], ImageSettings(), captured_record(again)), items[1:2])
    assert_same_pixels(rollout.reproduce(images[1:2], [2700], defaults(folder)), items[1:2])

    engine[0].reset_mm_cache()
    assert captured_record(generate(engine, images[1:2])).token_counts == [3072]
    assert captured_record(again).token_counts == [2700]


@needs_vllm
def test_a_record_settles_twin_grids_for_settings_that_were_not_observed(folder):
    engine = start(folder, max_model_len=2048)
    images = [photo(1024, 1024, seed) for seed in range(2)]
    output = generate(engine, images)
    assert counts(output) == [992, 992]
    with pytest.raises(AlignmentError, match="Several grids"):
        rollout.reproduce(images, counts(output), defaults(folder))
    assert_same_pixels(
        rollout.reproduce(images, counts(output), ImageSettings(), captured_record(output)), sent(engine)
    )


@needs_vllm
def test_static_tiles(tmp_path):
    engine = start(write_checkpoint(tmp_path, dynamic=False))
    images = [page(600, 900), photo(200, 200)]
    output = generate(engine, images)
    batch = rollout.reproduce(images, counts(output), defaults(tmp_path))
    assert batch.num_patches.tolist() == [7, 1]
    assert_same_pixels(batch, sent(engine))
    levels = rollout.verify(batch.pixel_values, None, counts(output), ImageSettings(), record=captured_record(output))
    assert levels == [Level.PIXELS] * 2


@needs_vllm
def test_a_bfloat16_generator_without_caches(tmp_path):
    folder = write_checkpoint(tmp_path, dtype="bfloat16")
    in_floats = {} if release() < (0, 29) else {"mm_device_do_normalize": False}
    engine = start(folder, dtype="bfloat16", mm_processor_cache_gb=0, enable_prefix_caching=False, **in_floats)
    images = [page(300, 500), photo(300, 500)]
    output = generate(engine, images)
    batch = rollout.reproduce(images, counts(output), ImageSettings(), captured_record(output))
    assert batch.levels == [Level.PIXELS] * 2
    assert torch.equal(batch.pixel_values.bfloat16(), torch.cat([tower_input(item) for item in sent(engine)]))


@needs_vllm
@pytest.mark.parametrize("kind", ["shm", "processor_only"])
def test_the_other_kinds_of_cache(folder, kind):
    options = {"mm_processor_cache_type": "shm"} if kind == "shm" else {"_api_process_count": 2}
    engine = start(folder, mm_processor_cache_gb=0.02, **options)
    images = [photo(64, 64, seed) for seed in range(2)]
    try:
        for request in (images[:1], images):
            output = generate(engine, request)
            assert [("address" in item) for item in sent(engine)] == [kind == "shm"] * len(request)
            batch = rollout.reproduce(request, counts(output), ImageSettings(), captured_record(output))
            assert batch.levels == [Level.PIXELS] * len(request)
    finally:
        engine[0].renderer.shutdown()


@needs_vllm
def test_concurrent_requests_with_equal_ids_keep_their_own_records(folder):
    images = [photo(64, 64, seed % 3) for seed in range(6)]

    async def serve():
        llm, _ = start(folder, asynchronous=True)

        async def finish(index):
            outputs = llm.generate(prompt([images[index]]), one_token(n=2), f"request-{index}")
            return [output async for output in outputs][-1]

        try:
            return await asyncio.gather(*map(finish, range(len(images))))
        finally:
            llm.shutdown()

    for image, output in zip(images, asyncio.run(serve()), strict=True):
        assert output.finished
        assert rollout.reproduce([image], [256], ImageSettings(), captured_record(output)).levels == [Level.PIXELS]


@needs_vllm
def test_pinned_images_pass_through_vllm_unchanged(engine, folder):
    pinned = rollout.pin(
        [photo(1536, 2048, 7), photo(2048, 2048), photo(3000, 2000), page(40, 70)], defaults(folder), 50
    )
    generate(engine, pinned)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (ImageSettings().mean, ImageSettings().std))
    for image, item in zip(pinned, sent(engine), strict=True):
        restored = ((tower_input(item)[0] * std + mean) * 255).round().byte().permute(1, 2, 0)
        assert restored.shape[:2] == image.size[::-1]
        assert restored.numpy().tobytes() == image.tobytes()


@needs_vllm
def test_expanded_ids_are_expanded_again_and_caught(engine):
    image = photo(480, 640, seed=8)
    again = prompt([image]) | {"prompt_token_ids": generate(engine, [image]).prompt_token_ids}
    output = engine[0].generate([again], one_token(), use_tqdm=False)[0]
    assert output.prompt_token_ids.count(IMAGE) == 599
    with pytest.raises(AlignmentError, match="599 placeholders, but 480x640 pixels give 300"):
        rollout.reproduce([image], [599], ImageSettings(), captured_record(output))


@needs_vllm
def test_the_plugin_changes_nothing_that_vllm_sends_but_the_names_for_its_caches(engine):
    from vllm.v1.serial_utils import MsgpackEncoder

    def request():
        engine[0].reset_mm_cache()
        output = generate(engine, [photo(100, 200), page(50, 50)])
        last = engine[1].requests[-1]
        assert all(feature.identifier.startswith(feature.mm_hash) for feature in last.mm_features)
        features = [dataclasses.replace(feature, identifier="") for feature in last.mm_features]
        return output, list(map(bytes, MsgpackEncoder().encode([last.prompt_token_ids, features])))

    try:
        nemo_automodel_patch.revert()
        unwatched, stock = request()
    finally:
        entry_points(group="vllm.general_plugins")["nemo_automodel_patch"].load()()
    watched, patched = request()
    assert nemo_automodel_patch.status()["vllm-capture"].state == "live"
    assert patched == stock
    assert (captured_record(unwatched), len(captured_record(watched))) == (None, 2)


@needs_vllm
def test_text_has_an_empty_record(engine):
    assert captured_record(generate(engine, [])) == Record()


@needs_vllm
def test_a_failure_to_record_never_fails_a_request(engine, monkeypatch, caplog):
    monkeypatch.setattr(image_reader, "read_item", lambda *_: 1 / 0)
    output = generate(engine, [photo(70, 70, seed=9)])
    assert output.finished and captured_record(output) is None
    assert "could not record" in caplog.text


@needs_vllm
def test_memory_is_bounded(engine, monkeypatch):
    monkeypatch.setattr(capture, "_requests", capture.Recent(6))
    generate(engine, [photo(32, 32, seed=5)])  # the model runner may hold on to its last request
    engine[1].requests.clear()
    gc.collect()
    before = len(capture._places)
    outputs = [generate(engine, [photo(32, 32, seed)]) for seed in range(5)]
    assert [captured_record(output) is None for output in outputs] == [True, True, False, False, False]
    engine[1].requests.clear()
    gc.collect()
    assert len(capture._places) == before


@needs_vllm
def test_an_unknown_vllm_is_refused():
    with pytest.raises(UnsupportedUpstreamError, match="is gone"):
        capture.install(SimpleNamespace(), Edits())


def test_the_least_recently_used_goes_first():
    recent = capture.Recent(4)
    recent.put("a", 1, weight=2)
    recent.put("b", 2)
    recent.put("b", 3, weight=2)
    recent.get("a")
    recent.put("c", 4)
    assert ([recent.get(key) for key in "abc"], recent.weight) == ([1, None, 4], 3)
