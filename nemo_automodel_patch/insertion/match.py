"""Pairs runs with items, or raises. Plain integers only."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ..errors import AlignmentError, Misfit, count
from .causes import diagnose
from .runs import Run


class Entry(NamedTuple):
    """What the encoder makes of one image, tile, tubelet or clip."""

    offset: int  # its first row in the encoder's flattened output
    features: int
    size: tuple[int, ...]
    spare: int = 0  # further rows that its run may take: HF counts one more than vLLM for some clips


Item = Sequence[Entry]  # one entry, or the tiles of one image


class Span(NamedTuple):
    """`length` features from row `offset` go to the tokens from flat index `position`."""

    position: int
    offset: int
    length: int


def infer_tiles(runs: Sequence[Run], entries: Sequence[Entry]) -> list[Item]:
    """Groups entries into images where nothing says how: a run may take several in a row, if they are equal in size."""
    items: list[Item] = []
    first = 0
    for index, run in enumerate(runs[: len(entries)]):
        wanted = -(-run.length // entries[first].features)
        limit = min(first + wanted, len(entries) - (len(runs) - index - 1))  # later runs need an entry each
        stop = first + 1
        while stop < limit and entries[stop].size == entries[first].size:
            stop += 1
        items.append(entries[first:stop])
        first = stop
    return items + [[entry] for entry in entries[first:]]


def match(kind: str, runs: Sequence[Run], items: Sequence[Item]) -> None:
    """Raises unless the nth run has exactly the nth item's length, for every n."""
    misfits = [
        _misfit(kind, index, run, item)
        for index, (run, item) in enumerate(zip_longest(runs, items))
        if run is None or item is None or not 0 <= run.length - _features(item) <= item[-1].spare
    ]
    if not misfits:
        return
    if len(runs) != len(items):
        summary = f"{count(len(items), kind)} for {count(len(runs), 'run')} of placeholders."
    elif len(items) == 1:
        summary = f"The {kind} does not fit its placeholders."
    else:
        verb = "does not fit its" if len(misfits) == 1 else "do not fit their"
        summary = f"{len(misfits)} of {len(items)} {kind}s {verb} placeholders."
    raise AlignmentError(summary, misfits, diagnose(kind, runs, [_features(item) for item in items], misfits))


def spans(runs: Sequence[Run], items: Sequence[Item], width: int) -> Iterator[Span]:
    """Where matched items go, in ids of `width` tokens a row."""
    for run, item in zip(runs, items, strict=True):
        position, left = run.row * width + run.start, run.length
        for entry in item:
            length = min(left, entry.features + entry.spare)
            yield Span(position, entry.offset, length)
            position, left = position + length, left - length


def _features(item: Item) -> int:
    return sum(entry.features for entry in item)


def _misfit(kind: str, index: int, run: Run | None, item: Item | None) -> Misfit:
    return Misfit(
        kind=kind,
        item=index if item else None,
        row=run.row if run else None,
        positions=run.positions if run else None,
        placeholders=run.length if run else 0,
        features=_features(item) if item else None,
        size=item[0].size if item else None,
        tiles=len(item) if item else 1,
    )
