"""Compares the learner's images with their record, and names what went wrong."""

from collections.abc import Sequence

import numpy as np
import torch

from ..core import causes
from ..core.runs import Run
from ..errors import AlignmentError, Cause, Misfit, count
from .measure import CHANNELS, SUMS, UNIT, Measurement
from .record import ImageRecord, Record
from .video_and_sound import Evidence

TOLERANCE = 0.01  # of the pixels' magnitude; a cast to bfloat16 moves a value by 0.004 of it at most


def compare(record: Record, found: Sequence[Measurement], runs: Sequence[Run] = ()) -> list[bool]:
    """For each image, whether it is the recorded one bit for bit, and not only within the fingerprint's tolerance.

    Raises `AlignmentError` for one that does not agree with its entry, or that is another entry's bit for bit.
    """
    check_number(record, len(found))
    exact = [_is_exact(*pair) for pair in zip(record, found, strict=True)]
    wrong = [index for index in range(len(found)) if not agrees(record[index], found[index])]
    doubtful = [index for index in range(len(found)) if index in wrong or not exact[index]]
    misfits, likely = [], []
    for index in doubtful:
        twins = [other for other in doubtful if other != index and _is_exact(record[other], found[index])]
        if index in wrong:
            twins += [other for other in wrong if record[other].fingerprint and agrees(record[other], found[index])]
        if twins:
            cause, detail = causes.SWAPPED, f"these are the pixels of the generator's image {twins[0]}"
        elif index in wrong:
            cause, detail = _difference(record[index], found[index])
        else:
            continue
        row, positions = runs[index].place if runs else (None, None)
        misfits.append(Misfit(item=index, row=row, positions=positions, size=found[index].size, detail=detail))
        likely.append(cause)
    if misfits:
        raise wrong_media(misfits, len(found), likely[0])
    return exact


def agrees(image: ImageRecord, found: Measurement) -> bool:
    """Whether the pixels may be the recorded ones: exactly if the record is sealed, and otherwise nearly."""
    if (image.size, image.grid.tiles) != (found.size, found.tiles):
        return False
    if image.sealed and found.checksum is not None:
        return found.checksum == image.checksum
    if image.fingerprint is None:
        return True
    return _magnitude(np.subtract(found.fingerprint, image.fingerprint)) <= _allowance(image.fingerprint)


def compare_evidence(entries: Sequence[Evidence], found: Sequence[Measurement]) -> list[bool]:
    """`compare` for videos or for sounds, of which `entries` has at least one."""
    kind = entries[0].kind
    cause = causes.OTHER_FRAMES if kind == "video" else causes.OTHER_SOUND
    if len(entries) != len(found):
        summary = f"The generator had {count(len(entries), kind)}, but the learner has {len(found)}."
        raise AlignmentError(summary, cause=causes.JOINED_VIDEOS if kind == "video" else cause)
    checksums = [entry.checksum for entry in entries]
    exact = [each.checksum is not None and each.checksum == known for each, known in zip(found, checksums, strict=True)]
    misfits = []
    for index, (entry, each) in enumerate(zip(entries, found, strict=True)):
        if not exact[index] and each.checksum is not None and each.checksum in checksums:
            detail, cause = f"it is the generator's {kind} {checksums.index(each.checksum)}", causes.REORDERED
        else:
            detail = _disagreement(entry, each)
        if detail:
            misfits.append(Misfit(kind, index, size=each.size, detail=detail))
    if misfits:
        raise wrong_media(misfits, len(found), cause)
    return exact


def _disagreement(entry: Evidence, found: Measurement) -> str:
    """How a video or a sound differs from its entry. Empty if it may be the same."""
    if entry.shape != (found.tiles, found.size):
        form = "{} frames of {}x{} pixels" if entry.kind == "video" else "{} clips with {} mel frames of {} bins"
        entries, size = entry.shape
        return f"{form.format(found.tiles, *found.size)}, but the generator had {form.format(entries, *size)}"
    gap = _magnitude(np.subtract(found.fingerprint, entry.fingerprint or found.fingerprint))
    if gap > _allowance(entry.fingerprint or found.fingerprint):
        return f"the shape is right, but the values differ by about {gap:.2g}"
    if entry.sealed and found.checksum not in (None, entry.checksum):
        return "the shape is right, but some values have changed since they were sealed"
    return ""


def check_number(record: Record, images: int) -> None:
    if len(record) != images:
        summary = f"The generator saw {count(len(record), 'image')}, but the learner has {images}."
        raise AlignmentError(summary, cause=causes.IMAGE_COUNT)


def wrong_media(misfits: Sequence[Misfit], total: int, cause: Cause) -> AlignmentError:
    verb = "is" if len(misfits) == 1 else "are"
    subject = f"The {misfits[0].kind}" if total == 1 else f"{len(misfits)} of {total} {misfits[0].kind}s"
    return AlignmentError(f"{subject} {verb} not what the generator saw.", misfits, cause)


def _is_exact(image: ImageRecord, found: Measurement) -> bool:
    return found.checksum is not None and (image.checksum, image.size) == (found.checksum, found.size)


def _difference(image: ImageRecord, found: Measurement) -> tuple[Cause, str]:
    if image.grid.tiles != found.tiles:
        return causes.GROUPING, f"{count(found.tiles, 'tile')}, but the generator had {image.grid.tiles}"
    if image.size != found.size:
        cause = causes.TRANSPOSED if image.size == found.size[::-1] else causes.RESIZED
        return cause, "{}x{} pixels, but the generator had {}x{}".format(*found.size, *image.size)
    recorded = image.fingerprint or found.fingerprint
    gap = _magnitude(np.subtract(found.fingerprint, recorded))
    if gap <= _allowance(recorded):
        return causes.SUBSTITUTED, "the size is right, but some pixels have changed since they were sealed"
    if gap > 2**20:
        return causes.SUBSTITUTED, "its pixels are not finite"
    rescaled = _rescaling_error(recorded, found) < min(gap / 4, _allowance(found.fingerprint))
    cause = causes.NORMALISATION if rescaled else causes.SUBSTITUTED
    return cause, f"the size is right, but the pixels differ by about {gap:.2g}"


def _rescaling_error(recorded: Sequence[int], found: Measurement) -> float:
    """What is left of a difference once each channel may be stretched and shifted. Fingerprints are linear."""
    flat = Measurement.of(torch.ones(found.tiles, CHANNELS, *found.size)).fingerprint
    left = []
    for before, after, ones in np.reshape([recorded, found.fingerprint, flat], (3, CHANNELS, SUMS)).swapaxes(0, 1):
        basis = np.stack([before, ones], axis=1).astype(np.float64)
        scale, _, rank, _ = np.linalg.lstsq(basis, after, rcond=1e-3)
        if rank < 2 or scale[0] < 0.05:  # any blank picture is a rescaling of any other
            return np.inf
        left.append(after - basis @ scale)
    return _magnitude(np.concatenate(left))


def _magnitude(sums: np.ndarray) -> float:
    return float(np.mean(np.square(sums / UNIT))) ** 0.5


def _allowance(fingerprint: Sequence[int]) -> float:
    return TOLERANCE * max(_magnitude(np.array(fingerprint)), 0.5)
