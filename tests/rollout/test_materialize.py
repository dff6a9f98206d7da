import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.core.runs import runs_of
from nemo_automodel_patch.media.image import modality
from nemo_automodel_patch.rollout import ImageSettings, plan, reproduce
from nemo_automodel_patch.rollout.materialize import ImageProcessor, Request, materialize
from tests.jobs.checkpoint_code.pixels import pixels_of
from tests.support.vllm_images import encoded, photo

SMALL = ImageSettings(min_num_patches=16, max_num_patches=256, one_grid=True)


def released(image):
    return pixels_of(image, 16, 256, SMALL.mean, SMALL.std)[None]


def file_of(kind, seed, size):
    image, exif = photo(*size, seed), Image.Exif()
    if kind == "turned":
        exif[0x0112] = 6
    if kind in ("clear", "opaque alpha"):
        image.putalpha(128 if kind == "clear" else 255)
    return encoded(image, exif=exif)


@pytest.mark.parametrize("seed", range(5))
def test_any_batch_is_what_reproduce_gives_and_each_distinct_image_is_drawn_once(seed):
    choose, items = random.Random(seed), []
    for number in range(8):
        kind = choose.choice(["healthy", "turned", "clear", "opaque alpha"])
        size, context = (choose.randrange(70, 400), choose.randrange(70, 400)), choose.choice([16384, 20])
        upright = size[::-1] if kind == "turned" else size
        (grid,), (whole,) = (plan([upright], replace(SMALL, max_model_len=each)) for each in (context, 16384))
        items.append((file_of(kind, number, size), grid.tokens, kind in ("turned", "clear") or grid != whole))
    rows = [choose.choices(items, k=choose.randrange(1, 4)) for _ in range(12)]
    requests = [Request([item[0] for item in row], runs_of(item[1] for item in row), SMALL) for row in rows]

    processor = ImageProcessor(released, SMALL)
    assert processor.is_exact(SMALL)
    with mock.patch.object(modality, "bicubic", wraps=modality.bicubic) as resize:
        results = materialize(requests, processor)
    assert resize.call_count == len({item for row in rows for item in row})
    for row, made in zip(rows, results, strict=True):
        for (file, tokens, wrong_on_stock), (values, entry) in zip(row, made, strict=True):
            assert torch.equal(values, reproduce([file], [tokens], SMALL).pixel_values)
            assert entry.sealed and entry.repaired == wrong_on_stock


@pytest.mark.parametrize(("offset", "repaired"), [(1e-6, False), (0.02, True)], ids=["rounding", "other arithmetic"])
def test_a_processor_keeps_its_own_bits_unless_they_are_wrong(offset, repaired):
    image, processor = photo(100, 140), ImageProcessor(lambda image: released(image) + offset, SMALL)
    [[(values, entry)]] = materialize([Request([image], runs_of([processor.tokens(image)]), SMALL)], processor)
    assert entry.repaired == repaired and torch.equal(values, released(image) + (0 if repaired else offset))


def test_a_request_that_fails_names_each_item_and_spares_the_others():
    good = encoded(photo(64, 64))
    requests = [
        Request([good, good[:200], good], runs_of([4, 4, 1000]), SMALL),
        Request([good], runs_of([4, 4]), SMALL),
        Request([good], runs_of([4]), SMALL),
    ]
    damaged, miscounted, healthy = materialize(requests, ImageProcessor(released, SMALL))
    assert damaged.code == "unreadable" and "audit" in damaged.remedy
    assert [misfit.item for misfit in damaged.misfits] == [1, 2] and "truncated" in str(damaged.misfits[0])
    assert isinstance(miscounted, AlignmentError) and miscounted.code == "image-count"
    assert healthy[0].values.shape == (1, 3, 64, 64)
