"""`Record`: the description of a prompt's media that travels beside their tensors, from the generator to `forward`."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from ..media.entry import Entry
from ..media.image.modality import ImageRecord
from ..media.modality import Modality
from . import formats


class Record(Sequence[ImageRecord]):
    """An entry for each image, video and sound of a prompt. For a row or a batch, add records up in the prompt's order.

    As a sequence it holds its images: `len`, indices and slices count those. `record[:]` is the whole record.

    Attributes:
        entries: those of every kind.
        images, videos, sounds: those of one kind, in the order of their placeholders.
        ordered: whether `entries` follows the prompt across kinds too. It does not if the kinds were given apart.
    """

    def __init__(
        self, images: Iterable[Entry] = (), videos: Iterable[Entry] = (), sounds: Iterable[Entry] = ()
    ) -> None:
        self.entries: tuple[Entry, ...] = (*images, *videos, *sounds)
        self.images, self.videos, self.sounds = map(self.of_kind, ("image", "video", "sound"))
        self.ordered = len({entry.kind for entry in self.entries}) < 2

    @classmethod
    def of(cls, entries: Iterable[Entry], ordered: bool = True) -> "Record":
        """The record of these entries, of any kinds. They stand in the prompt's order, unless `ordered` is false."""
        record = cls(entries)
        record.ordered = ordered
        return record

    def of_kind(self, kind: str) -> tuple[Any, ...]:
        """The entries of one kind, such as "video"."""
        return tuple(entry for entry in self.entries if entry.kind == kind)

    def __len__(self) -> int:
        return len(self.images)

    def __bool__(self) -> bool:
        return bool(self.entries)

    @overload
    def __getitem__(self, index: int) -> ImageRecord: ...
    @overload
    def __getitem__(self, index: slice) -> "Record": ...
    def __getitem__(self, index: int | slice) -> "ImageRecord | Record":
        if not isinstance(index, slice):
            return self.images[index]
        return Record.of(self.entries, self.ordered) if index == slice(None) else Record(self.images[index])

    def __add__(self, other: "Record") -> "Record":
        return Record.of(self.entries + other.entries, self.ordered and other.ordered)

    def __eq__(self, other: object) -> bool:
        """Compares kind by kind, because not every record knows the order across kinds."""
        by_kind = operator.attrgetter("kind")
        return isinstance(other, Record) and sorted(self.entries, key=by_kind) == sorted(other.entries, key=by_kind)

    def __repr__(self) -> str:
        return f"Record({list(self.entries)})"

    @property
    def token_counts(self) -> list[int]:
        """The length of each image's run of placeholders."""
        return [image.grid.tokens for image in self.images]

    def to_json(self) -> str:
        """The record as JSON text, which `from_json` reads."""
        return formats.to_json(self.entries, self.ordered)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        """Reads what `to_json` of this or an earlier release wrote. Raises `ValueError` for anything else."""
        return cls.of(*formats.from_json(text))

    def to_tensor(self) -> Tensor:
        """int64 [rows, 50] on the CPU, which `forward` takes as `image_record`. Concatenating two adds them up."""
        rows = [row for entry in self.entries for row in formats.to_rows(entry, self.ordered)]
        return torch.tensor(rows, dtype=torch.int64, device="cpu").reshape(-1, formats.COLUMNS)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Record":
        """Reads what `to_tensor` of this or an earlier release wrote. Raises `ValueError` for anything else."""
        if tensor.dtype != torch.int64:
            raise ValueError(f"an image record is int64, and this one was cast to {tensor.dtype}")
        return from_rows(tensor.cpu().numpy())


def from_rows(rows: np.ndarray) -> Record:
    """The record in the host's copy of its tensor. Raises `AlignmentError` if that is damaged."""
    return Record.of(*formats.from_rows(rows))


def recorded(record: Record | None, modality: Modality) -> tuple[Any, ...] | None:
    """The record's entries of one modality, or None if there is no record or it says nothing about that modality."""
    if record is None:
        return None
    entries = record.of_kind(modality.kind)
    return entries if entries or modality.always_recorded else None
