"""Compares a learner's values and runs with the entries of a record, and names what went wrong."""

from collections.abc import Sequence

from ..core import causes
from ..core.fit import fit
from ..core.runs import Run
from ..errors import AlignmentError, Cause, Misfit, count
from ..media.entry import Entry
from ..media.measure import Measurement
from ..media.modality import Modality


def compare(
    modality: Modality, entries: Sequence[Entry], found: Sequence[Measurement], runs: Sequence[Run] = ()
) -> list[bool]:
    """For each measured item, whether it is its entry's bit for bit, and not only within the fingerprint's tolerance.

    Args:
        runs: the run of each item, if known, so that an error can give its position.

    Raises:
        AlignmentError: an item does not agree with its entry, or is another entry's bit for bit.
    """
    check_number(modality, len(entries), len(found), modality.miscounted)
    exact = [entry.is_exactly(each) for entry, each in zip(entries, found, strict=True)]
    wrong = [index for index, each in enumerate(found) if not entries[index].agrees(each)]
    doubtful = [index for index in range(len(found)) if index in wrong or not exact[index]]
    misfits, likely = [], []
    for index in doubtful:
        entry, each = entries[index], found[index]
        twins = [other for other in doubtful if other != index and entries[other].is_exactly(each)]
        if index in wrong:
            twins += [other for other in wrong if entries[other].fingerprint and entries[other].agrees(each)]
        copied = [n for n, other in enumerate(entries) if other.is_exactly(each) and other.source != entry.source]
        if twins or (copied and index not in wrong):
            cause = modality.swapped if twins else modality.substituted
            detail = f"these are the {modality.values_name} of the generator's {modality.kind} {(twins or copied)[0]}"
        elif index in wrong:
            cause, detail = modality.difference(entry, each)
        else:
            continue
        row, positions = runs[index].place if len(runs) == len(found) else (None, None)
        misfits.append(Misfit(modality.kind, index, row, positions, size=each.size, detail=detail))
        likely.append(cause)
    if misfits:
        raise wrong_media(misfits, len(found), likely[0])
    return exact


def check_number(modality: Modality, recorded: int, found: int, cause: Cause = causes.IMAGE_COUNT) -> None:
    """Raises `AlignmentError` unless the learner has as many items as were recorded."""
    if recorded != found:
        summary = f"The generator saw {count(recorded, modality.kind)}, but the learner has {found}."
        raise AlignmentError(summary, cause=cause)


def fit_record(modality: Modality, entries: Sequence[Entry], runs: Sequence[Run], cause: Cause | None = None) -> None:
    """Raises `AlignmentError` unless the runs have the lengths that the entries state. It needs no tensor."""
    fit(runs, [item for entry in entries for item in entry.items()], modality.unit, cause)


def repair_cause(entry: Entry, sizes: Sequence[Sequence[int]]) -> str:
    """The code of the likely cause of a `repaired` entry, given the sizes that the learner's processor had chosen."""
    size, own = entry.shape[1], set(map(tuple, sizes))
    if entry.kind == "sound":
        return causes.SOUND.code
    if size in own:
        return causes.PROCESSED_DIFFERENTLY.code
    return causes.TRANSPOSED.code if size[::-1] in own else causes.RESIZED.code


def wrong_media(misfits: Sequence[Misfit], total: int, cause: Cause) -> AlignmentError:
    """The error for items, out of `total` of one kind, that are not the recorded ones."""
    verb = "is" if len(misfits) == 1 else "are"
    subject = f"The {misfits[0].kind}" if total == 1 else f"{len(misfits)} of {total} {misfits[0].kind}s"
    return AlignmentError(f"{subject} {verb} not what the generator saw.", misfits, cause)
