"""Seals a video or a sound that has been reproduced, and judges the learner's own against it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from ..core import causes
from ..errors import AlignmentError, count
from ..record.compare import compare_evidence
from ..record.level import Level
from ..record.measure import Measurement
from ..record.video_and_sound import Evidence
from .pixels import same_pixels
from .verification import VERIFY_SLACK

Entry = TypeVar("Entry", bound=Evidence)


def check_sources(recorded: Sequence[Evidence] | None, sources: int, kind: str) -> None:
    """Raises `AlignmentError` unless a record, if there is one, has an entry for each of the sources."""
    if recorded is not None and len(recorded) != sources:
        summary = f"The generator had {count(len(recorded), kind)}, but the learner has {sources}."
        raise AlignmentError(summary, cause=causes.IMAGE_COUNT)


def sealed(made: Sequence[Entry], found: Sequence[Measurement], recorded: Sequence[Entry] | None) -> list[Entry]:
    """The entries for what was `made`, sealed. Raises `AlignmentError` if it is not what the generator `recorded`."""
    entries = [replace(entry, fingerprint=each.fingerprint) for entry, each in zip(made, found, strict=True)]
    if recorded:
        exact = compare_evidence([replace(entry, sealed=False) for entry in recorded], found)
        for index, given in enumerate(recorded):
            # The generator's own entry stays only on exact evidence: its source digest, or its checksum.
            if given.fingerprint is not None and (exact[index] or given.source == entries[index].source):
                entries[index] = given
    pairs = zip(entries, found, strict=True)
    return [replace(entry, checksum=each.checksum, sealed=True, repaired=False) for entry, each in pairs]


def levels_by_record(recorded: Sequence[Evidence], found: Sequence[Measurement]) -> list[Level]:
    """Without the sources, only an equal checksum keeps an entry's level. Without entries, the counts are all."""
    if not recorded:
        return [Level.COUNT] * len(found)
    exact = compare_evidence(recorded, found)
    return [
        entry.level if same else min(entry.level, Level.GEOMETRY) for entry, same in zip(recorded, exact, strict=True)
    ]


def levels_by_values(
    made: Sequence[Evidence], found: Sequence[Measurement], own: Sequence[Tensor], wanted: Sequence[Tensor]
) -> list[Level]:
    """Raises `AlignmentError` unless each value of the learner's `own` is the reproduction's, which `made` seals."""
    # As the values may have been on the way. A seal that is kept fails the comparison, which then names the cause.
    near = [same_pixels(ours.bfloat16(), theirs, VERIFY_SLACK) for ours, theirs in zip(own, wanted, strict=False)]
    judged = [replace(entry, sealed=not all(near[index : index + 1])) for index, entry in enumerate(made)]
    compare_evidence(judged, [each._replace(checksum=each.checksum or "") for each in found])
    return [entry.level for entry in made]
