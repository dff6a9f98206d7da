"""In AutoModel's policy worker: gives `forward` the record, and tells it which tokens are slots."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ...activation.control import require
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...core.images import grid_items
from ...errors import listed, restated, warn_once
from ...families.registry import family_of_model
from ...insertion.check import COUNTS, MASK, RECORD, SKIPPED, Skipped
from ...media.image.modality import unrecorded
from ...media.video.modality import unrecorded_video
from ...readback import upload
from ...record.record import Record
from ..automodel import checked
from .job import Job
from .rows import Row, check_rows
from .transport import FIELDS, SOUND, part_of, segments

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
    """A function that completes `forward`'s arguments for this microbatch, or None if they need nothing."""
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
    return partial(_amended, family=family, inputs=inputs)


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
        for run in ([] if row.problem else row.runs) + ([] if row.masked else row.sound_runs):
            slots[row.index, run.start : run.start + run.length] = True

    # A masked row's clips are encoded, so that ranks keep equal collectives, and placed nowhere.
    clips = [row for row in rows for part in part_of(batch, SOUND[0], row.index) for _ in range(len(part))]
    if any(row.masked for row in clips):
        arguments[SKIPPED] = Skipped({"clip": {entry for entry, row in enumerate(clips) if row.masked}}, 0)

    placeholders = np.isin([row.ids for row in rows], [tokens.placeholder for tokens in family.tokens.values()])
    broken = any(row.problem and (row.entries or row.sizes is not None) for row in rows)
    if broken:
        arguments |= _with_stand_ins(arguments, rows, slots, family)
    known = all(row.problem or not row.entries or row.paired for row in rows)
    if known and any(row.record or row.sounds or any(video.source for video in row.videos) for row in rows):
        every_sound = all(row.sounds or row.masked for row in clips)  # a record has all of a batch's sounds, or none
        sounds = [sound for row in rows if every_sound and not row.masked for sound in row.sounds]
        arguments[RECORD] = sum(map(_record_of, rows), Record(sounds=sounds)).to_tensor()
    if not broken and MASK not in arguments and np.array_equal(slots, placeholders):
        return arguments
    # Packed ids are shaped unlike the rows. They come without media, so a slot among them is an error anyway.
    return arguments | ({MASK: upload(slots, ids.device)} if slots.any() else no_slots)


def _record_of(row: Row) -> Record:
    """Its images and videos. A masked row's pixels are not checked, because it must never stop a run."""
    counted = [unrecorded(item.size or (), len(item.entries)) for item in row.items]
    if not row.masked:
        return Record(row.record or counted, row.videos)
    return Record(counted, [replace(video, fingerprint=None, checksum=None, sealed=False) for video in row.videos])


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
        lengths, first = lengths + (row.lengths or [1] * len(own)), first + row.entries
    changes = {"input_ids": ids, "imgs_sizes": torch.tensor(list(sizes.values()), device=ids.device) if sizes else None}
    if pixels is not None and len(sizes) < len(pixels):
        changes["pixel_values"] = pixels[list(sizes)]
    return changes | {"num_frames": lengths} | {name: None for name in ("num_patches", COUNTS) if name in arguments}


def _stand_in(row: Row, room: range, family: Any) -> list[int]:
    """Leaves the row as many of its items as there is `room` for, one cell in size, and returns their slots."""
    tubelet, size, left = family.tubelet or 1, (family.cell, family.cell), len(room)
    whole = row.lengths if sum(row.lengths) == row.entries and family.tubelet else [1] * row.entries
    row.lengths = []
    for length in whole:
        if left and length > 0:
            row.lengths.append(min(length, left * tubelet))
            left -= math.ceil(row.lengths[-1] / tubelet)
    row.items = grid_items([size] * row.lengths.count(1), family.cell)
    row.videos = [unrecorded_video(length, size, tubelet) for length in row.lengths if length > 1]
    return list(room[: len(room) - left])
