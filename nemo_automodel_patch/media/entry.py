"""`Entry`, a record's description of one image, video or sound, and the `Level` of certainty that it earns."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.fit import Item
from ..core.images import Size
from .measure import CHANNELS, SUMS, Measurement, allowance, magnitude


class Level(IntEnum):
    """How surely the learner's image, video or sound is the generator's. Each level includes those below it."""

    COUNT = 1
    GEOMETRY = 2
    PIXELS = 3

    def __str__(self) -> str:
        return ("count matched", "geometry reproduced", "pixels verified")[self - 1]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """One processed image, video or sound. Each modality's subclass adds its geometry and its `settings`.

    Equality ignores the last three fields, which the learner sets.

    Attributes:
        source: a digest of the decoded source before it was processed, or None if that was not seen.
        fingerprint: a tolerant summary of the processed values, or None if they were not seen.
        captured: whether this was observed in the generator. Otherwise it describes a reproduction.
        checksum: an exact summary of the processed values in bfloat16, or None.
        sealed: whether the checksum is of the learner's own tensor, so that any other values are an error.
        repaired: whether that tensor replaced what the learner's processor had made.
    """

    kind: ClassVar[str]

    source: str | None = None
    fingerprint: tuple[int, ...] | None = None
    captured: bool = False
    checksum: str | None = field(default=None, compare=False)
    sealed: bool = field(default=False, compare=False)
    repaired: bool = field(default=False, compare=False)
    if TYPE_CHECKING:
        settings: Any

    def __post_init__(self) -> None:
        for digest in (self.source, self.checksum):
            if digest is not None and not re.fullmatch("[0-9a-f]{16}", digest):
                raise ValueError(f"a source digest or a checksum is 16 hexadecimal digits, not {digest!r}")
        if self.fingerprint is not None and len(self.fingerprint) != CHANNELS * SUMS:
            raise ValueError(f"a fingerprint has {CHANNELS * SUMS} numbers, not {len(self.fingerprint)}")
        shape = self.shape[0], *self.shape[1]
        if (
            not all(isinstance(n, int) and abs(n) < 2**62 for n in (*shape, *(self.fingerprint or ())))
            or min(shape) < 1
        ):
            raise ValueError(f"a fingerprint holds whole numbers, and a shape positive ones: {self}")

    @property
    def shape(self) -> tuple[int, Size]:
        """The number of its parts (tiles, frames or clips) in the learner's tensor, and their size."""
        raise NotImplementedError

    @property
    def token_counts(self) -> tuple[int, ...]:
        """The length of each of its runs of placeholders."""
        raise NotImplementedError

    @property
    def level(self) -> Level:
        """How well a tensor is verified if its checksum matches this entry."""
        if self.captured and self.fingerprint is not None and self.checksum is not None:
            return Level.PIXELS
        if self.captured or self.source is not None:
            return Level.GEOMETRY
        return Level.COUNT

    def items(self) -> list[Item]:
        """Returns one `Item` for each run of placeholders that this medium fills."""
        return [Item(tokens, self.shape[1]) for tokens in self.token_counts]

    def is_exactly(self, found: Measurement) -> bool:
        """Whether the measured values are this entry's, bit for bit in bfloat16."""
        return found.checksum is not None and (self.checksum, self.shape[1]) == (found.checksum, found.size)

    def agrees(self, found: Measurement) -> bool:
        """Whether the measured values may be this entry's: by the checksum if it is sealed, else by the fingerprint."""
        if self.shape != (found.parts, found.size):
            return False
        if self.sealed and found.checksum is not None:
            return found.checksum == self.checksum
        return self.fingerprint is None or not self.gap(found)

    def gap(self, found: Measurement) -> float:
        """The root-mean-square difference from the measured values, by the fingerprints. 0 if rounding explains it."""
        recorded = self.fingerprint or found.fingerprint
        gap = magnitude([ours - theirs for ours, theirs in zip(recorded, found.fingerprint, strict=True)])
        return gap if gap > allowance(recorded) else 0.0
