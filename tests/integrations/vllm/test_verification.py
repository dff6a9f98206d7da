"""`verify` for images. The generator's pixels, counts and records come from a real vLLM engine."""

import functools
import io
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.integrations.vllm import captured_record
from nemo_automodel_patch.media.pixels import padded
from nemo_automodel_patch.rollout import ImageSettings, Level, Record, reproduce, verify
from tests.support import vllm_checkpoints, vllm_engine, vllm_media
from tests.support.cpu_engine import release
from tests.support.vllm_images import data_url, encoded, logo, page, phone_photo, photo

pytestmark = pytest.mark.vllm

RELEASED = ImageSettings()
MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in (vllm_checkpoints.MEAN, vllm_checkpoints.STD))
CHECKPOINTS = {
    "released": {},
    "small": {"vision_config": {"args": {"min_num_patches": 4, "max_num_patches": 1024}}},
    "tiled": {"dynamic": False, "force_image_size": 64},
}


class Generated(NamedTuple):
    pixel_values: torch.Tensor
    imgs_sizes: torch.Tensor
    counts: list
    record: Record


@functools.cache
def engine(name):
    folder = vllm_checkpoints.write_checkpoint(vllm_checkpoints.new_folder(), **CHECKPOINTS[name])
    in_floats = {} if release() < (0, 29) else {"mm_device_do_normalize": False}
    return vllm_engine.start(folder, mm_processor_cache_gb=0, **in_floats)


def generated(images, name="released"):
    """What vLLM made of these PIL images or files."""
    llm, core = engine(name)
    urls = [data_url(image if isinstance(image, bytes) else encoded(image)) for image in images]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    (output,) = llm.chat([{"role": "user", "content": content}], vllm_engine.one_token(), use_tqdm=False)
    tiles = [tile for feature in core.requests[-1].mm_features for tile in vllm_engine.tower_input(feature.data)]
    sizes = torch.tensor([tile.shape[1:] for tile in tiles])
    return Generated(padded(tiles), sizes, vllm_media.counts(output, vllm_media.IMAGE), captured_record(output))


def code(*arguments, **options):
    with pytest.raises(AlignmentError) as caught:
        verify(*arguments, **options)
    return caught.value.code


def transformers_pixels(content):
    """What the learner's own processor makes of a file, as [1, 3, height, width]."""
    module = pytest.importorskip("transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni")
    made = module.NemotronH_Omni_Reasoning_V3ImageProcessor()([Image.open(io.BytesIO(content))], return_tensors="pt")
    size = (made["image_grid_hw"][0] * 16).tolist()
    return torch.nn.functional.fold(made["pixel_values"].T, size, 16, stride=16)[None]


def test_each_level_takes_its_own_evidence():
    images = [photo(480, 640), page(640, 480)]
    pixels, sizes, counts, record = generated(images)
    learner, reproduced = (pixels.bfloat16(), sizes.int(), counts, RELEASED), reproduce(images, counts, RELEASED)
    assert verify(*learner) == [Level.COUNT] * 2
    assert verify(*learner, images=images) == [Level.GEOMETRY] * 2
    assert verify(*learner, record=reproduced.record) == [Level.GEOMETRY] * 2  # a reproduction cannot vouch for itself
    assert verify(*learner, record=record) == verify(*learner, images=images, record=record) == [Level.PIXELS] * 2
    assert [f"{level}" for level in Level] == ["count matched", "geometry reproduced", "pixels verified"]


def test_one_of_twin_grids_earns_only_the_count():
    image = photo(1024, 1024)
    twin = generated([image.resize((992, 1024), Image.BICUBIC)])
    assert verify(twin.pixel_values, twin.imgs_sizes, [992], RELEASED, images=[image]) == [Level.COUNT]


@pytest.mark.parametrize("evidence", ["images", "record"])
def test_each_cause_is_named(evidence):
    images = [photo(480, 640), page(480, 640)]
    _, _, counts, record = batch = generated(images)
    imagenet_mean, imagenet_std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    known = {"images": images} if evidence == "images" else {"record": record}
    wrong = {
        "swapped": batch.pixel_values.flip(0),
        "transposed": batch.pixel_values.transpose(2, 3),
        "normalisation": (batch.pixel_values * STD + MEAN - imagenet_mean) / imagenet_std,
        "substituted": generated([images[0], page(480, 640, "Another headline")]).pixel_values,
        "resized": batch.pixel_values[:, :, :448],
        "image-count": batch.pixel_values[:1],
    }
    assert {name: code(pixels, None, counts, RELEASED, **known) for name, pixels in wrong.items()} == {
        name: name for name in wrong
    }


def test_the_learners_own_processor_passes_only_on_plain_images():
    plain = encoded(page(700, 900))
    *_, counts, record = generated([plain])
    arguments = transformers_pixels(plain), None, counts, RELEASED
    assert verify(*arguments, record=record) == [Level.GEOMETRY]  # its last bits differ, so the checksum proves nothing
    assert verify(*arguments, record=record, images=[plain]) == [Level.PIXELS]
    for content, tokens, expected in ((phone_photo(), 300, "transposed"), (logo(), 256, "processed-differently")):
        record = generated([content]).record
        stock = transformers_pixels(content)
        assert verify(stock, None, [tokens], RELEASED) == [Level.COUNT]  # a count cannot tell
        assert code(stock, None, [tokens], RELEASED, images=[content], record=record) == expected


def test_a_blank_picture_is_not_taken_for_a_rescaled_one():
    record = generated([Image.new("RGB", (512, 512), "white")]).record
    gray = generated([Image.new("RGB", (512, 512), "gray")]).pixel_values
    assert code(gray, None, [256], RELEASED, record=record) == "substituted"
    assert code(gray * torch.nan, None, [256], RELEASED, record=record) == "substituted"


def test_tiles_are_checked_in_their_order():
    tiled = ImageSettings(dynamic=False, tile_size=64)
    _, _, counts, record = batch = generated([photo(64, 128), photo(64, 64)], "tiled")
    assert counts == [12, 4]
    assert verify(batch.pixel_values, None, [12, 4], tiled) == [Level.COUNT] * 2
    assert verify(batch.pixel_values, None, [12, 4], tiled, record=record) == [Level.PIXELS] * 2
    assert code(batch.pixel_values[[1, 0, 2, 3]], None, [12, 4], tiled, record=record) == "substituted"
    assert code(batch.pixel_values, None, [12, 4], tiled, record=record, num_patches=[2, 2]) == "grouping"
    assert code(batch.pixel_values[:3], None, [12, 4], tiled, record=record) == "grouping"


def test_counts_that_do_not_fit_are_refused():
    assert code(torch.zeros(1, 3, 640, 640), [(640, 640)], [100], RELEASED) == "resized"
    assert code(torch.zeros(1, 3, 64, 64), [(640, 640)], [400], RELEASED) == "malformed"


@given(
    height=st.integers(1, 6),
    width=st.integers(1, 6),
    colour=st.tuples(*[st.integers(0, 255)] * 3),
    kind=st.sampled_from(["flat", "photo", "page"]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
@settings(max_examples=100)
def test_rounding_and_padding_never_raise_a_false_alarm(height, width, colour, kind, dtype):
    size = 32 * height, 32 * width
    makers = {"flat": lambda: Image.new("RGB", size[::-1], colour), "photo": lambda: photo(*size, seed=sum(colour))}
    image = makers.get(kind, lambda: page(*size, str(colour)))()
    *_, record = batch = generated([image], "small")
    nudged = torch.nextafter(batch.pixel_values, torch.tensor(9.0))
    held = torch.nn.functional.pad(nudged, (0, 32, 0, 64), value=7.0).to(dtype)
    assert verify(held, [size], [height * width], RELEASED, record=record)[0] >= Level.GEOMETRY
    assert verify(held, [size], [height * width], RELEASED, record=record, images=[image]) == [Level.PIXELS]


@functools.cache
def white_screen():
    return generated([Image.new("RGB", (1920, 1088), "white")])


@given(st.integers(0, 1070), st.integers(0, 1890))
@settings(max_examples=15)
def test_one_changed_word_on_a_1080p_screen_is_caught(top, left):
    pixels = white_screen().pixel_values.clone()
    pixels[0, :, top : top + 10, left : left + 30] *= -1
    assert code(pixels, None, [2040], RELEASED, record=white_screen().record) == "substituted"
