import dataclasses
import inspect
import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nemo_automodel_patch.media.image.geometry import candidates, one_grid, plan_unshared, reachable
from nemo_automodel_patch.rollout import ImageSettings, plan
from tests.support.vllm_images import COMMON_SIZES

CASES = json.loads(Path(__file__).with_name("vllm_geometry.json").read_text())["cases"]
LIMITS = ("max_model_len", "min_num_patches", "max_num_patches")

sides = st.one_of(st.integers(1, 5000), st.integers(1, 300).map(lambda patches: patches * 16), st.integers(1, 40_000))
sizes = st.one_of(st.tuples(sides, sides), sides.map(lambda side: (side, side)), st.sampled_from(COMMON_SIZES))
limits = st.builds(
    ImageSettings,
    max_model_len=st.integers(64, 40_000),
    min_num_patches=st.sampled_from([4, 256, 1000, 1024]),
    max_num_patches=st.sampled_from([0, 512, 1024, 4096, 13312]),
)


def vllm_tiler(limits):
    from vllm.transformers_utils.processors.nano_nemotron_vl import DynamicResolutionImageTiler

    numbers = {name: getattr(limits, name) for name in LIMITS}
    return DynamicResolutionImageTiler(
        **numbers, patch_size=16, downsample_ratio=0.5, norm_mean=limits.mean, norm_std=limits.std
    )


def header(size):
    """An image that has a size and no memory."""
    image = Image.Image()
    image._size = size[::-1]
    return image


def vllm_grids(sizes, limits, text_tokens=0):
    tiler = vllm_tiler(limits)
    compute = inspect.unwrap(type(tiler).compute_params)  # stock's
    chosen = compute(tiler, list(map(header, sizes)), tiler.max_num_tokens_available(text_tokens))
    return [(*image.patch_size[::-1], image.num_embeddings, 1) for image in chosen]


def random_sizes(draw):
    return [
        draw.choice(COMMON_SIZES) if draw.random() < 0.5 else (draw.randint(64, 4096), draw.randint(64, 4096))
        for _ in range(draw.randint(1, 6))
    ]


def test_plan_matches_every_recorded_request():
    assert len(CASES) == 300
    for case in CASES:
        sizes = [size[::-1] for size in case["images_wh"]]
        request = sizes, ImageSettings(**{name: case[name] for name in LIMITS}), case["text_tokens"]
        if "error" in case:
            with pytest.raises(ValueError, match=r"too thin|need at least"):
                plan(*request)
        else:
            grids = plan(*request)
            assert [[grid.width, grid.height] for grid in grids] == case["grids_wh"], case
            assert [grid.tokens for grid in grids] == case["tokens"], case


@given(sizes, limits)
@settings(max_examples=15)
def test_with_one_grid_each_count_that_can_occur_has_one_candidate_whatever_the_context(size, limits):
    grids = reachable(size, limits, most=400)
    for tokens in {grid.tokens for grid in grids}:
        (grid,) = candidates(size, tokens, dataclasses.replace(limits, one_grid=True, max_model_len=1))
        assert grid in grids and grid.tokens == tokens and grid == one_grid(size, tokens, limits)
    assert one_grid(size, 0, limits) is None


def test_every_recorded_grid_is_a_candidate():
    for case in CASES:
        limits = ImageSettings(**{name: case[name] for name in LIMITS})
        for size, grid, tokens in zip(
            case["images_wh"], case.get("grids_wh", []), case.get("tokens", []), strict=False
        ):
            assert not tokens or (*grid[::-1], tokens, 1) in candidates(tuple(size[::-1]), tokens, limits), case


@pytest.mark.parametrize("size", [(0, 5), (5, -1), (5.5, 5), (5,), 5, "ab"])
def test_a_bad_size_is_named(size):
    with pytest.raises(ValueError, match="image 1: a size is two positive"):
        plan([(5, 5), size], ImageSettings())


def test_no_images_no_grids():
    assert plan([], ImageSettings()) == []


@given(st.lists(st.sampled_from(COMMON_SIZES), min_size=1, max_size=6), st.sampled_from([512, 2048, 16384]))
@settings(max_examples=30)
def test_the_unshared_plan_is_transformers(sizes, context):
    module = pytest.importorskip("transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni")
    budget = max(min(max(4 * (context - 4), 1024 * len(sizes)), 13312), 1024)
    expected = [module.get_patch_grid_size(*size, 16, 2, 1024, budget) for size in sizes]
    assert [grid[:2] for grid in plan_unshared(sizes, ImageSettings(max_model_len=context))] == expected


@pytest.mark.vllm
@given(st.lists(sizes, min_size=1, max_size=8), limits, st.sampled_from([0, 0, 100, 3000]))
@settings(max_examples=400)
def test_plan_is_vllms_tiler(sizes, limits, text_tokens):
    try:
        expected = vllm_grids(sizes, limits, text_tokens)
    except (ValueError, ZeroDivisionError):
        with pytest.raises(ValueError, match=r"too thin|need at least"):
            plan(sizes, limits, text_tokens)
    else:
        assert plan(sizes, limits, text_tokens) == expected


@pytest.mark.vllm
@given(st.one_of(sizes, st.tuples(st.integers(1, 24), st.integers(1, 24)).map(lambda n: (n[0] * 96, n[1] * 96))))
@settings(max_examples=300)
def test_static_tiles_are_vllms(size):
    from vllm.transformers_utils.processors.internvl import calculate_internvl_targets, get_internvl_target_ratios

    for most, thumbnail in ((12, True), (6, False), (1, True), (24, True)):
        tiles, width, height = calculate_internvl_targets(
            orig_width=size[1],
            orig_height=size[0],
            target_ratios=get_internvl_target_ratios(1, most),
            image_size=512,
            use_thumbnail=thumbnail,
        )
        limits = ImageSettings(dynamic=False, max_tiles=most, thumbnail=thumbnail)
        assert plan([size], limits) == [(height // 16, width // 16, 256 * tiles, tiles)]


@pytest.mark.vllm
@given(sizes, limits.filter(lambda limits: limits.max_num_patches))
@settings(max_examples=40)
def test_the_candidates_are_what_vllm_makes_of_every_budget(size, limits):
    tiler, image, expected = vllm_tiler(limits), header(size), set()
    for budget in range(limits.min_num_patches, max(limits.min_num_patches, limits.max_num_patches) + 1):
        try:
            chosen, _ = tiler.process_media(image, budget)
        except ZeroDivisionError:
            continue
        if chosen.num_embeddings:
            expected.add(chosen.patch_size[::-1])
    assert {grid[:2] for grid in reachable(size, limits)} == expected
    counts = {height * width // 4 for height, width in expected}
    assert {grid[:2] for tokens in counts for grid in candidates(size, tokens, limits)} == expected


@pytest.mark.vllm
def test_random_requests_on_stock_never_get_a_wrong_grid():
    draw, ambiguous = random.Random(0), 0
    for _ in range(1000):
        limits = ImageSettings(max_model_len=draw.choice([4096, 8192, 16384, 32768]))
        sizes = random_sizes(draw)
        for size, grid in zip(sizes, vllm_grids(sizes, limits), strict=True):
            options = candidates(size, grid[2], ImageSettings())
            assert grid in options, (sizes, limits)
            ambiguous += len(options) > 1
    assert ambiguous
