"""Counts what this process has checked and, in report mode, what it would have repaired or refused."""

import atexit
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from . import errors, settings
from .activation.table import PATCHES
from .errors import AlignmentError, CheckpointError, UnsupportedUpstreamError, count

NAMED = 3  # the first cases of each cause are logged in full
_KINDS = {"tubelet": "video", "clip": "sound"}

# The checks and corrections that have really run here. A trainer's driver reads it as evidence.
performed: Counter[str] = Counter()
INSERTION, SEAL, REPLAY, SOUND_ENCODER = "insertion", "seal", "replay", "sound-encoder"

totals: Counter[tuple[str, str, str]] = Counter()  # of items, by (verb, kind, cause)
_cases: Counter[object] = Counter()


def would(verb: str, kind: str, cause: str, where: str, number: int = 1) -> None:
    """Counts `number` items that enforcing would "repair" or "refuse". Logs the first cases, then each tenfold total.

    Args:
        kind: what they are, such as "image" or "refit".
        where: names the row or the request, and what is wrong with it.
    """
    key = verb, _KINDS.get(kind, kind), cause
    before, totals[key] = totals[key], totals[key] + number
    if is_early(key):
        log(f"would {verb} {count(number, key[1])} ({cause}): {where}")
    elif len(str(totals[key])) > len(str(before)):
        log(f"so far, this process would {verb} {count(totals[key], key[1])} ({cause})")


def is_early(key: object) -> bool:
    """Counts one case of `key`, and returns whether it is among the first few."""
    _cases[key] += 1
    return _cases[key] <= NAMED


def absorb(error: Exception, place: str) -> None:
    """Counts or logs an error of this package, which in report mode must not reach the job."""
    if isinstance(error, AlignmentError):
        kind = error.misfits[0].kind if error.misfits else "image"
        would("refuse", kind, error.code or "other", str(error), len(error.misfits) or 1)
    elif isinstance(error, CheckpointError):
        would("refuse", "refit", "weights", str(error))
    elif isinstance(error, UnsupportedUpstreamError):
        would("refuse", "job", "unsupported", str(error))
    elif is_early((place, type(error))):
        log(f"this package failed in `{place}`. The job goes on, but its counts may be incomplete.", error)


@contextmanager
def guard(place: str) -> Iterator[None]:
    """In report mode, `absorb`s any error of the block, which must hold only our own work. Otherwise does nothing."""
    try:
        yield
    except Exception as error:
        if not settings.reporting():
            raise
        absorb(error, place)


def corrections_off(*packages: str) -> list[str]:
    """Describes what the patches of these packages, or else of all, correct when they enforce."""
    patches = (patch for patch in PATCHES if not packages or patch.target.partition(".")[0] in packages)
    return list(dict.fromkeys(patch.corrects for patch in patches if patch.corrects))


def log(message: str, error: Exception | None = None) -> None:
    errors.log(f"nemo-automodel-patch, report mode: {message}", error=error)


@atexit.register
def _log_totals() -> None:
    if totals:
        lines = [f"  would {verb} {count(n, kind)} ({cause})" for (verb, kind, cause), n in sorted(totals.items())]
        log("\n".join(["in all, this process", *lines]))
