"""The package's error types, whose messages are built from fields that a program can read."""

import functools
import logging
import re
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import settings

MAX_LISTED = 8

logger = logging.getLogger("nemo_automodel_patch")

_CREDENTIALS = re.compile(
    r"""(://?)                                 # `Path` turns the two slashes into one
    (?: [^\s/?\#]*                             # user:password
      | [^\s/?\#:@\[]*:(?!\d+[\s/?\#])[^@\n]{1,256}  # the same, with a slash or a space that was not escaped
    )@""",
    re.VERBOSE,
)
_QUERY = re.compile(
    r"""( /[^\s/?]*\?               # the end of a path, and its question mark
        | [?&\#](?=[\w.%\[\]-]+=)  # a parameter anywhere, since a URL may hold spaces or be quoted in part
    )\S*[^\s.,:;'"`)\]>]           # the punctuation after it is the sentence's
    """,
    re.VERBOSE | re.ASCII,
)


def redacted(text: str) -> str:
    """The text with `***` for the credentials and the query of each URL in it. Call it before a text is shortened."""
    return _QUERY.sub(r"\1***", _CREDENTIALS.sub(r"\1***@", text))


def traceback_of(error: BaseException) -> str:
    """An error's traceback, with those of its causes, as text that may be shown."""
    return redacted("".join(traceback.format_exception(error)).rstrip())


@dataclass(frozen=True)
class Cause:
    """A likely reason for a mismatch. `code` is stable across releases, and `remedy` needs no docs to follow."""

    code: str
    explanation: str
    remedy: str


@dataclass(frozen=True)
class Misfit:
    """One image, tubelet or sound clip that does not fit its placeholders. Unknown fields are None."""

    kind: str = "image"  # or "tubelet", "clip"
    item: int | None = None
    row: int | None = None
    positions: tuple[int, int] | None = None  # the run's first and last token in its row
    placeholders: int | None = None
    features: int | None = None
    size: tuple[int, ...] | None = None  # (height, width) in pixels; (frames,) for a clip
    tiles: int = 1  # `size` is then one tile's
    detail: str = ""  # replaces the counts in the message, for a fault that they do not show
    sample: int | None = None
    turn: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "detail", redacted(self.detail))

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


class _Redacting(Exception):
    """An error whose message holds no URL's secret, whatever it quotes."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))


class AlignmentError(_Redacting, ValueError):
    """The learner's images, video or sound are not the ones that the token ids were made for.

    Attributes:
        summary: the first line of the message.
        misfits: a `Misfit` for every item that does not fit; the message lists the first few.
        code: the likely cause's stable code, such as "resized", or None. (Ray takes the name `cause` for itself.)
        likely_cause, remedy: the last two lines of the message, or None.
    """

    # Pickle and Ray rebuild an exception from its message and then restore its attributes,
    # so every other argument must stay optional.
    def __init__(self, summary: str, misfits: Iterable[Misfit] = (), cause: Cause | None = None) -> None:
        self.summary = redacted(summary)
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


class UnsupportedUpstreamError(_Redacting, RuntimeError):
    """AutoModel, vLLM or the trainer lacks something that a patch relies on, so the job cannot be protected."""


class CheckpointError(_Redacting, ValueError):
    """A checkpoint is damaged, incomplete or unsupported, or its destination cannot be written."""


def listed(error: AlignmentError, **fields: Any) -> list[Misfit]:
    """Returns the error's misfits with `fields` replaced. An error without any gives one that holds its summary."""
    return [replace(misfit, **fields) for misfit in error.misfits or [Misfit(detail=error.summary)]]


def restated(error: AlignmentError, misfits: Iterable[Misfit], summary: str | None = None) -> AlignmentError:
    """Returns a copy of `error` with the same cause, these misfits and, if given, a new first line."""
    cause = Cause(error.code, str(error.likely_cause), str(error.remedy)) if error.code else None
    return AlignmentError(summary or error.summary, misfits, cause)


def to_be_masked(masked: int, samples: int, what: str) -> tuple[str, bool]:
    """Says how many of a step's samples cannot be trained on `what`, and whether so many may be masked."""
    summary, limit = f"{masked} of {count(samples, 'sample')} cannot be trained on {what}", settings.max_masked()
    if 0 < limit < masked / samples:
        summary += f", more than {settings.MAX_MASKED}={limit:g} allows"
    return summary, masked / samples <= limit


def refusal(what: str, why: str) -> UnsupportedUpstreamError:
    """Returns the error that stops a job because `what` cannot be protected, for the reason `why`."""
    return UnsupportedUpstreamError(
        f"nemo-automodel-patch cannot protect {what}: {why}.\n"
        f"Install a supported release of it or a newer patch, or set {settings.SWITCH}=0 to run unprotected."
    )


def log(message: str, level: int = logging.WARNING, error: Exception | None = None) -> None:
    """Logs a line, or writes it to standard error where logging would drop it. Only our logger's own level hides it.

    Importing vLLM's server raises the root's level to ERROR, and AutoModel disables logging on all ranks but the first.
    """
    message = redacted(message) if error is None else f"{redacted(message)}\n{traceback_of(error)}"
    handlers = logger.handlers + (logging.root.handlers if logger.propagate else [])
    if logger.isEnabledFor(level) and any(level >= handler.level for handler in handlers):
        logger.log(level, message, stacklevel=2)
    elif level >= logger.level and logging.lastResort is not None:
        logging.lastResort.handle(logging.makeLogRecord({"msg": message}))


@functools.cache
def warn_once(message: str) -> None:
    log(f"nemo-automodel-patch: {message}")


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 image" or "2 images"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def printable(text: object) -> str:
    """Hides URLs' secrets, and escapes control characters, so that a name from a file cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in redacted(str(text)))


def raise_faults(faults: Sequence[str], noun: str, verdict: str, remedy: str = "") -> None:
    """Raises one `CheckpointError` that lists `faults` under a heading such as "2 tensors missing:", if any."""
    if not faults:
        return
    lines = [f"{count(len(faults), noun)} {verdict}:", *(f"  {printable(fault)}" for fault in faults[:MAX_LISTED])]
    if len(faults) > MAX_LISTED:
        lines.append(f"  ... and {len(faults) - MAX_LISTED} more")
    raise CheckpointError("\n".join([*lines, f"Fix: {remedy}"] if remedy else lines))
