"""On the driver, for workers that run without this package: Megatron's, and those of a checkpoint's own code.

Their model takes every packed field as an argument and every placeholder for a slot, also in a masked row, and it
compares only the totals. So the driver checks in their place, and hands them what stock would.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....core import causes
from ....core.runs import Tokens
from ....errors import AlignmentError, Misfit, count
from ....insertion.check import COUNTS, MASK
from ....record.compare import compare
from ....record.measure import Measurement, measure
from ..rows import Row, located
from ..transport import FIELDS, as_images, part_of

_IMAGE_FIELDS = ("pixel_values", "imgs_sizes", "num_frames", "num_patches", "image_flags", COUNTS)

# A step shows the same tensors three times, and a prompt's rollouts may share them.
_measured = WeakIdKeyDictionary()


def check_in_its_place(rows: Sequence[Row], batch: Any, tokens: Tokens) -> None:
    """Gives a problem to each row whose pixels break their seal, or that has placeholders besides its slots."""
    for row in (row for row in rows if row.items and row.problem is None):
        try:
            _refuse_stray_placeholders(row, tokens, batch.get(MASK))
            if row.record and not row.masked:
                found = _measure(part_of(batch, "pixel_values", row.index), row.sizes)
                images = [Measurement.join(item.size, found[list(item.entries)]) for item in row.items]
                compare(row.record, images)
        except AlignmentError as error:
            row.problem = located(row, error)


def stock_batch(batch: Any, broken: Sequence[int], tokens: Tokens | None) -> Any:
    """The batch without our fields. Each `broken` row loses its images and their placeholders, so the totals agree."""
    pictured = [row for row in broken if part_of(batch, "pixel_values", row) or part_of(batch, "imgs_sizes", row)]
    if not pictured and not any(name in batch for name in FIELDS):
        return batch
    batch = copy.copy(batch)
    for name in FIELDS:
        batch.pop(name, None)
    if pictured and tokens is not None:
        ids = batch["input_ids"] = batch["input_ids"].clone()
        ids[pictured] = ids[pictured].masked_fill(ids[pictured] == tokens.placeholder, tokens.end)
        for name, packed in ((name, batch[name]) for name in _IMAGE_FIELDS if name in batch):
            parts = (packed.slice([row]) for row in range(len(ids)))
            batch[name] = packed.concat([p.empty_like(p) if row in pictured else p for row, p in enumerate(parts)])
    return batch


def _refuse_stray_placeholders(row: Row, tokens: Tokens, valid: Tensor | None) -> None:
    stray = row.ids == tokens.placeholder
    if valid is not None:  # later releases tell the model which are slots
        stray &= valid[row.index].numpy() != 0
    for run in row.runs:
        stray[run.start : run.start + run.length] = False
    if stray.any():
        detail = f"{count(int(stray.sum()), 'placeholder')} outside of any image, the first at {stray.argmax()}"
        summary = "The learner would take a placeholder in the text for a slot."
        raise AlignmentError(summary, [Misfit(detail=detail)], causes.STRAY_PLACEHOLDER)


def _measure(parts: list[Tensor], sizes: np.ndarray | None) -> np.ndarray:
    known = _measured.setdefault(parts[0], {})
    key = tuple((id(part), part.is_inference() or part._version) for part in parts), str(np.asarray(sizes).tolist())
    if key not in known:
        known[key] = measure(as_images(parts, sizes), None if sizes is None else torch.from_numpy(sizes)).numpy()
    return known[key]
