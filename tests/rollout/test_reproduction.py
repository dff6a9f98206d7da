import dataclasses
import io

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.media.image.geometry import dynamic_grid
from nemo_automodel_patch.rollout import ImageSettings, Level, Record, plan, reproduce
from tests.support.vllm_images import data_url, encoded, logo, phone_photo, photo

RELEASED = ImageSettings(max_model_len=8192)


def captured(record):
    return Record(dataclasses.replace(image, captured=True) for image in record)


def test_a_shrunk_image_gets_the_generators_size_even_alone():
    batch = reproduce([photo(1536, 2048)], [2700], RELEASED)
    assert batch.imgs_sizes.tolist() == [[1440, 1920]]
    assert batch.pixel_values.shape == (1, 3, 1440, 1920)
    assert batch.levels == [Level.GEOMETRY]


def test_mixed_sizes_are_padded_with_zeros():
    images = [photo(480, 640), photo(640, 480, seed=1)]
    batch = reproduce(images, torch.tensor([300, 300]), RELEASED)
    assert batch.pixel_values.dtype == torch.float32
    assert batch.imgs_sizes.tolist() == [[480, 640], [640, 480]]
    assert (batch.num_tokens.tolist(), batch.num_patches.tolist()) == ([300, 300], [1, 1])
    assert torch.equal(batch.pixel_values[:1, :, :480], reproduce(images[:1], [300], RELEASED).pixel_values)
    assert not batch.pixel_values[0, :, 480:].any() and not batch.pixel_values[1, :, :, 480:].any()


def test_a_phone_photo_is_turned_and_a_logo_is_laid_over_white():
    batch = reproduce([phone_photo(), logo()], [300, 256], RELEASED)
    assert batch.imgs_sizes.tolist() == [[640, 480], [512, 512]]
    white = (1 - torch.tensor(RELEASED.mean)) / torch.tensor(RELEASED.std)
    assert torch.equal(batch.pixel_values[1, :, 0, 0], white)


def test_every_form_of_source_gives_the_same_record(tmp_path):
    content = phone_photo()
    path = tmp_path / "my photo.jpg"
    path.write_bytes(content)
    held = Image.open(io.BytesIO(content))
    forms = [content, path, str(path), path.as_uri(), data_url(content, "jpeg"), data_url(content).rstrip("="), held]
    record = reproduce(forms, [300] * len(forms), RELEASED).record
    assert len({(image.source, image.fingerprint) for image in record}) == 1
    assert [image.index for image in record] == list(range(len(forms)))
    assert held.size == (640, 480)  # the caller's image is left alone


def test_twin_grids_are_refused_unless_a_record_decides():
    image = photo(1024, 1024)
    with pytest.raises(AlignmentError, match="62x64 or 64x62") as caught:
        reproduce([photo(480, 640), image], [300, 992], RELEASED)
    assert (caught.value.code, [misfit.item for misfit in caught.value.misfits]) == ("ambiguous-grid", [1])

    whole = reproduce([image], [1024], RELEASED).record[0]
    record = Record([dataclasses.replace(whole, grid=dynamic_grid(64, 62), fingerprint=None, captured=True)])
    batch = reproduce([image], [992], RELEASED, record)
    assert batch.imgs_sizes.tolist() == [[1024, 992]]
    assert batch.levels == [Level.GEOMETRY]  # the generator's pixels were never seen


@pytest.mark.parametrize("tokens", [599, 299, 1, 0, -3])
def test_a_count_that_no_grid_has_is_refused(tokens):
    with pytest.raises(AlignmentError, match="but 480x640 pixels give 300 features") as caught:
        reproduce([photo(480, 640)], [tokens], RELEASED)
    assert caught.value.code == "impossible-count"


def test_a_record_checks_sources_counts_and_pixels():
    first, second = photo(480, 640), photo(480, 640, seed=1)
    record = captured(reproduce([first, second], [300, 300], RELEASED).record)
    assert reproduce([encoded(first), second], [300, 300], RELEASED, record).levels == [Level.PIXELS] * 2

    other_pixels = Record([dataclasses.replace(record[0], fingerprint=record[1].fingerprint), record[1]])
    for images, counts, given, code in [
        ([second, first], [300, 300], record, "swapped"),
        ([first, photo(480, 640, seed=2)], [300, 300], record, "substituted"),
        ([first, second], [300, 599], record, "impossible-count"),
        ([first], [300], record, "image-count"),
        ([first, second], [300], None, "image-count"),
        ([first, second], [300, 300], other_pixels, "substituted"),
    ]:
        with pytest.raises(AlignmentError) as caught:
            reproduce(images, counts, RELEASED, given)
        assert caught.value.code == code


def test_tiles_come_with_their_grouping():
    settings = ImageSettings(dynamic=False, tile_size=64)
    images = [photo(100, 200), photo(30, 30)]
    batch = reproduce(images, [grid.tokens for grid in plan([(100, 200), (30, 30)], settings)], settings)
    assert batch.num_patches.tolist() == [9, 1]
    assert batch.pixel_values.shape == (10, 3, 64, 64)


def test_no_images_make_an_empty_batch():
    batch = reproduce([], [], RELEASED)
    assert (len(batch.pixel_values), batch.imgs_sizes.shape, len(batch.record)) == (0, (0, 2), 0)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"not an image", "not in an image format"),
        (encoded(photo(64, 64))[:400], "truncated"),
        ("missing.png", "No such file"),
        ("http://127.0.0.1:9/cat.png", "nothing is downloaded"),
        ("data:image/png;base64,A", "not valid base64"),
        (torch.zeros(3, 4, 4), "it is a Tensor"),
    ],
    ids=["text", "cut", "missing", "remote", "base64", "tensor"],
)
def test_an_unreadable_source_is_named(source, words):
    with pytest.raises(ValueError, match=f"image 1 cannot be read: .*{words}"):
        reproduce([photo(32, 32), source], [256, 256], RELEASED)


def test_arguments_of_the_wrong_shape_are_named():
    with pytest.raises(ValueError, match="must be a list"):
        reproduce("cat.png", [256], RELEASED)
    with pytest.raises(ValueError, match="token_counts must hold one whole number"):
        reproduce([photo(32, 32)], 256, RELEASED)
