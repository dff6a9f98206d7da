"""Healthy batches never raise or warn. The rows come from the real processors, and no model is run."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_automodel_patch.errors import AlignmentError
from nemo_automodel_patch.families.registry import FAMILIES
from nemo_automodel_patch.insertion import certain
from tests.support import vision_processors
from tests.support.vision_models import TOYS, batch_of, media_of, module_of, text_of

ROWS, BATCHES = 150, 10_000


def family_of(name):
    module_of(name)
    model = SimpleNamespace(config=TOYS[name].config())
    if name == "llama-nemotron-vl":
        model.processor = vision_processors.retrieval_processor()
    (family,) = (each for each in FAMILIES if each.is_named("", {"model_type": model.config.model_type}))
    return family.of_model(model)


def collated(rows, layout):
    """Padded on the left or the right, or packed into one row."""
    batch = {}
    for key in text_of(rows[0]):
        parts = [row[key][0] for row in rows]
        if layout == "packed":
            parts = [np.concatenate(parts)]
        batch[key] = np.zeros((len(parts), max(map(len, parts))), dtype=np.int64)
        for padded, part in zip(batch[key], parts, strict=True):
            padded[slice(-len(part), None) if layout == "left" else slice(len(part))] = part
    for key in {key for row in rows for key in media_of(row)}:
        batch[key] = np.concatenate([row[key] for row in rows if key in row])
    return batch


@pytest.mark.automodel
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4", "mistral3", "kimi-vl", "llama-nemotron-vl"])
def test_10_000_batches_of_random_sizes(name):
    family, draw, rows = family_of(name), random.Random(name), []
    for _ in range(ROWS):
        images = draw.choice([0, 1] if name == "llama-nemotron-vl" else [0, 1, 1, 2, 3])
        row = batch_of(name, [(draw.randint(4, 120), draw.randint(4, 120)) for _ in range(images)])
        if images:  # only the shape of tiles matters
            pixels = row["pixel_values"].float()
            row["pixel_values"] = pixels[:, :0] if name == "llama-nemotron-vl" else pixels.flatten()[:1]
        rows.append({key: value.numpy() for key, value in row.items()})

    def check(batch):
        certain.check(family, media_of(batch), {"ids": batch["input_ids"], **batch})

    for _ in range(BATCHES):
        check(collated(draw.choices(rows, k=draw.randint(1, 4)), draw.choice(["left", "right", "packed"])))
    seen = [row for row in rows if media_of(row)]
    with pytest.raises(AlignmentError):  # the same path does notice
        check(text_of(collated(seen[:2], "right")) | media_of(seen[0]))
