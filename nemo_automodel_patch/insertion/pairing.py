"""Pairs a batch's items of every kind with their runs, and checks them against their record, on the host."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core import causes
from ..core.fit import Item, Media
from ..core.runs import Run
from ..errors import AlignmentError, Misfit
from ..media.registry import MODALITIES, modality_of
from ..record.compare import compare
from ..record.record import Record, recorded


class Paired(NamedTuple):
    """A batch's media of one kind, known to fit: the nth run takes the nth item."""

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
    """Gives each run of one placeholder its item. Raises `AlignmentError` if they do not fit.

    Args:
        found: the one or two kinds of media that have this placeholder, such as images and then video.
        record: it says how tiles form images, and in which order the two kinds stand.
        counts: the batch's `num_tokens`.
        document_of: gives the number of a run's packed sample. By default each row is one.
    """
    documents, paired = {run: document_of(run) for run in runs}, []
    shares = [runs] if len(found) < 2 else modality_of(found[1].kind).share(runs, found[1], found[0], documents)
    for media, own in zip(found, shares, strict=False):
        modality = modality_of(media.kind)
        entries = recorded(record, modality) or ()
        paired.append(Paired(media, own, modality.pair(own, media, entries, counts, documents)))
    if len(paired) > 1 and record is not None and record.ordered:
        _check_order(runs, paired, record)
    return paired


def _check_order(runs: Sequence[Run], paired: Sequence[Paired], record: Record) -> None:
    """Raises `AlignmentError` if the record's order fits the runs too, and gives one of them to another kind.

    A record whose order does not fit the runs was added up kind by kind. The lengths of the runs then decide alone.
    """
    kinds = {run: modality_of(each.media.kind).kind for each in paired for run in each.runs}
    shared = set(kinds.values())
    stated = [(entry.kind, tokens) for entry in record.entries if entry.kind in shared for tokens in entry.token_counts]
    if [tokens for _, tokens in stated] != [run.length for run in runs]:
        return
    misfits = [
        Misfit(
            kinds[run], None, *run.place, detail=f"the record has {kind} for the run at {run.start}, not {kinds[run]}"
        )
        for run, (kind, _) in zip(runs, stated, strict=True)
        if kind != kinds[run]
    ]
    if misfits:
        summary = "The media stand in another order than their record, which must be added up in the prompt's order."
        raise AlignmentError(summary, misfits, causes.REORDERED)


def measure_arguments(given: Mapping[str, Any]) -> dict[str, Tensor]:
    """By kind, the checksums and fingerprints of the media among `forward`'s arguments. It does not read the device."""
    measured = {
        each.kind: each.measure_argument(given[each.argument], given.get(each.layout_argument))
        for each in MODALITIES
        if each.argument in given
    }
    return {kind: rows for kind, rows in measured.items() if rows is not None}


def hold_to_record(record: Record, paired: Paired, measured: Mapping[str, np.ndarray]) -> bool:
    """Raises `AlignmentError` unless these are the recorded media. Returns whether that was shown bit for bit.

    Args:
        measured: the host's copy of what `measure_arguments` gave.
    """
    modality = modality_of(paired.media.kind)
    entries = recorded(record, modality)
    if entries is None:
        return True
    exact = compare(modality, entries, modality.measurements(paired.media, paired.items, measured), paired.runs)
    return all(same or not entry.fingerprint for entry, same in zip(entries, exact, strict=True))
