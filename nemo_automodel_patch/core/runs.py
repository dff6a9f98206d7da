"""Finds the runs of placeholders that media must fill."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

NOWHERE = -1


class Tokens(NamedTuple):
    """The ids of a placeholder, and of the two tokens that frame each run of it."""

    placeholder: int
    start: int
    end: int


class Run(NamedTuple):
    """Consecutive placeholders that media must fill, within one row and one packed sample."""

    row: int
    start: int
    length: int
    opened: bool  # the start token stands right before it
    closed: bool  # the end token stands right after it

    @property
    def cut(self) -> bool:
        """Whether truncation has cut it: it has only half of its frame, or starts its row without a frame."""
        return self.opened != self.closed or (not self.opened and self.start == 0 and self.length > 1)

    @property
    def place(self) -> tuple[int | None, tuple[int, int] | None]:
        """Its row, and its first and last position, as a `Misfit` holds them."""
        return (None, None) if self.row == NOWHERE else (self.row, (self.start, self.start + self.length - 1))


def runs_of(lengths: Iterable[int]) -> list[Run]:
    """Makes framed runs without positions, for callers that know only the lengths."""
    return [Run(NOWHERE, NOWHERE, length, True, True) for length in lengths]


def find_runs(
    ids: ArrayLike,
    tokens: Tokens,
    *,
    has_media: bool,
    valid: ArrayLike | None = None,
    document_starts: ArrayLike = (),
) -> list[Run]:
    """Finds the runs of placeholders that media must fill in `ids`, [rows, length] or [length], in order.

    A run next to its start or end token is made of slots. Other placeholders are text, as they were for the generator.

    Args:
        has_media: whether media came with the ids. If so, and no run is framed, every placeholder is a slot.
        valid: shaped like `ids`. Where it is given, it alone says which placeholders are slots.
        document_starts: indices into the flattened ids. No run crosses one.
    """
    ids = np.asarray(ids)
    width, flat = ids.shape[-1], ids.reshape(-1)
    slot = flat == tokens.placeholder
    if valid is not None:
        slot &= np.asarray(valid).reshape(-1) != 0
    if not slot.any():
        return []

    border = np.zeros(flat.size + 1, dtype=bool)  # border[i]: token i starts a row or a document
    border[::width] = True
    border[np.asarray(document_starts, dtype=np.int64)] = True
    edge = border.copy()
    edge[1:-1] |= slot[1:] != slot[:-1]
    edges = np.flatnonzero(edge)
    is_run = slot[edges[:-1]]
    starts, stops = edges[:-1][is_run], edges[1:][is_run]

    opened = ~border[starts] & (flat[starts - 1] == tokens.start)
    closed = ~border[stops] & (flat[stops % flat.size] == tokens.end)
    framed = opened | closed
    columns = [starts // width, starts % width, stops - starts, opened, closed]
    if valid is None and (framed.any() or not has_media):
        columns = [column[framed] for column in columns]
    return list(map(Run, *(column.tolist() for column in columns)))
