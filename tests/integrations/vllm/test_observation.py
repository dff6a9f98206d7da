"""`observe` on a real vLLM engine. The expected settings are the ones that each engine is started with."""

import asyncio
import dataclasses
import pkgutil
import random
from unittest import mock

import pytest
import torch

from nemo_automodel_patch import rollout
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.vllm import captured_record, observe
from nemo_automodel_patch.media.registry import modality_of
from nemo_automodel_patch.rollout import ImageSettings
from tests.support.cpu_engine import release
from tests.support.vllm_checkpoints import MEAN, STD, toy, write_checkpoint
from tests.support.vllm_engine import chat, one_token, prompt, server, start, tower_input
from tests.support.vllm_images import awkward_files, data_url, encoded, logo, photo

pytestmark = pytest.mark.vllm
PROCESSOR = "vllm.transformers_utils.processors.nano_nemotron_vl"
SMALL = {"vision_config": {"args": {"min_num_patches": 64, "max_num_patches": 1200}}}


def resizes_in_bytes():
    return release() >= (0, 35)


def released(**changes):
    newer = {"resize": "uint8", "color_key": True} if resizes_in_bytes() else {}
    return ImageSettings(**{"max_model_len": 8192} | newer | changes)


def background(colour):
    return {"media_io_kwargs": {"image": {"rgba_background_color": list(colour)}}}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), **SMALL)


def test_the_released_settings_are_seen_in_an_engine_and_through_its_server(tmp_path):
    llm, core = start(write_checkpoint(tmp_path))
    assert observe(llm) == released(one_grid=True)
    with server(tmp_path, "--api-key=right") as address:
        assert observe(f"{address}/v1", api_key="right") == released(one_grid=True)
        with pytest.raises(ValueError, match="answered 401"):
            observe(address, api_key="wrong")
    assert core.requests == []


def test_an_asynchronous_engine_is_observed_from_its_own_event_loop(small):
    async def main():
        return observe(start(small, asynchronous=True)[0])

    assert asyncio.run(main()) == released(min_num_patches=64, max_num_patches=1200, one_grid=True)


def test_a_server_with_other_limits_is_measured(small):
    with server(small) as address:
        assert observe(address) == released(min_num_patches=64, max_num_patches=1200, one_grid=True)


def test_a_server_that_does_not_render_is_told_which_flag_it_needs(small):
    if release() < (0, 35):
        pytest.skip("this vLLM always renders")
    with server(small, "--no-enable-scale-out") as address, pytest.raises(ValueError, match="--enable-scale-out"):
        observe(address)


@pytest.mark.parametrize("modality", ["image", "video"])
def test_an_engine_in_float32_whose_config_says_bfloat16_is_observed(modality):
    """vLLM's processor then still rounds its pixels to bfloat16."""
    options = {"mm_device_do_normalize": False} if resizes_in_bytes() else {}
    rounding, exact = (start(toy("nano", dtype), max_model_len=2048, **options)[0] for dtype in ("bfloat16", "float32"))
    (rendered,) = rounding.renderer.render_cmpl([prompt([photo(90, 130)])])
    pixels = tower_input(rendered["mm_kwargs"]["image"][0])
    assert pixels.dtype == torch.float32 and torch.equal(pixels, pixels.bfloat16().float())
    assert observe(rounding, modality=modality) == observe(exact, modality=modality)


def test_real_requests_are_left_as_they_were(small):
    """A probe that entered the front end's cache would later be sent to the engine without its pixels."""
    from nemo_automodel_patch.integrations.vllm import front_ends

    llm, core = start(small)
    chat(llm, [data_url(logo())])
    with mock.patch.object(front_ends, "_messages", wraps=front_ends._messages) as shown:
        observe(llm)
    chat(llm, [data_url(logo()), shown.call_args.args[1]])
    assert [feature.data is None for feature in core.requests[-1].mm_features] == [True, False]


def test_a_black_background_is_observed_and_recorded_where_vllm_uses_it(small):
    from PIL import Image

    llm, core = start(small, **background((0, 0, 0)))
    output, theirs = chat(llm, [data_url(logo())]), tower_input(core.requests[-1].mm_features[0].data)
    record, guessed = captured_record(output), released(min_num_patches=64, max_num_patches=1200)
    assert not torch.equal(rollout.reproduce([logo()], record.token_counts, guessed).pixel_values, theirs)
    assert torch.equal(rollout.reproduce([logo()], record.token_counts, observe(llm)).pixel_values, theirs)
    assert torch.equal(rollout.reproduce([logo()], record.token_counts, guessed, record).pixel_values, theirs)

    opened = Image.new("RGBA", (128, 128))  # vLLM lays an image that is open already over white, whatever it is set to
    (output,) = llm.generate(prompt([opened]), one_token(), use_tqdm=False)
    made = rollout.reproduce([opened], [16], guessed, captured_record(output))
    assert torch.equal(made.pixel_values, tower_input(core.requests[-1].mm_features[0].data))


@pytest.mark.parametrize("seed", range(6))
def test_with_random_settings_and_images_reproduce_equals_vllm_bit_for_bit(tmp_path, seed):
    draw = random.Random(seed)
    mean, std = ([round(draw.uniform(0.2, 0.6), 3) for _ in MEAN] for _ in range(2)) if seed % 2 else (MEAN, STD)
    dtype, least = draw.choice(["float32", "bfloat16"]), draw.randint(5, 200)
    fields = {"norm_mean": mean, "norm_std": std, "force_image_size": draw.choice([64, 128])}
    fields |= {"use_thumbnail": seed != 2}
    options = background(draw.randint(0, 255) if seed % 2 else draw.randint(245, 255) for _ in range(3))
    options |= {"max_model_len": draw.randint(1500, 4000), "mm_processor_cache_gb": 0, "dtype": dtype}
    if resizes_in_bytes():
        options["mm_device_do_normalize"] = seed % 4 < 2
    if seed % 3 == 2:
        options["mm_processor_kwargs"] = {"max_num_tiles": draw.randint(2, 9)}
    else:
        fields["vision_config"] = {"args": {"min_num_patches": least, "max_num_patches": draw.randint(least, 3000)}}
    llm, core = start(write_checkpoint(tmp_path, dynamic=False, dtype=dtype, **fields), **options)
    settings = observe(llm)
    assert (settings.dynamic, settings.max_model_len) == (seed % 3 != 2, options["max_model_len"])

    photos = [encoded(photo(draw.randint(40, 900), draw.randint(40, 900), seed)) for _ in range(6)]
    for file in [*awkward_files().values(), *photos]:
        chat(llm, [data_url(file)])
        (feature,) = core.requests[-1].mm_features
        made, theirs = rollout.reproduce([file], [feature.mm_position.get_num_embeds()], settings), feature.data
        theirs = tower_input(theirs, mean, std)
        assert torch.equal(modality_of("image").views(made.pixel_values, made.record)[0].to(theirs.dtype), theirs)


def changed(name, change):
    """vLLM with one function of its processor changed, as a later release might."""
    return mock.patch(f"{PROCESSOR}.{name}", change(pkgutil.resolve_name(f"{PROCESSOR}.{name}")))


def mirrored(original):
    return lambda *args, **kwargs: original(*args, **kwargs).flip(2)


def halved(original):
    return lambda self, media, *args, **kwargs: original(self, media.reduce((2, 1)), *args, **kwargs)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("_pil_to_nhwc_tensor", mirrored, r"a rotated photo the right size, but pixels that are \d+ grey levels off"),
        ("DynamicResolutionImageTiler.process_media", halved, r"of \(90, 130\) pixels, where `plan` gives"),
    ],
)
def test_a_vllm_that_behaves_otherwise_is_refused_with_the_difference(small, name, change, words):
    llm, _ = start(small)
    with changed(name, change), pytest.raises(UnsupportedUpstreamError, match=words):
        observe(llm)


def test_another_normalisation_than_expected_is_named(small):
    llm, _ = start(small, **{"mm_device_do_normalize": False} if resizes_in_bytes() else {})
    with pytest.raises(UnsupportedUpstreamError, match=r"mean and std are not \(0.5, 0.5, 0.5\)"):
        observe(llm, expected=dataclasses.replace(observe(llm), mean=(0.5, 0.5, 0.5)))


def test_only_a_web_address_is_opened():
    with pytest.raises(ValueError, match="starts with http"):
        observe("localhost:8000")
