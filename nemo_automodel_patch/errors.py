"""Error types. An error is the product's main screen, so its text is built from fields that a program can read."""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from . import settings

MAX_LISTED = 8

logger = logging.getLogger("nemo_automodel_patch")


@dataclass(frozen=True)
class Cause:
    """A likely reason for a mismatch. `code` is stable, and `remedy` must be usable without the docs."""

    code: str
    explanation: str
    remedy: str


@dataclass(frozen=True)
class Misfit:
    """One item that does not fit, or one run of placeholders that has no item. Unknown fields are None."""

    kind: str = "image"  # or "tubelet", "clip"
    item: int | None = None
    row: int | None = None
    positions: tuple[int, int] | None = None  # the run's first and last token in its row
    placeholders: int | None = None
    features: int | None = None
    size: tuple[int, ...] | None = None  # (height, width) in pixels; (frames,) for a clip
    tiles: int = 1  # `size` is then one tile's
    detail: str = ""  # says what is wrong where the counts do not
    sample: int | None = None
    turn: int | None = None

    def __str__(self) -> str:
        places = (("sample", self.sample), ("turn", self.turn), ("row", self.row), (self.kind, self.item))
        where = ", ".join(f"{name} {index}" for name, index in places if index is not None)
        what = self.detail or f"{self._run()}, but {self._item()}"
        return f"{where}: {what}" if where else what

    def _run(self) -> str:
        if not self.placeholders:
            return "no placeholders"
        at = " at {}..{}".format(*self.positions) if self.positions else ""
        return f"{count(self.placeholders, 'placeholder')}{at}"

    def _item(self) -> str:
        if self.features is None:
            return f"no {self.kind}"
        if self.size is None:
            return count(self.features, "feature")
        unit = "frames" if self.kind == "clip" else "pixels"
        tiles = f"{self.tiles} tiles of " if self.tiles > 1 else ""
        return f"{tiles}{'x'.join(map(str, self.size))} {unit} give {count(self.features, 'feature')}"


class AlignmentError(ValueError):
    """The learner's media are not the ones that the token ids were made for.

    Attributes:
        summary: the first line of the message.
        misfits: every item that does not fit; the message lists the first few.
        code: the likely cause's stable code, such as "resized". (Ray takes the name `cause` for itself.)
        likely_cause, remedy: the last two lines of the message.
    """

    # Pickle and Ray rebuild an exception from its message and then restore its attributes,
    # so every other argument must stay optional.
    def __init__(self, summary: str, misfits: Iterable[Misfit] = (), cause: Cause | None = None) -> None:
        self.summary = summary
        self.misfits = tuple(misfits)
        self.code = cause.code if cause else None
        self.likely_cause = cause.explanation if cause else None
        self.remedy = cause.remedy if cause else None

        lines = [summary, *(f"  {misfit}" for misfit in self.misfits[:MAX_LISTED])]
        if len(self.misfits) > MAX_LISTED:
            lines.append(f"  ... and {len(self.misfits) - MAX_LISTED} more, in this error's `misfits`")
        if cause:
            lines += [f"Likely cause: {cause.explanation}", f"Fix: {cause.remedy}"]
        super().__init__("\n".join(lines))


class UnsupportedUpstreamError(RuntimeError):
    """An outside project has a shape that we do not recognise, so we cannot protect it."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or not what it claims to be."""


def listed(error: AlignmentError, **fields: Any) -> list[Misfit]:
    """The error's misfits with `fields` replaced. Never empty, so that a sample or a turn can always be named."""
    return [replace(misfit, **fields) for misfit in error.misfits or [Misfit(detail=error.summary)]]


def restated(error: AlignmentError, misfits: Iterable[Misfit], summary: str | None = None) -> AlignmentError:
    """An error of the same cause with other misfits, and perhaps another first line."""
    cause = Cause(error.code, str(error.likely_cause), str(error.remedy)) if error.code else None
    return AlignmentError(summary or error.summary, misfits, cause)


def refusal(what: str, why: str) -> UnsupportedUpstreamError:
    """The error that stops a job which we cannot protect."""
    return UnsupportedUpstreamError(
        f"nemo-automodel-patch cannot protect {what}: {why}.\n"
        f"Install a supported release of it or a newer patch, or set {settings.SWITCH}=0 to run unprotected."
    )


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("nemo-automodel-patch: %s", message)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def printable(text: object) -> str:
    """Names come from other people's files, and must not drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
