"""Pairs a batch's items of every kind with their runs, and holds them to their record. Host work on integers."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..core.causes import MISCOUNTED
from ..core.fit import Item, Media, fit, group_tiles
from ..core.runs import Run
from ..core.sounds import join_clips
from ..core.videos import refuse_joined, share_runs
from ..record.compare import compare, compare_evidence
from ..record.measure import Measurement
from ..record.record import Record


class Paired(NamedTuple):
    """The nth run takes the nth item."""

    media: Media
    runs: Sequence[Run]
    items: list[Item]


def pair_all(
    runs: Sequence[Run],
    found: Sequence[Media],
    record: Record | None = None,
    counts: np.ndarray | None = None,
    document_of: Callable[[Run], int] = attrgetter("row"),
) -> list[Paired]:
    """`pair` for the media that share one placeholder: images and video, or sound alone.

    Args:
        document_of: gives the number of a run's packed sample. By default each row is one.
    """
    by_kind = {media.kind: media for media in found}
    if "tubelet" not in by_kind:
        return [Paired(media, runs, pair(runs, media, record, counts)) for media in found]
    images, tubelets = by_kind.get("image"), by_kind["tubelet"]
    documents = {run: document_of(run) for run in runs}
    image_runs, video_runs = share_runs(runs, images, tubelets, documents)
    paired = [] if images is None else [Paired(images, image_runs, pair(image_runs, images, record, counts))]
    paired.append(Paired(tubelets, video_runs, fit(video_runs, tubelets.items, "tubelet")))
    refuse_joined(video_runs, tubelets, documents)
    return paired


def pair(runs: Sequence[Run], media: Media, record: Record | None, counts: np.ndarray | None) -> list[Item]:
    """`fit`, with all that the batch says about its images: the record's tiles, and the `counts` of `num_tokens`."""
    items = join_clips(runs, media.items) if media.kind == "clip" else media.items
    if media.kind != "image" or media.data is None:
        return fit(runs, items, media.kind, media.cause)
    if record and all(item.joinable for item in items):
        items = group_tiles(items, [image.grid.tiles for image in record])
    items = fit(runs, items)
    if counts is not None:
        fit(runs, [Item(features) for features in counts.reshape(-1).tolist()], cause=MISCOUNTED)
    return items


def hold_to_record(record: Record, paired: Paired, measured: np.ndarray) -> bool:
    """Raises `AlignmentError` unless these are the recorded media. Returns whether that was shown bit for bit.

    A record without any video, or without any sound, says nothing of them: version 1 has neither.

    Args:
        measured: what `measure` gave for the entries of the argument that the media came in.
    """
    media, runs, items = paired
    if media.kind == "image":
        rows = measured if media.data.places is None else measured[media.data.places]
        exact = compare(record, [Measurement.join(item.size, rows[list(item.entries)]) for item in items], runs)
        return all(same or not image.fingerprint for image, same in zip(record, exact, strict=True))
    entries = record.sounds if media.kind == "clip" else record.videos
    if not entries:
        return True
    if media.kind == "clip":
        bins = media.data[0].shape[-1]
        found = [Measurement.join((sum(item.size or ()), bins), measured[list(item.entries)]) for item in items]
    else:
        owners = media.data.owners
        videos = groupby(items, lambda item: owners[item.entries[0]])
        found = [Measurement.join(next(each).size, measured[media.data.entries(owner)]) for owner, each in videos]
    exact = compare_evidence(entries, found)
    return all(same or not entry.fingerprint for entry, same in zip(entries, exact, strict=True))
