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
from ....core.runs import Run, Tokens
from ....errors import AlignmentError, Misfit, count
from ....insertion.check import COUNTS, MASK
from ....insertion.pairing import hold_to_record
from ....record.compare import compare_evidence
from ....record.measure import measure
from ....record.record import Record
from ....rollout.sounds import clip_entries, measure_sounds
from ..rows import Row, located
from ..transport import FIELDS, MEGATRON_SOUND, SOUND_FIELDS, as_images, part_of, take_out

_IMAGE_FIELDS = ("pixel_values", "imgs_sizes", "num_frames", "num_patches", "image_flags", COUNTS)

# A step shows the same tensors three times, and a prompt's rollouts may share them.
_measured = WeakIdKeyDictionary()


def check_in_its_place(rows: Sequence[Row], batch: Any, frames: Sequence[Tokens]) -> None:
    """Gives a problem to each row whose media break their seal, or that has placeholders besides its slots.

    Args:
        frames: the tokens of images, and then those of sounds if the model has any.
    """
    for row in (row for row in rows if row.problem is None):
        try:
            if row.items or row.videos:
                _refuse_stray_placeholders(row, row.runs, frames[0], batch.get(MASK))
            if row.sounds:
                _refuse_stray_placeholders(row, row.sound_runs, frames[1], batch.get(MASK))
            if not row.masked:
                _check_seals(row, batch)
        except AlignmentError as error:
            row.problem = located(row, error)


def stock_batch(batch: Any, broken: Sequence[int], frames: Sequence[Tokens]) -> Any:
    """The batch without our fields. Each `broken` row loses its media and their placeholders, so the totals agree."""
    if not broken and not any(name in batch for name in FIELDS):
        return batch
    batch = copy.copy(batch)
    for name in FIELDS:
        batch.pop(name, None)
    pictured = [row for row in broken if part_of(batch, "pixel_values", row) or part_of(batch, "imgs_sizes", row)]
    # A refused sound has placeholders and no clips, so for sound every broken row counts.
    for tokens, names, rows in zip(frames, (_IMAGE_FIELDS, SOUND_FIELDS), (pictured, list(broken)), strict=False):
        if rows:
            take_out(batch, rows, tokens, names)
    return batch


def _check_seals(row: Row, batch: Any) -> None:
    record = Record(row.record or (), [video for video in row.videos if video.sealed])
    for paired in row.paired:
        if record.images if paired.media.kind == "image" else record.videos:
            hold_to_record(record, paired, _measure(part_of(batch, "pixel_values", row.index), row.sizes))
    features, lengths = (part_of(batch, name, row.index) for name in MEGATRON_SOUND)
    if row.sounds and features:
        mask = torch.arange(features[0].shape[1]) < torch.cat(lengths)[:, None]
        compare_evidence(row.sounds, measure_sounds(torch.cat(features), mask, clip_entries(row.sounds)))


def _refuse_stray_placeholders(row: Row, runs: Sequence[Run], tokens: Tokens, valid: Tensor | None) -> None:
    stray = row.ids == tokens.placeholder
    if valid is not None:  # later releases tell the model which are slots
        stray &= valid[row.index].numpy() != 0
    for run in runs:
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
