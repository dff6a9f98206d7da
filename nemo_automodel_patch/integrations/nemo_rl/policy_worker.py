"""In AutoModel's policy worker: gives `forward` the record, and tells it which tokens are slots."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ... import reporting
from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...errors import listed, restated, warn_once
from ...families.registry import family_of_model
from ...insertion.check import COUNTS, MASK, RECORD, SKIPPED, Skipped
from ...media.image.modality import unrecorded
from ...media.registry import modality_of
from ...media.video.modality import unrecorded_video
from ...model.replay import can_replay
from ...readback import upload
from ...record.record import Record
from ..automodel import checked
from .job import Job
from .rows import Row, check_rows, modalities_apart
from .transport import FIELDS, ROUTES, part_of, segments

_BATCH = "_nemo_automodel_patch_batch"


def install_data(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        inputs = call()
        for name in FIELDS:
            inputs.vlm_kwargs.pop(name, None)
        setattr(inputs, _BATCH, call["mb"])  # the rows are known here, and the model only later
        return inputs

    wrap(edits, module, "process_microbatch", process, "mb", report=process)


def install_forward(module: ModuleType, edits: Edits) -> None:
    def forward(call: Call) -> Any:
        model = call["model"]
        amend = _amendment(model, call["processed_inputs"])
        if amend is None:
            return call()

        def hook(model: Any, args: Any, arguments: dict[str, Any]) -> Any:
            return args, amend(arguments)

        with model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True):
            return call()

    def build(call: Call) -> Any:
        amend = _amendment(call["model"], call["processed_inputs"])
        return amend(call()) if amend else call()

    if hasattr(module, "_build_model_batch"):  # later releases build the arguments first, and shard them
        wrap(edits, module, "_build_model_batch", build, "model processed_inputs")
    else:
        wrap(edits, module, "model_forward", forward, "model processed_inputs")


def _amendment(model: Any, inputs: Any) -> Callable[[Mapping[str, Any]], dict[str, Any]] | None:
    """Returns a function that completes `forward`'s arguments for this microbatch, or None if they need nothing."""
    if checked.is_checked(model):  # the driver, which has the loss masks, looks for lost images
        return lambda arguments: {**arguments, checked.SAMPLED_IDS: True}
    family, batch = family_of_model(model), getattr(inputs, _BATCH, {})
    if family is None and RECORD in batch:
        warn_once(f"{type(model).__name__} has no strict insertion, so only the driver checks this job's images.")
    if family is None or not batch:
        return None
    if "generation_logprobs" in batch and segments(batch.get("pixel_values")):
        require("nemo_rl")
        if not Job.current().declared and "ray" in sys.modules and sys.modules["ray"].is_initialized():
            warn_once(
                "The driver does not protect this job, so its images are only counted, and neither repaired nor "
                "verified. Install this package in the driver's environment too."
            )
    routes = _routes(model, family, inputs)
    return lambda arguments: _amended(arguments, family, inputs) | routes


def _routes(model: Any, family: Any, inputs: Any) -> dict[str, Any]:
    """Returns the argument that makes `forward` replay this microbatch's routes, or {} if it must not or cannot."""
    batch = getattr(inputs, _BATCH)
    if ROUTES not in batch or not Job.current().route.replay:
        return {}
    routes, ids = batch[ROUTES], inputs.input_ids
    if not can_replay(family.backbone(model)):
        warn_once("Routes are NOT replayed, because this AutoModel's routers cannot. That came with 0.6.0.")
        return {}
    if routes.shape[:2] != ids.shape or getattr(inputs, "cp_buffers", None):
        warn_once("Routes are NOT replayed with sequence packing or context parallelism.")
        return {}
    reporting.performed[reporting.REPLAY] += 1
    # NeMo-RL pads with zeros, which would send a token to one expert several times.
    padding = torch.arange(ids.shape[1], device=routes.device) >= batch["input_lengths"].to(routes.device)[:, None]
    return {ROUTES: routes.masked_fill(padding[..., None, None], -1).to(ids.device)}


def _amended(arguments: Mapping[str, Any], family: Any, inputs: Any) -> dict[str, Any]:
    """Returns `forward`'s arguments with the record, and with a mask if some placeholders are not slots."""
    arguments, batch, ids = dict(arguments), getattr(inputs, _BATCH), arguments["input_ids"]
    no_slots = {MASK: torch.zeros_like(ids, dtype=torch.bool)}
    if getattr(inputs, "cp_buffers", None):  # the rows are sharded by now, and NeMo-RL allows no media with that
        return arguments | no_slots

    rows = check_rows(batch, family)
    slots = np.zeros((len(rows), len(rows[0].ids)), dtype=bool)
    for row in rows:
        if row.problem is not None and not row.masked:
            raise restated(row.problem, listed(row.problem, row=row.index))
        for kind, runs in row.runs.items():
            placed = not row.problem if kind == "image" else not row.masked
            for run in runs if placed else ():
                slots[row.index, run.start : run.start + run.length] = True

    skipped, partial_kinds = {}, set()
    for modality in modalities_apart(family.tokens):
        owners = [
            row for row in rows for part in part_of(batch, modality.argument, row.index) for _ in range(len(part))
        ]
        # A masked row's parts are encoded, so that ranks keep equal collectives, and placed nowhere.
        skipped[modality.unit] = {part for part, row in enumerate(owners) if row.masked}
        if not all(row.masked or row.record.of_kind(modality.kind) for row in owners):
            partial_kinds.add(modality.kind)  # a record must have all of a batch's items of a kind, or none
    if any(skipped.values()):
        arguments[SKIPPED] = Skipped(skipped, 0)

    recorded = any(row.record for row in rows) and all(row.problem or not row.parts or row.paired for row in rows)
    placeholders = np.isin([row.ids for row in rows], [tokens.placeholder for tokens in family.tokens.values()])
    broken = any(row.problem and (row.parts or row.sizes is not None) for row in rows)
    if broken:
        arguments |= _with_stand_ins(arguments, rows, slots, family)
    if recorded:
        arguments[RECORD] = sum((_record_of(row, partial_kinds) for row in rows), Record())
    if not broken and MASK not in arguments and np.array_equal(slots, placeholders):
        return arguments
    # Packed ids are shaped unlike the rows. They come without media, so a slot among them is an error anyway.
    return arguments | ({MASK: upload(slots, ids.device)} if slots.any() else no_slots)


def _record_of(row: Row, left_out: Collection[str]) -> Record:
    """Returns the row's part of `forward`'s record. A masked row must never stop a run, so it gets no evidence."""
    if row.problem:
        return row.record  # of its stand-ins
    kept = Record(entry for entry in row.record.entries if not row.masked and entry.kind not in left_out)
    counted = [entry for media, _, items in row.paired for entry in modality_of(media.kind).counted(media, items)]
    counted = [entry for entry in counted if not kept.of_kind(entry.kind)]
    return Record.of([*kept.entries, *counted], ordered=row.record.ordered and not counted)


def _with_stand_ins(
    arguments: Mapping[str, Any], rows: Sequence[Row], slots: np.ndarray, family: Any
) -> dict[str, Any]:
    """Shrinks each image and frame of a broken, masked row to one feature, and gives it a slot in `slots`.

    Dropping them would be simpler, but a rank that skips a sharded vision tower hangs the others.
    """
    ids, pixels = arguments["input_ids"].clone(), arguments.get("pixel_values")
    sizes: dict[int, Any] = {}  # of each entry that stays
    lengths, first = list[int](), 0
    for row in rows:
        if row.problem:
            places = _stand_in(row, range(0, ids.shape[1], 2), family)
            slots[row.index] = False
            ids[row.index, places], slots[row.index, places] = family.tokens["image"].placeholder, True
            own: list[Any] = [(family.cell, family.cell)] * sum(row.lengths)
        else:
            own = [item.size for item in row.items for _ in item.entries] if row.sizes is None else row.sizes.tolist()
        sizes |= dict(enumerate(own, first))
        lengths, first = lengths + (row.lengths or [1] * len(own)), first + row.parts
    changes = {"input_ids": ids, "imgs_sizes": torch.tensor(list(sizes.values()), device=ids.device) if sizes else None}
    if pixels is not None and len(sizes) < len(pixels):
        changes["pixel_values"] = pixels[list(sizes)]
    return changes | {"num_frames": lengths} | {name: None for name in ("num_patches", COUNTS) if name in arguments}


def _stand_in(row: Row, room: range, family: Any) -> list[int]:
    """Leaves the row as many of its items as there is `room` for, one cell in size, and returns their slots."""
    tubelet, size, left = family.tubelet or 1, (family.cell, family.cell), len(room)
    whole = row.lengths if sum(row.lengths) == row.parts and family.tubelet else [1] * row.parts
    row.lengths = []
    for length in whole:
        if left and length > 0:
            row.lengths.append(min(length, left * tubelet))
            left -= math.ceil(row.lengths[-1] / tubelet)
    videos = [unrecorded_video(length, size, tubelet) for length in row.lengths if length > 1]
    row.record = Record([unrecorded(size)] * row.lengths.count(1), videos)
    return list(room[: len(room) - left])
