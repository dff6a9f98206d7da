"""Carries a message's record or refusal to the policy, in the `PackedTensor`s that alone get that far in NeMo-RL.

The record travels as one, beside the pixels. A refusal is JSON text on the message, which flattening turns into one.
Release 0.1 kept its records in that text too, so replay buffers may hold them there.
"""

import dataclasses
import functools
import inspect
import json
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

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

NOTES = "image_notes"
NOTES_VERSION = 1
FIELDS = (RECORD, NOTES)
TOO_LONG = "too-long"  # in report mode, the cause for a prompt that stock masks, and that fits once vLLM shrinks it
ROUTES = "routed_experts"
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
    """One row's tensors in the packed field `name`, or none if the batch lacks it."""
    packed: Any = batch.get(name)
    return segments(packed.slice([row])) if hasattr(packed, "iter_logical_segments") else []


def take_out(batch: Any, rows: list[int], tokens: Tokens, names: Sequence[str]) -> None:
    """Removes these rows' media: their placeholders become text, and their part of each field in `names` is emptied."""
    ids = batch["input_ids"] = batch["input_ids"].clone()
    ids[rows] = ids[rows].masked_fill(ids[rows] == tokens.placeholder, tokens.end)
    for name in names:
        if any(part_of(batch, name, row) for row in rows):
            parts = (batch[name].slice([row]) for row in range(len(ids)))
            batch[name] = batch[name].concat([p.empty_like(p) if row in rows else p for row, p in enumerate(parts)])


def as_images(parts: list[Tensor], sizes: np.ndarray | None, *, values: bool = True) -> list[Tensor]:
    """Pixels as tensors of [n, 3, height, width], also where later releases hold them as patches, [1, n, 3·p·p].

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
    """Packs `tensors`, with deduplication if `pixels` have it, because NeMo-RL cannot join the two kinds."""
    packed = type(pixels)(tensors, 0, **options)
    if pixels.deduplication_enabled:
        packed.enable_deduplication()
    return packed


_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)  # it is asked for each rollout


def keeps_images_apart(packed_class: type) -> bool:
    """Whether this NeMo-RL is a later one, which holds images of mixed sizes unpadded until they reach the worker."""
    return "preprocess_mode" in _signature(packed_class).parameters


def padding_option(packed_class: type) -> dict[str, Any]:
    """The argument that has NeMo-RL pad a microbatch's segments to its largest."""
    return {"preprocess_mode": "pad_to_max_shape"} if keeps_images_apart(packed_class) else {"pad_to_max_shape": True}


def packing_options(packed: Any) -> dict[str, Any]:
    """The arguments that pack other tensors as these are packed."""
    names = ("preprocess_mode", "preprocess_kwargs") if keeps_images_apart(type(packed)) else ("pad_to_max_shape",)
    return {name: getattr(packed, name) for name in names}


def record_of(message: Mapping[str, Any]) -> Record:
    """The record that a message carries, which is empty if it has none."""
    return sum(map(Record.from_tensor, segments(message.get(RECORD))), Record())


class RowNotes(NamedTuple):
    """What the notes of a row's messages say together. A field that none of them has keeps its default."""

    refusal: AlignmentError | None = None  # all of its refusals as one error, whose misfits name their turns
    in_dataset: int | None = None  # its index there
    repaired: int | None = None  # how many of its pictures the data processor replaced
    would_repair: Sequence[str] | None = None  # in report mode, the cause of each repair that no record shows
    compared: int = 0  # in how many turns a checked family's prompt was found to be the engine's


def note_of(error: AlignmentError | None = None, **fields: Any) -> str:
    """The text that a message carries under `NOTES`: a refusal, and any `fields` for `row_notes` to read."""
    refusal = None
    if error is not None:
        cause = error.code and [error.code, error.likely_cause, error.remedy]
        misfits = [dataclasses.asdict(misfit) for misfit in listed(error, row=None, positions=None)]
        refusal = {"summary": error.summary, "misfits": misfits, "cause": cause}
    return json.dumps({"version": NOTES_VERSION, "images": [], "refusal": refusal, **fields})


def add_note(message: Message, error: AlignmentError | None = None, **fields: Any) -> None:
    """Adds a refusal or `fields` to the message's note, and keeps what else that holds."""
    added = json.loads(note_of(error, **fields))
    before = json.loads(message.get(NOTES) or note_of())
    message[NOTES] = json.dumps(added | before | {name: value for name, value in added.items() if value})


def refusal_in(note: str) -> AlignmentError | None:
    """The error that one message's note holds, or None."""
    refusal = _parse(note)["refusal"]
    if refusal is None:
        return None
    misfits = [Misfit(**fields) for fields in refusal["misfits"]]
    return AlignmentError(refusal["summary"], misfits, refusal["cause"] and Cause(*refusal["cause"]))


def row_notes(payload: np.ndarray) -> RowNotes:
    """Reads the bytes that a flattened row has under `NOTES`."""
    notes = json.loads(payload.astype(np.uint8).tobytes())
    refusals = [(turn, error) for turn, note in notes if (error := refusal_in(note))]
    misfits = [misfit for turn, error in refusals for misfit in listed(error, turn=turn)]
    fields = ChainMap(*(_parse(note) for _, note in notes))
    refusal, compared = refusals and restated(refusals[0][1], misfits), sum("compared" in each for each in fields.maps)
    return RowNotes(refusal or None, fields.get("index"), fields.get("repaired"), fields.get("would_repair"), compared)


def is_generated(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "assistant"


def install(module: ModuleType, edits: Edits) -> None:
    packed = required(module, "PackedTensor")

    def flatten(call: Call) -> Any:
        if not any(NOTES in message for message in call["message_log"]):
            return call()
        call["message_log"] = list(map(_migrated, call["message_log"]))
        notes, turn = [], 0
        for message in call["message_log"]:
            notes += [(turn, message[NOTES])] if NOTES in message else []
            turn += is_generated(message)
        return call() | {NOTES: packed(torch.frombuffer(bytearray(json.dumps(notes), "ascii"), dtype=torch.uint8), 0)}

    wrap(edits, module, "message_log_to_flat_messages", flatten, "message_log", report=flatten)


def _parse(note: str) -> dict[str, Any]:
    fields = json.loads(note, object_hook=lambda each: {k: tuple(v) if type(v) is list else v for k, v in each.items()})
    if fields["version"] != NOTES_VERSION:
        raise ValueError(
            f"A rollout's `{NOTES}` has format version {fields['version']!r}, and this release reads {NOTES_VERSION}. "
            "Install the same release of nemo-automodel-patch in every environment."
        )
    return fields


def _migrated(message: Message) -> Message:
    """The message, with any records that release 0.1 kept in its note moved beside its pixels. They have no seal."""
    images = _parse(message[NOTES])["images"] if NOTES in message else []
    if not images or not segments(message.get("pixel_values")):
        return message
    sizes = [size for part in segments(message.get("imgs_sizes")) for size in part.tolist()]
    record = Record(
        dataclasses.replace(Record.from_json(text)[0] if text else unrecorded(sizes[index]), repaired=repaired)
        for index, (_, repaired, text) in enumerate(images)
    )
    return {**message, RECORD: packed_like(message["pixel_values"], record.to_tensor())}
