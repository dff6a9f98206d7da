"""`forward` checks order, geometry and grouping against the image record."""

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.media.measure import measure
from nemo_automodel_patch.rollout import ImageSettings, reproduce
from tests.support.device_reads import DeviceReads
from tests.support.omni import embeddings, framed, rows, stock
from tests.support.vllm_images import photo

SMALL = ImageSettings(min_num_patches=4)
TILED = ImageSettings(dynamic=False, tile_size=64, max_tiles=2)

needs_automodel = pytest.mark.automodel


@pytest.fixture(scope="module")
def model():
    from nemo_automodel_patch.tools.doctor import toy

    return toy.build()


def inputs():
    """Two rows; the first two images have one size."""
    batch = reproduce([photo(64, 128), photo(64, 128, seed=1), photo(96, 96)], [8, 8, 9], SMALL)
    return {
        "input_ids": rows(framed(8), framed(8, 9)),
        "pixel_values": batch.pixel_values.bfloat16(),
        "imgs_sizes": batch.imgs_sizes.int(),
        "image_record": batch.record.to_tensor(),
    }


def without_record(given):
    return {name: value for name, value in given.items() if name != "image_record"}


@needs_automodel
def test_a_record_changes_no_bit_and_goes_no_further(model):
    given = inputs()
    with stock():
        expected = model(**without_record(given)).logits
    assert torch.equal(model(**given).logits, expected)
    assert "image_record" not in embeddings(model, **given)[1]


@needs_automodel
def test_same_size_images_swapped_across_rows(model):
    given = inputs()
    given["pixel_values"] = given["pixel_values"][[1, 0, 2]]
    with stock():
        assert not torch.allclose(model(**without_record(given)).logits, model(**without_record(inputs())).logits)
    with pytest.raises(
        AlignmentError, match="row 0, image 0: these are the pixels of the generator's image 1"
    ) as caught:
        model(**given)
    assert (caught.value.code, [misfit.row for misfit in caught.value.misfits]) == ("swapped", [0, 1])


@needs_automodel
@pytest.mark.parametrize(
    ("change", "code"),
    [
        (
            lambda given: {"pixel_values": given["pixel_values"].mT, "imgs_sizes": given["imgs_sizes"].flip(1)},
            "transposed",
        ),
        (lambda given: {"pixel_values": given["pixel_values"] * 0.5 + 0.1}, "normalisation"),
        (lambda given: {"pixel_values": given["pixel_values"].flip(1)}, "substituted"),
        (lambda given: {"image_record": given["image_record"][:2]}, "tiling"),
        (lambda given: {"image_record": given["image_record"][:, :9]}, "malformed"),
        (lambda given: {"image_record": given["image_record"] + 1}, "malformed"),
        (lambda given: {"imgs_sizes": given["imgs_sizes"][:2]}, "malformed"),
        (lambda given: {"imgs_sizes": given["imgs_sizes"] * 0}, "malformed"),
    ],
)
def test_each_cause_is_named(model, change, code):
    given = inputs()
    with pytest.raises(AlignmentError) as caught:
        model(**given | change(given))
    assert caught.value.code == code


@needs_automodel
def test_a_record_whose_pixels_and_placeholders_were_both_lost(model):
    with pytest.raises(AlignmentError, match="describes 3 images, but there are no `pixel_values`"):
        model(input_ids=rows([40, 41]), image_record=inputs()["image_record"])


@needs_automodel
def test_tiles_are_grouped_by_the_record_past_padding_tiles(model):
    batch = reproduce([photo(100, 200), photo(64, 64, seed=1)], [12, 4], TILED)
    pixels = torch.cat([batch.pixel_values[:3], torch.zeros(1, 3, 64, 64), batch.pixel_values[3:]]).bfloat16()
    given = {"pixel_values": pixels, "image_flags": torch.tensor([1, 1, 1, 0, 1])[:, None]}
    given["image_record"] = batch.record.to_tensor()
    with stock():
        right, wrong = (model(input_ids=rows(framed(*runs)), **without_record(given)) for runs in ((12, 4), (8, 8)))
    assert torch.equal(model(input_ids=rows(framed(12, 4)), **given).logits, right.logits)
    # Counts alone cannot tell that these runs are wrong.
    assert torch.equal(model(input_ids=rows(framed(8, 8)), **without_record(given)).logits, wrong.logits)
    with pytest.raises(AlignmentError, match="8 placeholders"):
        model(input_ids=rows(framed(8, 8)), **given)


@needs_automodel
def test_the_record_rides_on_the_one_read(model):
    given = inputs()
    with DeviceReads() as reads:
        embeddings(model, **given)
    assert reads.calls == ["cpu"]


def test_autocast_does_not_touch_a_fingerprint():
    given = inputs()
    arguments = given["pixel_values"], given["imgs_sizes"]
    with torch.autocast("cpu", torch.bfloat16):
        found = measure(*arguments)
    assert torch.equal(found, measure(*arguments))
