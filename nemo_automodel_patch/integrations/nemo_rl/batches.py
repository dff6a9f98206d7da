"""NeMo-RL's batches and their `PackedTensor`s, which hold each row's media as a list of segments."""

import copy
import importlib
import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ...insertion.check import RECORD

Message = dict[str, Any]
Batch = MutableMapping[str, Any]

# The packed fields that this package adds to a flattened batch. Only packed fields get from there to the policy.
NOTES = "image_notes"  # what flattening found out about a row
SAMPLED = "sampled_tokens"  # the loss mask, which PPO leaves out when it asks for log-probs
PROMPT_SOURCES = "prompt_sources"  # see `sources`
FIELDS = (RECORD, NOTES, SAMPLED, PROMPT_SOURCES)
# Those that the driver adds for AutoModel's workers, once the others are gone.
SEALS, SLOTS, REPLAYED = "media_seals", "media_slots", "replayed_experts"

SOUND = ("sound_features", "sound_attention_mask")  # as AutoModel takes clips
MEGATRON_SOUND = ("sound_clips", "sound_length")  # the same features, and each clip's number of frames
# With transformers' names, which no learner takes.
SOUND_FIELDS = (*SOUND, *MEGATRON_SOUND, "input_features", "input_features_mask", "feature_attention_mask")


class Packed(Protocol):
    """What we use of a `PackedTensor`."""

    def iter_logical_segments(self) -> Iterator[Tensor | None]: ...
    def slice(self, indices: list[int]) -> Self: ...
    def concat(self, parts: list[Self]) -> Self: ...
    def empty_like(self, other: Self) -> Self: ...
    def enable_deduplication(self) -> Self: ...


def is_packed(value: object) -> bool:
    return hasattr(value, "iter_logical_segments")


def segments(value: Packed | None) -> list[Tensor]:
    """Returns the tensors of a packed field in order, or none for any other value."""
    if value is None or not is_packed(value):
        return []
    return [part for part in value.iter_logical_segments() if part is not None]


def part_of(batch: Mapping[str, Any], name: str, row: int) -> list[Tensor]:
    """Returns one row's tensors in the packed field `name`, or none if the batch has no such field."""
    if not is_packed(batch.get(name)):
        return []
    return segments(batch[name].slice([row]))


def pack(rows: Tensor | list[Tensor | None], *, pad: bool = False, like: Packed | None = None) -> Packed:
    """Packs one row, or a list of rows. With `pad`, a microbatch's segments are padded to the largest."""
    cls = importlib.import_module("nemo_rl.data.multimodal_utils").PackedTensor
    if not pad:
        return cls(rows, 0)
    if not can_patchify():
        return cls(rows, 0, pad_to_max_shape=True)
    mode = getattr(like, "preprocess_mode", None) or "pad_to_max_shape"
    return cls(rows, 0, preprocess_mode=mode, preprocess_kwargs=getattr(like, "preprocess_kwargs", None))


def can_patchify() -> bool:
    """Returns whether this is a later release, whose packed fields may cut images into patches and not pad them."""
    return hasattr(pack([None]), "preprocess_mode")


def json_tensor(content: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(content), "ascii"), dtype=torch.uint8)


def json_in(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def without_our_fields(batch: Batch) -> Batch:
    """Returns a copy of the batch that has only stock's fields."""
    batch = copy.copy(batch)
    for name in FIELDS:
        batch.pop(name, None)
    return batch
