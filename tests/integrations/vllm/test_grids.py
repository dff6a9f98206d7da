"""With the package, an image's size and token count tell which grid vLLM gave it. On stock they do not."""

import asyncio
import dataclasses
import random
from collections import Counter

import pytest
import requests
import torch

from nemo_automodel_patch import AlignmentError, rollout
from nemo_automodel_patch.integrations.vllm import captured_record, observe, read_render_reply
from nemo_automodel_patch.integrations.vllm.grids import gives_one_grid
from nemo_automodel_patch.media.image.geometry import candidates
from nemo_automodel_patch.rollout import ImageSettings, Level, Record
from tests.rollout.test_geometry import header, random_sizes, vllm_grids, vllm_tiler
from tests.support.omni import stock
from tests.support.vllm_checkpoints import write_checkpoint
from tests.support.vllm_engine import chat, one_token, prompt, server, start, tower_input
from tests.support.vllm_images import data_url, encoded, photo

pytestmark = pytest.mark.vllm

CONTEXT, TOKENS = 230, 110
SQUARE = photo(480, 480)
# Beside these, stock vLLM shrinks the square to 20x22 and to 22x20 patches.
NEIGHBOURS = photo(480, 576, seed=1), photo(448, 448, seed=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), min_num_patches=16)


@pytest.fixture(scope="module")
def engines(folder):
    return [start(folder, max_model_len=CONTEXT) for _ in NEIGHBOURS]


def square_in(engines):
    """The pixels that each engine's tower gets for the square, with the last request's output."""
    pixels = []
    for (llm, core), neighbour in zip(engines, NEIGHBOURS, strict=True):
        llm.reset_mm_cache()
        llm.generate(prompt([SQUARE, neighbour]), one_token(), use_tqdm=False)
        pixels.append(tower_input(core.requests[-1].mm_features[0].data))
        # Alone, it now comes from the processor's cache at that size.
        (output,) = llm.generate(prompt([SQUARE]), one_token(), use_tqdm=False)
        (feature,) = core.requests[-1].mm_features
        assert feature.data is None and feature.mm_position.get_num_embeds() == TOKENS
    return pixels, output


def test_two_stock_engines_hold_one_picture_on_two_grids_of_one_length(engines):
    with stock():
        pixels, _ = square_in(engines)
        settings = observe(engines[0][0])
    assert {each.shape[2:] for each in pixels} == {(320, 352), (352, 320)}
    assert not settings.one_grid
    with pytest.raises(AlignmentError, match="Several grids"):
        rollout.reproduce([SQUARE], [TOKENS], settings)


def test_two_engines_hold_the_pixels_that_the_learner_makes_without_a_record(engines):
    pixels, output = square_in(engines)
    settings = observe(engines[0][0])
    batch = rollout.reproduce([SQUARE], [TOKENS], settings)
    assert all(torch.equal(each, batch.pixel_values) for each in pixels)
    assert rollout.verify(pixels[0], None, [TOKENS], settings, images=[SQUARE]) == [Level.GEOMETRY]
    with pytest.raises(AlignmentError) as caught:
        rollout.verify(pixels[0].transpose(2, 3), None, [TOKENS], settings, images=[SQUARE])
    assert caught.value.code == "transposed"

    assert batch.record[0].settings == captured_record(output)[0].settings
    assert Record.from_tensor(batch.record.to_tensor()) == Record.from_json(batch.record.to_json()) == batch.record
    assert "one_grid" not in batch.record.to_json()


def test_report_mode_leaves_both_grids_and_is_observed_to(engines, report_mode):
    assert len({each.shape for each in square_in(engines)[0]}) == 2
    assert not observe(engines[0][0]).one_grid


@pytest.mark.parametrize("way", ["chat", "asynchronous", "server"])
def test_every_way_in_gives_the_one_grid(folder, engines, way):
    settings, pixels = observe(engines[0][0]), []
    requests_urls = [[data_url(encoded(image)) for image in (SQUARE, neighbour)] for neighbour in NEIGHBOURS]
    options = {"max_model_len": CONTEXT, "mm_processor_cache_gb": 0}

    async def asynchronously():
        llm, core = start(folder, asynchronous=True, **options)
        for number, neighbour in enumerate(NEIGHBOURS):
            async for _ in llm.generate(prompt([SQUARE, neighbour]), one_token(), f"request-{number}"):
                pass
            pixels.append(tower_input(core.requests[-1].mm_features[0].data))

    if way == "asynchronous":
        asyncio.run(asynchronously())
    elif way == "chat":
        for (llm, core), urls in zip(engines, requests_urls, strict=True):
            llm.reset_mm_cache()
            chat(llm, urls)
            pixels.append(tower_input(core.requests[-1].mm_features[0].data))
    else:
        with server(folder, **options) as address:
            for urls in requests_urls:
                content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
                body = {"model": "toy", "messages": [{"role": "user", "content": content}]}
                reply = read_render_reply(
                    requests.post(f"{address}/v1/chat/completions/render", json=body).text, settings
                )
                height, width = reply.record[0].size
                pixels.append(reply.pixel_values[:1, :, :height, :width])
    wanted = rollout.reproduce([SQUARE], [TOKENS], settings).pixel_values
    assert [torch.equal(each, wanted) for each in pixels] == [True, True]


@pytest.mark.parametrize(("least", "most"), [(1024, 13312), (4, 0), (256, 4096)])
def test_no_count_changes_and_the_learner_knows_every_grid(engines, least, most):
    """docs/rollout.md states the figures that this prints for the released limits."""
    draw, tally = random.Random(0), Counter()
    learner = ImageSettings(min_num_patches=least, max_num_patches=most, one_grid=True)
    unpatched = dataclasses.replace(learner, one_grid=False)
    for _ in range(1000 if most == 13312 else 150):
        context = draw.choice([4096, 8192, 16384, 32768] if most == 13312 else [600, 1000, 2048, 4096])
        limits, sizes = dataclasses.replace(learner, max_model_len=context), random_sizes(draw)
        try:
            before = vllm_grids(sizes, limits)
        except (ValueError, ZeroDivisionError):
            continue
        tiler = vllm_tiler(limits)
        chosen = tiler.compute_params(list(map(header, sizes)), tiler.max_num_tokens_available(0))
        after = [(*image.patch_size[::-1], image.num_embeddings, 1) for image in chosen]
        assert rollout.plan(sizes, limits) == after
        for size, old, new in zip(sizes, before, after, strict=True):
            assert new[2] == old[2] == new[0] * new[1] // 4
            assert candidates(size, new[2], learner) == [new] or not new[2]
            (whole,) = vllm_grids([size], dataclasses.replace(limits, max_model_len=2**30))
            assert new == old or old != whole
            twins = len(candidates(size, old[2], unpatched)) > 1
            tally.update(images=1, shrunk=old != whole, twins=twins, moved=new != old)
    print(dict(tally))
    assert 0 < tally["moved"] < tally["twins"]


@pytest.mark.parametrize("least", [1, 4, 16, 77, 1000, 1024])
def test_the_probe_tells_a_patched_tiler_from_stock_and_from_one_with_other_limits(engines, least):
    limits = ImageSettings(min_num_patches=least)
    tiler = vllm_tiler(limits)
    assert gives_one_grid(tiler, limits)
    assert not gives_one_grid(tiler, dataclasses.replace(limits, max_num_patches=13000))
    with stock():
        assert not gives_one_grid(tiler, limits)
