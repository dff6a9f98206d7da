"""Finds a row's media from its token ids alone."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.runs import NOWHERE, Tokens, find_runs
from ..families.placeholders import RELEASED, Placeholder
from .dump import Row

_GIVEN = "as given"
_LONGER_THAN_PROSE = 16  # a run of this length needs no frame


class Item(NamedTuple):
    """One run of placeholders."""

    start: int
    tokens: int
    kind: str
    family: str


def placeholders(ids: Iterable[int]) -> Sequence[Placeholder]:
    """These ids as images' placeholders, or without any, those of the released models."""
    return [Placeholder(_GIVEN, "image", Tokens(each, NOWHERE, NOWHERE)) for each in set(ids)] or RELEASED


def items(row: Row, known: Sequence[Placeholder]) -> list[Item]:
    """In order. A placeholder that the policy sampled is text."""
    if not row.ids.size:
        return []
    given = np.ones(len(row.ids), dtype=bool)
    given[row.positions] = False
    largest = row.ids.max()
    found = []
    for family, kind, tokens, vocabulary in known:
        if vocabulary and largest >= vocabulary:
            continue
        for run in find_runs(row.ids, tokens, has_media=True, valid=given):
            if family == _GIVEN or (run.opened and run.closed) or run.length >= _LONGER_THAN_PROSE:
                found.append(Item(run.start, run.length, kind, family))
    return sorted(found)
