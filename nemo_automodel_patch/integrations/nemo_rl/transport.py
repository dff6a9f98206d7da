"""How the outcome for a message's images reaches the policy. NeMo-RL carries only `PackedTensor`s that far.

The record travels as one, beside the pixels. A refusal is JSON text on the message, which flattening turns into one.
Release 0.1 kept its records in that text too, so replay buffers may hold them there.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core.causes import malformed
from ...core.runs import Tokens
from ...errors import AlignmentError, Cause, Misfit, listed, restated
from ...insertion.check import RECORD
from ...media.image.modality import unrecorded
from ...record.record import Record
from .job import Job
from .route import AUTOMODEL

NOTES = "image_notes"
NOTES_VERSION = 1
FIELDS = (RECORD, NOTES)
SOUND = ("sound_features", "sound_attention_mask")  # as AutoModel takes clips
MEGATRON_SOUND = ("sound_clips", "sound_length")  # the same features, and each clip's number of frames
# With transformers' names, which no learner takes.
SOUND_FIELDS = (*SOUND, *MEGATRON_SOUND, "input_features", "input_features_mask", "feature_attention_mask")

Message = MutableMapping[str, Any]


def segments(packed: Any) -> list[Tensor]:
    """The tensors of a `PackedTensor`, in order. Anything else has none."""
    parts = packed.iter_logical_segments() if hasattr(packed, "iter_logical_segments") else ()
    return [part for part in parts if part is not None]


def part_of(batch: Mapping[str, Any], name: str, row: int) -> list[Tensor]:
    packed: Any = batch.get(name)
    return segments(packed.slice([row])) if hasattr(packed, "iter_logical_segments") else []


def take_out(batch: Any, rows: list[int], tokens: Tokens, names: Sequence[str]) -> None:
    """Makes text of these rows' placeholders, and empties their part of each field in `names`. No tensor changes."""
    ids = batch["input_ids"] = batch["input_ids"].clone()
    ids[rows] = ids[rows].masked_fill(ids[rows] == tokens.placeholder, tokens.end)
    for name in names:
        if any(part_of(batch, name, row) for row in rows):
            parts = (batch[name].slice([row]) for row in range(len(ids)))
            batch[name] = batch[name].concat([p.empty_like(p) if row in rows else p for row, p in enumerate(parts)])


def as_images(parts: list[Tensor], sizes: np.ndarray | None, *, values: bool = True) -> list[Tensor]:
    """Segments of pixels as [entries, 3, height, width]. Later releases flatten a row's into patches, [1, n, 3·p·p].

    Without `values` only the shapes are right, and nothing is copied.
    """
    if not _are_patches(parts):
        return parts
    side, patches = math.isqrt(parts[0].shape[-1] // 3), sum(part.shape[-2] for part in parts)
    grids = [] if sizes is None else (sizes // side).tolist()
    areas = [high * wide for high, wide in grids]
    if sum(areas) != patches:
        malformed(f"`pixel_values` holds {patches} patches, but `imgs_sizes` gives {sum(areas)}.")
    if not values:
        return [torch.empty(()).expand(1, 3, high * side, wide * side) for high, wide in grids]
    chunks = torch.cat([part.flatten(end_dim=-2) for part in parts]).split(areas)
    return [
        rearrange(chunk, "(h w) (c y x) -> 1 c (h y) (w x)", h=high, y=side, x=side)
        for chunk, (high, _) in zip(chunks, grids, strict=True)
    ]


def entries_in(parts: list[Tensor], sizes: np.ndarray | None) -> int:
    """How many images, tiles or frames these segments of pixels hold."""
    return len(sizes) if _are_patches(parts) and sizes is not None else sum(map(len, parts))


def _are_patches(parts: list[Tensor]) -> bool:
    return bool(parts) and parts[0].shape[:-2] in ((), (1,))


def packed_like(pixels: Any, tensors: Tensor | list[Tensor], **options: Any) -> Any:
    """A `PackedTensor` that is deduplicated if `pixels` are: NeMo-RL cannot join the two kinds."""
    packed = type(pixels)(tensors, 0, **options)
    if pixels.deduplication_enabled:
        packed.enable_deduplication()
    return packed


def record_of(message: Mapping[str, Any]) -> Record:
    return sum(map(Record.from_tensor, segments(message.get(RECORD))), Record())


def note_of(error: AlignmentError) -> str:
    """The text that stands for a refusal, under `NOTES`."""
    cause = error.code and [error.code, error.likely_cause, error.remedy]
    misfits = [dataclasses.asdict(misfit) for misfit in listed(error, row=None, positions=None)]
    refusal = {"summary": error.summary, "misfits": misfits, "cause": cause}
    return json.dumps({"version": NOTES_VERSION, "images": [], "refusal": refusal})


def note_of_index(index: int) -> str:
    """The text that carries a row's index in its dataset, under `NOTES`."""
    return json.dumps({"version": NOTES_VERSION, "images": [], "refusal": None, "index": int(index)})


def note_of_repairs(repaired: int) -> str:
    """The text that says, under `NOTES`, how many of a prompt's pictures were replaced by the generator's."""
    return json.dumps({"version": NOTES_VERSION, "images": [], "refusal": None, "repaired": repaired})


def row_index(payload: np.ndarray) -> int | None:
    """The index that a flattened row's `NOTES` carry, if any."""
    return _noted(payload, "index")


def row_repairs(payload: np.ndarray) -> int | None:
    """The number of repairs that a flattened row's `NOTES` carry, if any."""
    return _noted(payload, "repaired")


def _noted(payload: np.ndarray, key: str) -> int | None:
    notes = (_parse(note) for _, note in _turns_and_notes(payload))
    return next((note[key] for note in notes if key in note), None)


def refusal_in(note: str) -> AlignmentError | None:
    refusal = _parse(note)["refusal"]
    if refusal is None:
        return None
    misfits = [Misfit(**fields) for fields in refusal["misfits"]]
    return AlignmentError(refusal["summary"], misfits, refusal["cause"] and Cause(*refusal["cause"]))


def row_refusal(payload: np.ndarray) -> AlignmentError | None:
    """All the refusals in a flattened row's `NOTES` as one, whose misfits name their turns."""
    notes = [(turn, refusal_in(note)) for turn, note in _turns_and_notes(payload)]
    refusals = [(turn, error) for turn, error in notes if error is not None]
    misfits = [misfit for turn, error in refusals for misfit in listed(error, turn=turn)]
    return restated(refusals[0][1], misfits) if refusals else None


def is_generated(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "assistant"


def install(module: ModuleType, edits: Edits) -> None:
    packed = required(module, "PackedTensor")

    def flatten(call: Call) -> Any:
        route = Job.current().route
        if route.data_plane and route.learner != AUTOMODEL:
            call["message_log"] = list(map(_settled, call["message_log"]))
        if not any(NOTES in message for message in call["message_log"]):
            return call()
        call["message_log"] = list(map(_migrated, call["message_log"]))
        notes, turn = [], 0
        for message in call["message_log"]:
            notes += [(turn, message[NOTES])] if NOTES in message else []
            turn += is_generated(message)
        return call() | {NOTES: packed(torch.frombuffer(bytearray(json.dumps(notes), "ascii"), dtype=torch.uint8), 0)}

    wrap(edits, module, "message_log_to_flat_messages", flatten, "message_log")


def _settled(message: Message) -> Message:
    """The message without our fields, for a route on which no later process reads them. Raises its refusal."""
    refusal = refusal_in(message[NOTES]) if NOTES in message else None
    if refusal is not None:
        raise refusal
    return {key: value for key, value in message.items() if key not in FIELDS}


def _turns_and_notes(payload: np.ndarray) -> list[tuple[int, str]]:
    return json.loads(payload.astype(np.uint8).tobytes())


def _parse(note: str) -> dict[str, Any]:
    fields = json.loads(note, object_hook=lambda each: {k: tuple(v) if type(v) is list else v for k, v in each.items()})
    if fields["version"] != NOTES_VERSION:
        raise ValueError(
            f"A rollout's `{NOTES}` has format version {fields['version']!r}, and this release reads {NOTES_VERSION}. "
            "Install the same release of nemo-automodel-patch in every environment."
        )
    return fields


def _migrated(message: Message) -> Message:
    """The message, or a copy with the records of release 0.1 beside its pixels. They have no seal."""
    images = _parse(message[NOTES])["images"] if NOTES in message else []
    if not images or not segments(message.get("pixel_values")):
        return message
    sizes = [size for part in segments(message.get("imgs_sizes")) for size in part.tolist()]
    record = Record(
        dataclasses.replace(Record.from_json(text)[0] if text else unrecorded(sizes[index]), repaired=repaired)
        for index, (_, repaired, text) in enumerate(images)
    )
    return {**message, RECORD: packed_like(message["pixel_values"], record.to_tensor())}
