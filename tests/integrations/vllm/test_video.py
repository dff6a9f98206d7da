"""`observe`, `plan`, `reproduce`, `verify` and the record for video, against vLLM's real loader and processor."""

import dataclasses
import functools
from importlib.metadata import version

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.vllm import captured_record, observe
from nemo_automodel_patch.rollout import Level, Record, VideoSettings, plan, reproduce, verify
from tests.support import vllm_engine, vllm_media
from tests.support.media_files import VIDEOS, decoded, video_file, waveform
from tests.support.vllm_images import photo
from tests.support.vllm_media import IMAGE, chat, counts, generate, tower_frames

pytestmark = pytest.mark.vllm


@functools.cache
def engine(sampling=(), **video):
    options = {"media_io_kwargs": {"video": dict(sampling)}, "mm_processor_cache_gb": 0}
    llm, core = vllm_engine.start(vllm_media.checkpoint(**video), **options)
    return llm, core, observe(llm, modality="video")


def assert_vllms_frames(made, items):
    for ours, item in zip(made.pixel_values_videos, items, strict=True):
        theirs = tower_frames(item)
        assert torch.equal(ours, theirs if len(theirs) > 1 else theirs.expand(2, -1, -1, -1))


@pytest.mark.parametrize("name", VIDEOS)
def test_a_file_gives_vllms_frames_with_a_record_and_without(name):
    llm, core, settings = engine()
    if "one frame" in name and version("vllm") == "0.29.0":
        pytest.skip("this vLLM decodes nothing of such a file, and refuses the request")
    file = VIDEOS[name]()
    output, items = chat(llm, core, "video", file)
    made = reproduce([file], counts(output, IMAGE), settings)
    assert_vllms_frames(made, items)
    (video,), fields = made.record.videos, items[0].get_data()
    assert (list(video.frames), video.frame_ms) == (fields["frames_indices"].tolist(), fields["frame_duration_ms"])
    assert made.levels == [Level.GEOMETRY]

    record = Record.from_json(captured_record(output).to_json())
    made = reproduce([file], counts(output, IMAGE), VideoSettings(), record)  # its settings win
    assert_vllms_frames(made, items)
    assert made.levels == [Level.PIXELS]


def test_a_phones_rotation_flag_is_applied():
    llm, core, _ = engine()
    _, (item,) = chat(llm, core, "video", VIDEOS["mp4 from an upright phone"]())
    height, width = tower_frames(item).shape[2:]
    assert height > width  # so the comparison above is of turned frames


@pytest.mark.parametrize("sampling", [{"num_frames": 5}, {"fps": 1.5}, {"num_frames": -1}], ids=str)
def test_the_engines_sampling_is_observed(sampling):
    llm, core, settings = engine(tuple(sampling.items()))
    file = video_file(45)
    output, items = chat(llm, core, "video", file)
    assert_vllms_frames(reproduce([file], counts(output, IMAGE), settings), items)
    assert plan([(45, 48, 80, 10)], settings)[0].frames == tuple(items[0].get_data()["frames_indices"].tolist())


GEOMETRIES = [
    {},
    {"video_target_num_patches": 1024},
    {"video_target_num_patches": 90, "video_maintain_aspect_ratio": False},
    {"video_target_num_patches": None, "video_target_img_size": 100},
    {"video_target_num_patches": None},
    {"video_temporal_patch_size": 1},
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_counts_and_sizes_are_vllms_at_every_length_and_shape(geometry):
    llm, core, _ = engine((("num_frames", 2),), **geometry)
    settings = VideoSettings.from_checkpoint(vllm_media.checkpoint(**geometry))
    shapes = [(72, 128), (128, 72), (64, 64), (48, 64), (9, 300), (300, 2), (64, 96), (33, 35)]
    for number, (height, width) in zip([1, 2, 3, 4, 5, 6, 7, 3], shapes, strict=True):
        output, (item,) = generate(llm, core, "a<video>", video=[decoded(number, height, width)])
        (planned,) = plan([(number, height, width, 2)], settings)
        assert (list(planned.token_counts), planned.size) == (counts(output, IMAGE), tower_frames(item).shape[2:])


@pytest.fixture(scope="module")
def two():
    """Two videos of one size, with the first's length odd, and what vLLM made of them."""
    llm, core, settings = engine()
    videos = [decoded(3, seed=1), decoded(3, seed=2)]
    output, items = generate(llm, core, "a<video>b<video>", video=videos)
    return videos, counts(output, IMAGE), settings, captured_record(output), items


def test_verify_earns_each_level(two):
    videos, lengths, settings, record, items = two
    own = list(map(tower_frames, items))
    assert verify(own, None, lengths, settings) == [Level.COUNT] * 2
    assert verify(own, None, lengths, settings, images=videos) == [Level.GEOMETRY] * 2
    assert verify(own, None, lengths, settings, images=videos, record=record) == [Level.PIXELS] * 2
    assert verify(torch.cat(own), None, lengths, settings, num_frames=[3, 3], record=record) == [Level.PIXELS] * 2


def test_other_frames_of_the_same_count_are_refused(two):
    videos, lengths, settings, record, items = two
    own, (frames, metadata) = list(map(tower_frames, items)), videos[0]
    edited = frames.copy()
    edited[1, 0, 0, 0] ^= 1
    other_arithmetic = dataclasses.replace(settings, resize={"uint8": "float32", "float32": "uint8"}[settings.resize])
    faults = [
        ("reordered", lambda: reproduce(videos[::-1], lengths, settings, record)),
        ("other-frames", lambda: reproduce([(edited, metadata), videos[1]], lengths, settings, record)),
        ("other-frames", lambda: reproduce([(frames, metadata | {"fps": 4}), videos[1]], lengths, settings, record)),
        ("image-count", lambda: reproduce(videos[:1], lengths, settings, record)),
        ("video", lambda: reproduce([decoded(5), videos[1]], lengths, settings)),
        ("reordered", lambda: verify(own[::-1], None, lengths, settings, record=record)),
        ("other-frames", lambda: verify([own[0].flip(0), own[1]], None, lengths, settings, images=videos)),
        ("other-frames", lambda: verify(own, None, lengths, other_arithmetic, images=videos)),
        (
            "other-frames",
            lambda: verify(torch.cat(own)[:5], None, lengths[:3], settings, num_frames=[3, 2], record=record),
        ),
    ]
    for code, fault in faults:
        with pytest.raises(AlignmentError) as raised:
            fault()
        assert raised.value.code == code


@pytest.mark.parametrize("order", [("video", "image", "audio"), ("audio", "image", "video", "image")], ids=str)
def test_the_record_follows_the_prompt_across_kinds(order):
    tags = {"image": "<image>", "video": "<video>", "audio": "<so_embedding>"}
    sources = {"image": photo(64, 64), "video": decoded(2), "audio": waveform(3200)}
    media = {name: [source] * order.count(name) for name, source in sources.items()}
    output, _ = generate(*engine()[:2], "a".join(map(tags.get, order)), **media)
    record = Record.from_tensor(captured_record(output).to_tensor())
    assert record.ordered and [entry.kind.replace("sound", "audio") for entry in record.entries] == list(order)
    assert [image.index for image in record] == list(range(order.count("image")))


def test_a_cached_video_keeps_its_record():
    llm, core = vllm_engine.start(vllm_media.checkpoint())
    file = video_file(4)
    (first, _), (second, items) = chat(llm, core, "video", file), chat(llm, core, "video", file)
    assert items == [None] and captured_record(second).videos == captured_record(first).videos != ()


def test_a_server_is_observed_as_its_engine_is():
    *_, settings = engine()
    with vllm_engine.server(vllm_media.checkpoint()) as address:
        expected = VideoSettings(target_patches=vllm_media.TARGET_PATCHES, tile_size=64)
        assert observe(address, modality="video", expected=expected) == settings
        with pytest.raises(UnsupportedUpstreamError, match="it made frames of 64x96 pixels"):
            observe(address, modality="video")
        with pytest.raises(UnsupportedUpstreamError, match="not those that num_frames=8"):
            observe(address, modality="video", expected=dataclasses.replace(expected, num_frames=8))


def test_a_server_whose_context_is_too_short_for_a_whole_video_is_observed():
    *_, settings = engine(video_target_num_patches=1024)
    with vllm_engine.server(vllm_media.checkpoint(video_target_num_patches=1024), max_model_len=2048) as address:
        assert observe(address, modality="video", expected=VideoSettings(tile_size=64)) == settings


def test_pruning_is_refused_by_name():
    llm, _ = vllm_engine.start(vllm_media.checkpoint(), video_pruning_rate=0.5)
    with pytest.raises(UnsupportedUpstreamError, match=r"`video_pruning_rate` is 0\.5"):
        observe(llm, modality="video")
    with (
        vllm_engine.server(vllm_media.checkpoint(), video_pruning_rate=0.5) as address,
        pytest.raises(UnsupportedUpstreamError, match="video_pruning_rate"),
    ):
        observe(address, modality="video", expected=VideoSettings(target_patches=vllm_media.TARGET_PATCHES))
