"""Which tokens are slots. Host-side integers only."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Tokens(NamedTuple):
    """A modality's placeholder, and the two tokens that frame each run of it."""

    placeholder: int
    start: int
    end: int

    @classmethod
    def framing(cls, placeholder: int) -> "Tokens":
        """Configs name the placeholder only. In Nemotron's vocabularies the frame follows it: 18, 19, 20."""
        return cls(placeholder, placeholder + 1, placeholder + 2)


class Run(NamedTuple):
    """Consecutive slots within one row and one document."""

    row: int
    start: int
    length: int
    opened: bool  # the start token stands right before it
    closed: bool  # the end token stands right after it

    @property
    def positions(self) -> tuple[int, int]:
        return self.start, self.start + self.length - 1


def find_runs(
    ids: ArrayLike,
    tokens: Tokens,
    *,
    has_media: bool,
    valid: ArrayLike | None = None,
    document_starts: ArrayLike = (),
) -> list[Run]:
    """The slot runs of `ids` ([rows, length] or [length]), in order.

    `valid` decides where it is given. Otherwise a run that touches its frame holds slots and a loose one is text,
    as it was for the generator; but media with no framed run at all make every run a slot run.
    `document_starts` are indices into the flattened ids.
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
