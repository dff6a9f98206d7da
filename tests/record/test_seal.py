"""The seal is exact: one changed value is caught, and bfloat16, padding and packing raise no alarm."""

import dataclasses
import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.runs import runs_of
from nemo_automodel_patch.families.nemotron_omni import NemotronOmni, framing
from nemo_automodel_patch.insertion.check import check
from nemo_automodel_patch.media.measure import Measurement
from nemo_automodel_patch.media.modality import Tensors
from nemo_automodel_patch.rollout import ImageBatch, ImageSettings, Level, Record, reproduce, verify
from nemo_automodel_patch.rollout.materialize import Request, materialize
from tests.support.omni import IMAGE, framed, noise, rows
from tests.support.vllm_images import photo, screen

RELEASED, SMALL = ImageSettings(), ImageSettings(min_num_patches=4)
FAMILY = NemotronOmni({"image": framing(IMAGE)}, cell=32)
sizes = st.lists(st.tuples(st.sampled_from([32, 64, 96]), st.sampled_from([32, 64, 128])), min_size=1, max_size=3)


def sealed(shapes):
    return reproduce(
        [photo(*size, seed) for seed, size in enumerate(shapes)], [h * w // 1024 for h, w in shapes], SMALL
    )


def in_forward(batch, pixels, record=None, ids=None, **arguments):
    arguments |= {"pixel_values": pixels, "imgs_sizes": batch.imgs_sizes.int()}
    arguments["image_record"] = (record or batch.record).to_tensor()
    return check(FAMILY, rows(framed(*batch.record.token_counts)) if ids is None else ids, arguments)


def test_the_checksum_is_the_documented_formula():
    """In Python's own integers, from docs/rollout.md."""

    def odd(label, count):
        stream = hashlib.shake_128(label).digest(8 * count)
        return [int.from_bytes(stream[8 * n : 8 * n + 8], "little") | 1 for n in range(count)]

    tiles = noise(2, 3, 5, 7)
    a, b, sums = odd(b"rows", 15), odd(b"columns", 7), b""
    for tile in tiles.view(torch.int16).numpy():
        total = sum(int(bits) * a[3 * y + c] * b[x] for (c, y, x), bits in np.ndenumerate(tile))
        sums += (total % 2**64).to_bytes(8, "little")
    assert Measurement.of(tiles).checksum == hashlib.sha256(sums).hexdigest()[:16]


@given(sizes, st.data())
def test_any_one_flipped_bit_is_caught_and_placed(shapes, data):
    batch = sealed(shapes)
    image = data.draw(st.integers(0, len(shapes) - 1))
    place = tuple(data.draw(st.integers(0, length - 1)) for length in (3, *shapes[image]))
    pixels = batch.pixel_values.bfloat16()
    pixels.view(torch.int16)[(image, *place)] ^= data.draw(st.sampled_from([-(2**15), *(2**bit for bit in range(15))]))
    with pytest.raises(AlignmentError) as caught:
        in_forward(batch, pixels)
    assert [(misfit.row, misfit.item) for misfit in caught.value.misfits] == [(0, image)]


@pytest.mark.parametrize("move", [lambda x: x.roll(1, 2), lambda x: x.roll(1, 3), lambda x: x.roll(1, 1)])
def test_the_same_values_in_other_places_are_caught(move):
    assert Measurement.of(move(tiles := noise(1, 3, 32, 32))).checksum != Measurement.of(tiles).checksum


@given(sizes, st.booleans(), st.sampled_from([0.0, 7.0, float("nan")]), st.sampled_from(["tensor", "list", "packed"]))
def test_bfloat16_padding_and_packing_raise_no_alarm(shapes, cast, filler, form):
    batch = sealed(shapes)
    pixels = torch.full((len(shapes), 3, 128, 161), filler)
    for room, image, (height, width) in zip(pixels, batch.pixel_values, shapes, strict=True):
        room[:, :height, :width] = image[:, :height, :width]
    pixels = pixels.bfloat16() if cast else pixels.bfloat16().float().to(memory_format=torch.channels_last)
    documents = [framed(count) for count in batch.record.token_counts]
    packing = {"ids": torch.tensor(sum(documents, [])), "seq_lens": torch.tensor(list(map(len, documents)))}  # noqa: RUF017
    (placed,) = in_forward(batch, list(pixels) if form == "list" else pixels, **packing if form == "packed" else {})
    assert len(placed.spans) == len(shapes)


def test_float16_and_unsealed_records_pass_with_a_warning(warnings):
    batch = sealed([(64, 64)])
    in_forward(batch, batch.pixel_values)
    assert not warnings()
    in_forward(batch, batch.pixel_values.half())
    assert "only to 1%" in warnings()
    with pytest.raises(AlignmentError):
        in_forward(batch, -batch.pixel_values.half())


@pytest.fixture(scope="module")
def screens():
    """Two 1080p screens that differ in one digit, a third likewise, and the record that the generator would give."""
    images = [screen(f"Total: 1{digit}4.00") for digit in "173"]
    batch = reproduce(images, [2040] * 3, RELEASED)
    captured = Record(dataclasses.replace(image, captured=True, sealed=False) for image in batch.record[:2])
    return images, batch.pixel_values, captured, reproduce(images[:2], [2040] * 2, RELEASED, captured)


WRONG = pytest.mark.parametrize(("order", "code"), [([1, 0], "swapped"), ([0, 2], "substituted")], ids=str)


@WRONG
def test_screens_that_differ_in_one_digit_break_the_seal(screens, order, code):
    _, pixels, captured, batch = screens
    assert batch.levels == [Level.PIXELS] * 2 and batch.record == captured
    for judge in (
        lambda given: in_forward(batch, given),
        lambda given: verify(given, None, [2040] * 2, RELEASED, record=batch.record),
        lambda given: ImageBatch.from_bytes(ImageBatch(given.float(), batch.record).to_bytes()),
    ):
        judge(pixels[:2].bfloat16())
        with pytest.raises(AlignmentError) as caught:
            judge(pixels[order].bfloat16())
        assert caught.value.code == code


@WRONG
def test_the_fingerprint_alone_passes_them_and_so_verifies_nothing(screens, order, code):
    images, pixels, captured, _ = screens
    first_format = Record(dataclasses.replace(image, checksum=None) for image in captured)
    arguments = None, [2040] * 2, RELEASED
    assert verify(pixels[order], *arguments, record=first_format) == [Level.GEOMETRY] * 2
    assert verify(pixels[:2], *arguments, record=first_format, images=images[:2]) == [Level.PIXELS] * 2
    for known in ({"record": first_format}, {}):
        with pytest.raises(AlignmentError):
            verify(pixels[order], *arguments, images=images[:2], **known)
    with pytest.raises(AlignmentError) as caught:
        reproduce([images[index] for index in order], [2040] * 2, RELEASED, first_format)
    assert caught.value.code == code


def test_the_generators_own_checksum_tells_a_swap_and_vouches_for_no_other_picture(screens):
    _, pixels, captured, _ = screens
    with pytest.raises(AlignmentError, match="the generator's image 1"):
        verify(pixels[[1, 0]], None, [2040] * 2, RELEASED, record=captured)
    assert verify(pixels[[0, 2]], None, [2040] * 2, RELEASED, record=captured) == [Level.PIXELS, Level.GEOMETRY]


def test_a_record_without_its_source_verifies_by_the_checksum_alone(screens):
    images, _, captured, _ = screens
    record = Record([dataclasses.replace(captured[0], source=None)])
    assert reproduce(images[:1], [2040], RELEASED, record).levels == [Level.PIXELS]
    assert reproduce(images[1:2], [2040], RELEASED, record).levels == [Level.GEOMETRY]


def test_one_grey_level_of_one_pixel_is_not_its_source():
    image = photo(64, 64)
    other = image.copy()
    other.putpixel((9, 9), tuple(value + 1 for value in image.getpixel((9, 9))))
    with pytest.raises(AlignmentError):
        verify(reproduce([other], [4], SMALL).pixel_values, None, [4], SMALL, images=[image])


@pytest.mark.cuda
def test_a_seal_from_the_cpu_holds_on_a_gpu():
    batch = sealed([(96, 128), (32, 64)])
    pixels = batch.pixel_values.cuda().bfloat16()
    in_forward(batch, pixels)
    pixels.view(torch.int16)[1, 0, 3, 3] ^= 1
    with pytest.raises(AlignmentError):
        in_forward(batch, pixels)


@pytest.mark.parametrize(("error", "repaired"), [(1e-6, False), (1 / 255 / 0.276, True)], ids=["rounding", "one level"])
def test_the_learners_pixels_are_kept_through_rounding_but_not_one_grey_level_off(error, repaired):
    source = photo(64, 64)
    right = reproduce([source], [4], SMALL).pixel_values
    own = right.clone()
    own[0, 2, 5, 7] += error
    [[((tile,), entry)]] = materialize([Request([source], runs_of([4]), SMALL, own=Tensors(own))])
    assert entry.repaired == repaired and torch.equal(tile, (right if repaired else own)[0])
