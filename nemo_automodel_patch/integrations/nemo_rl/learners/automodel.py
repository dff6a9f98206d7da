"""In AutoModel's policy worker: gives `forward` the record, and tells it which tokens are slots."""

import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .... import settings
from ....activation.control import require
from ....activation.edits import Edits
from ....activation.wrapping import Call, wrap
from ....core.images import grid_items
from ....core.runs import find_runs
from ....errors import listed, restated, warn_once
from ....insertion.check import COUNTS, MASK, RECORD
from ....readback import upload
from ....record.record import ImageRecord, Record, unrecorded
from ...models import family_of_model
from ..rows import Row, check_rows
from ..transport import FIELDS, part_of, segments

_BATCH = "_nemo_automodel_patch_batch"


def install_data(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        inputs = call()
        for name in FIELDS:
            inputs.vlm_kwargs.pop(name, None)
        setattr(inputs, _BATCH, call["mb"])  # the rows are known here, and the model only later
        return inputs

    wrap(edits, module, "process_microbatch", process, "mb")


def install_forward(module: ModuleType, edits: Edits) -> None:
    def forward(call: Call) -> Any:
        model, inputs = call["model"], call["processed_inputs"]
        family = _family_of(model, inputs)
        if family is None:
            return call()

        def hook(model: Any, args: Any, arguments: dict[str, Any]) -> Any:
            return args, _amended(arguments, family, inputs)

        with model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True):
            return call()

    def build(call: Call) -> Any:
        family = _family_of(call["model"], call["processed_inputs"])
        return call() if family is None else _amended(call(), family, call["processed_inputs"])

    if hasattr(module, "_build_model_batch"):  # later releases build the arguments first, and shard them
        wrap(edits, module, "_build_model_batch", build, "model processed_inputs")
    else:
        wrap(edits, module, "model_forward", forward, "model processed_inputs")


def _family_of(model: Any, inputs: Any) -> Any:
    """The model's family, if its `forward` is strict and the microbatch passed through `install_data`."""
    family, batch = family_of_model(model), getattr(inputs, _BATCH, {})
    if family is None and RECORD in batch:
        warn_once(f"{type(model).__name__} has no strict insertion, so only the driver checks this job's images.")
    if family is None or not batch:
        return None
    if "generation_logprobs" in batch and segments(batch.get("pixel_values")):
        require("nemo_rl")
        if not settings.job() and "ray" in sys.modules and sys.modules["ray"].is_initialized():
            warn_once(
                "The driver does not protect this job, so its images are only counted, and neither repaired nor "
                "verified. Install this package in the driver's environment too."
            )
    return family


def _amended(arguments: Mapping[str, Any], family: Any, inputs: Any) -> dict[str, Any]:
    """`forward`'s arguments, with the record, and with a mask if some placeholders are not slots."""
    arguments, batch, ids = dict(arguments), getattr(inputs, _BATCH), arguments["input_ids"]
    no_slots = {MASK: torch.zeros_like(ids, dtype=torch.bool)}
    if getattr(inputs, "cp_buffers", None):  # the rows are sharded by now, and NeMo-RL allows no media with that
        return arguments | no_slots

    rows = check_rows(batch, family)
    slots = np.zeros((len(rows), len(rows[0].ids)), dtype=bool)
    for row in rows:
        if row.problem is not None and not row.masked:
            raise restated(row.problem, listed(row.problem, row=row.index))
        runs, heard = [] if row.problem else row.runs, bool(part_of(batch, "sound_features", row.index))
        if "clip" in family.tokens and (heard or not row.masked):
            runs = runs + find_runs(row.prompt, family.tokens["clip"], has_media=heard)
        for run in runs:
            slots[row.index, run.start : run.start + run.length] = True

    placeholders = np.isin([row.ids for row in rows], [tokens.placeholder for tokens in family.tokens.values()])
    broken = any(row.problem and (row.entries or row.sizes is not None) for row in rows)
    if broken:
        arguments |= _with_stand_ins(arguments, rows, slots, family)
    stills = all(row.problem or not row.entries or (row.items and not row.video) for row in rows)
    if stills and any(row.record for row in rows):
        arguments[RECORD] = Record(image for row in rows for image in _record_of(row)).to_tensor()
    if not broken and MASK not in arguments and np.array_equal(slots, placeholders):
        return arguments
    # Packed ids are shaped unlike the rows. They come without media, so a slot among them is an error anyway.
    return arguments | ({MASK: upload(slots, ids.device)} if slots.any() else no_slots)


def _record_of(row: Row) -> Sequence[ImageRecord]:
    """A masked row's pixels are not checked, because it must never stop a run."""
    if row.record and not row.masked:
        return row.record
    return [unrecorded(item.size or (), len(item.entries)) for item in row.items]


def _with_stand_ins(
    arguments: Mapping[str, Any], rows: Sequence[Row], slots: np.ndarray, family: Any
) -> dict[str, Any]:
    """Shrinks each image of a broken, masked row to one feature, and gives it an item and a slot in `slots`.

    Dropping the images would be simpler, but a rank that skips a sharded vision tower hangs the others.
    """
    ids, pixels = arguments["input_ids"].clone(), arguments.get("pixel_values")
    for row in (row for row in rows if row.problem):
        places = list(range(0, ids.shape[1], 2))[: row.entries]
        slots[row.index] = False
        ids[row.index, places], slots[row.index, places] = family.tokens["image"].placeholder, True
        row.items = grid_items([(family.cell, family.cell)] * len(places), family.cell)
    firsts = list(accumulate((row.entries for row in rows), initial=0))
    sizes = {firsts[row.index] + entry: item.size for row in rows for item in row.items for entry in item.entries}
    changes = {"input_ids": ids, "imgs_sizes": torch.tensor(list(sizes.values()), device=ids.device) if sizes else None}
    if pixels is not None and len(sizes) < len(pixels):
        changes["pixel_values"] = pixels[list(sizes)]
    return changes | {name: None for name in ("num_patches", COUNTS) if name in arguments}
