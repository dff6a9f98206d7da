"""`fit` decides whether media fit their runs of placeholders. `forward`, the trainers and `audit` all use it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any, NamedTuple

from ..errors import AlignmentError, Cause, Misfit, count
from . import causes
from .runs import Run, runs_of


class Item(NamedTuple):
    """What one run of placeholders takes: an image, a tubelet of video frames, or a sound."""

    features: int | None  # from its geometry alone; None for a source image that has not been processed
    size: tuple[int, ...] | None = None  # (height, width) of each of its entries, or (frames,)
    entries: tuple[int, ...] = ()  # where its data lies in the batch's tensor; several are the tiles of one image
    spare: int = 0  # further slots that its run may have: transformers counts one more than vLLM for some clips
    joinable: bool = False  # whether it may be one of an image's tiles, since the batch does not say
    resizable: bool = False  # whether it can still be made to fit a run of another length

    def takes(self, run: Run) -> bool:
        """Whether this item can fill the run. A run that truncation has cut never justifies a resize."""
        exact = self.features is not None and 0 <= run.length - self.features <= self.spare
        return exact or (self.resizable and not run.cut)


class Media(NamedTuple):
    """A batch's items of one kind, which the model encodes together."""

    kind: str  # "image", "tubelet" or "clip"
    items: list[Item]
    rows: list[int]  # how many features the encoder returns for each entry, padding included
    data: Any = None  # what the encoder is given
    cause: Cause | None = None  # set where the model has no encoder for these media


def fit(runs: Sequence[Run], items: Sequence[Item], kind: str = "image", cause: Cause | None = None) -> list[Item]:
    """Pairs the nth run with the nth item, and returns the items, with tiles joined into their images.

    Raises `AlignmentError`, with a misfit for each item that its run does not take and each run that has no item.
    Its likely cause is `cause`, where the caller knows better than the counts do, unless a run was cut.
    """
    items = _infer_tiles(runs, items)
    misfits = [
        _misfit(kind, index, run, item)
        for index, (run, item) in enumerate(zip_longest(runs, items))
        if run is None or item is None or not item.takes(run)
    ]
    if not misfits:
        return items
    if len(runs) != len(items):
        summary = f"{count(len(items), kind)} for {count(len(runs), 'run')} of placeholders."
    elif len(items) == 1:
        summary = f"The {kind} does not fit its placeholders."
    else:
        verb = "does not fit its" if len(misfits) == 1 else "do not fit their"
        summary = f"{len(misfits)} of {len(items)} {kind}s {verb} placeholders."
    likely = _diagnose(kind, runs, [item.features or 0 for item in items], misfits)
    raise AlignmentError(summary, misfits, likely if cause is None or likely is causes.TRUNCATED else cause)


def fit_number(runs: Sequence[Run], images: int, cause: Cause = causes.IMAGE_COUNT) -> None:
    """Raises `AlignmentError` unless there is one run for each image. The lengths of the runs are not checked."""
    fit(runs_of(run.length for run in runs), [Item(None, resizable=True)] * images, cause=cause)


def group_tiles(items: Sequence[Item], tiles: Sequence[int], cause: Cause = causes.TILING) -> list[Item]:
    """Joins single tiles into images of `tiles[n]` tiles each. Raises `AlignmentError` if they do not add up."""
    groups = [items[first:stop] for first, stop in pairwise(accumulate(tiles, initial=0))]
    if sum(tiles) != len(items) or min(tiles, default=0) < 0:
        summary = f"The images are said to have {count(sum(tiles), 'tile')}, but `pixel_values` holds {len(items)}."
        raise AlignmentError(summary, cause=cause)
    if any(tile.size != group[0].size for group in groups for tile in group):
        raise AlignmentError("Tiles of unlike sizes are said to form one image.", cause=cause)
    return [_joined(group) for group in groups if group]


def _infer_tiles(runs: Sequence[Run], items: Sequence[Item]) -> list[Item]:
    """Groups tiles into images by the runs' lengths, for a batch that does not state the grouping."""
    if len(items) <= len(runs) or not all(item.joinable for item in items):
        return list(items)
    images, first = [], 0
    for index, run in enumerate(runs):
        wanted = -(-run.length // (items[first].features or 1))
        limit = min(first + wanted, len(items) - (len(runs) - index - 1))  # later runs need a tile each
        stop = first + 1
        while stop < limit and items[stop].size == items[first].size:
            stop += 1
        images.append(_joined(items[first:stop]))
        first = stop
    return [*images, *items[first:]]


def _joined(tiles: Sequence[Item]) -> Item:
    entries = tuple(entry for tile in tiles for entry in tile.entries)
    return Item(sum(tile.features or 0 for tile in tiles), tiles[0].size, entries)


def _misfit(kind: str, index: int, run: Run | None, item: Item | None) -> Misfit:
    row, positions = run.place if run else (None, None)
    length = run.length if run else 0
    if item is None:
        return Misfit(kind, None, row, positions, length)
    detail = ""
    if item.features is None:
        detail = f"it cannot be made to fit {count(length, 'placeholder')}" if run else "it has no placeholders"
    return Misfit(kind, index, row, positions, length, item.features, item.size, len(item.entries) or 1, detail)


def _diagnose(kind: str, runs: Sequence[Run], features: Sequence[int], misfits: Sequence[Misfit]) -> Cause:
    """Guesses the cause of a misfit from the runs and from each item's number of `features`."""
    lengths = [run.length for run in runs]
    doubled = any(length == 2 * size - 1 > 1 for length, size in zip(lengths, features, strict=False))
    short = any(m.item is not None and (m.features is None or (m.placeholders or 0) < m.features) for m in misfits)
    if not features:
        return causes.MEDIA_MISSING
    if doubled or any(map(_is_second_expansion, pairwise(runs))):
        return causes.EXPANDED_TWICE
    if short and any(run.cut for run in runs):
        return causes.TRUNCATED
    if sorted(lengths) == sorted(features):
        return causes.REORDERED
    if len(runs) == len(features) and set(lengths) == {1}:
        return causes.NOT_EXPANDED
    if kind == "tubelet" and runs:
        return causes.VIDEO
    if any(misfit.tiles > 1 for misfit in misfits):
        return causes.TILING
    if len(runs) != len(features):
        return causes.MEDIA_MISSING if len(runs) > len(features) else causes.PLACEHOLDERS_MISSING
    return causes.SOUND if kind == "clip" else causes.RESIZED


def _is_second_expansion(pair: tuple[Run, Run]) -> bool:
    """Whether two runs look like one that was expanded twice: a framed run of n, then the other n - 1."""
    first, second = pair
    follows = second.row == first.row and second.start == first.start + first.length + 1
    return follows and first.closed and not second.opened and second.length == first.length - 1
