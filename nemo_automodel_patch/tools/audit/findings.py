"""The audit's results: a single finding, a row's findings, and the counts over all rows."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from ...media.image.settings import Grid
from .columns import Source
from .rows import DatasetRow

# The job stops at such a row or masks it, or the model cannot see its image.
UNTRAINABLE = ("bad-row", "unreadable", "oversized", "refused", "too-long", "placeholders", "erased")
_SHARES = {"least": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "most": 1.0}
_NAMES = 32  # rows may all have different keys, and memory must not grow with them


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a row.

    Attributes:
        image, video, sound: which of the row's media it is about, counted from 0 within that kind.
        context: a `max_model_len` from which on the finding is gone.
    """

    code: str
    detail: str
    image: int | None = None
    source: str | None = None
    generator_tokens: int | None = None
    learner_tokens: int | None = None
    context: int | None = None
    video: int | None = None
    sound: int | None = None

    @property
    def item(self) -> str | None:
        """The item that the finding is about, such as "image 0", or None for the whole row."""
        numbers = {"image": self.image, "video": self.video, "sound": self.sound}
        return next((f"{kind} {number}" for kind, number in numbers.items() if number is not None), None)


class View(NamedTuple):
    """One image's grid on each side. The generator's is None if several grids fit a dump's token count."""

    source: Source
    generator: Grid | None
    learner: Grid


class RowFindings(NamedTuple):
    row: DatasetRow
    findings: list[Finding]
    views: list[View]  # empty unless they were asked for, and every image could be planned


@dataclass
class Summary:
    """Counts that add up over rows and datasets.

    Attributes:
        context: a `max_model_len` that avoids every finding that a context can avoid.
        without_media: rows in which none were found.
        lengths: how many rows have a prompt of about each length.
        quirks: what was read although a trainer's own loader may reject it.
        skipped: rows that the recipe's loader leaves out. They are in no other count.
        columns, passed_over: the columns that gave media, and others that look as if they could have.
        keys: some of the rows' keys, to show where no media were found.
    """

    rows: int = 0
    images: int = 0
    videos: int = 0
    sounds: int = 0
    rows_with_findings: int = 0
    rows_by_code: Counter[str] = field(default_factory=Counter)
    context: int | None = None
    without_media: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    quirks: list[str] = field(default_factory=list)
    skipped: int = 0
    columns: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)

    @property
    def prompt_tokens(self) -> dict[str, int] | None:
        """The spread of the prompts' lengths, or None if none is known."""
        lengths = sorted(self.lengths)
        within = list(accumulate(self.lengths[each] for each in lengths))
        return {
            name: lengths[bisect_left(within, share * within[-1])] for name, share in _SHARES.items() if lengths
        } or None

    def count_row(self, row: DatasetRow) -> None:
        if row.skipped:
            self.skipped += 1
            return
        self.rows += 1
        self.without_media += not (row.has_media or row.problem)
        if row.tokens is not None:
            self.lengths[round(row.tokens, 4 - len(str(row.tokens)))] += 1  # in four digits, which bounds the memory
        self.images += len(row.images)
        self.videos += len(row.media["video"]) + bool(row.frames)
        self.sounds += len(row.media["sound"])
        for names, more in ((self.columns, row.columns), (self.passed_over, row.passed_over)):
            names += [name for name in more if name not in names][: _NAMES - len(names)]
        self.keys = self.keys or list(row.keys)

    def count_findings(self, findings: list[Finding]) -> None:
        """Adds the findings of one row that has some."""
        self.rows_with_findings += 1
        self.rows_by_code.update(dict.fromkeys((finding.code for finding in findings), 1))
        self._widen(*(finding.context for finding in findings))

    def add(self, other: "Summary") -> None:
        for name, more in vars(other).items():
            if isinstance(more, list):
                setattr(self, name, list(dict.fromkeys(getattr(self, name) + more))[:_NAMES])
            elif name != "context":
                setattr(self, name, getattr(self, name) + more)
        self._widen(other.context)

    def _widen(self, *contexts: int | None) -> None:
        self.context = max(filter(None, [self.context, *contexts]), default=None)
