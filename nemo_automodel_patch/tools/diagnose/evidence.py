"""Measures how far the two sides' log-probs differ, and which rows differ by more than noise explains.

A token's *gap* is its capped difference in log-prob. Its *doubt* is one minus the probability that the generator gave
it. The same change of the logits moves a log-prob in proportion to the doubt, so rows are compared by gap per doubt,
their *drift*. Without that, a hard prompt would look wrong, and a prompt with a certain answer would look right.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from .dump import CEILING, DumpRow

# Healthy runs have lone tokens that are off by a factor of thousands. In a gap no token counts for more than this.
CAP = 1.0
LARGE = 5.0  # a large error: a token that is off by a factor of 150
# A row is wrong with three times the usual gap, and the gap of three lone outliers on top.
_TIMES_USUAL, _OUTLIERS = 3, 3 * CAP
_TIMES_RIGHT = 1.5  # a row within this of the text's drift is right
_LEAST_SPREAD = 0.2  # prompts differ by this much, even where a handful of them happen to agree
_MOST_ROLLOUTS = 16  # unlike images can have the same ids, so a longer series of one prompt is split
_WINDOW = 512  # prompts that are compared with each other
ROUNDING = 0.01  # a drift below this is no sign of anything


def gaps(differences: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(differences), CAP)


class Sums:
    """Gives a dataclass of numbers a `+` that adds field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Measure(Sums):
    """Sums of the error over some sampled tokens. `d` is the learner's log-prob minus the generator's."""

    rows: int = 0
    tokens: int = 0
    error_sum: float = 0
    kl_sum: float = 0
    gap_sum: float = 0
    large: int = 0

    @classmethod
    def of(cls, d: np.ndarray) -> Self:
        error, kl, gap = (float(each.sum()) for each in (np.exp(np.abs(d)), np.expm1(d) - d, gaps(d)))
        return cls(1, len(d), error, kl, gap, int((np.abs(d) > LARGE).sum()))

    def figures(self) -> dict[str, float | None]:
        """Returns the counts and means, which are None without tokens. `error` is `token_mult_prob_error`."""
        return {
            "rows": self.rows,
            "tokens": self.tokens,
            "error": self.error_sum / self.tokens if self.tokens else None,
            "typical_error": math.exp(self.gap_sum / self.tokens) if self.tokens else None,
            "large_errors": self.large,
            "mismatch_kl": self.kl_sum / self.tokens if self.tokens else None,
        }


@dataclass(frozen=True)
class Part(Sums):
    """The total gap and doubt of some sampled tokens."""

    tokens: int = 0
    gap: float = 0
    doubt: float = 0
    large: int = 0  # tokens with a large error
    broken: int = 0  # those of them with a log-prob that is no number, or infinite

    @classmethod
    def of(cls, row: DumpRow, chosen: np.ndarray) -> Self:
        doubts = -np.expm1(np.fmin(row.generator[chosen], 0))
        d = np.abs(row.differences()[chosen])
        return cls(len(d), float(gaps(d).sum()), float(doubts.sum()), int((d > LARGE).sum()), int((d == CEILING).sum()))

    @property
    def mean(self) -> float:
        return self.gap / max(self.tokens, 1)

    @property
    def large_share(self) -> float:
        return self.large / max(self.tokens, 1)

    @property
    def drift(self) -> float:
        return self.gap / max(self.doubt, 1)


@dataclass(frozen=True)
class Side(Sums):
    """The evidence from one of two classes of tokens: those sampled after media, or all the others."""

    rows: int = 0
    whole: Part = Part()
    wrong_rows: int = 0
    wrong: Part = Part()
    masked_wrong_rows: int = 0
    right_rows: int = 0  # of prompts that could have shown a fault, and show none
    large_rows: int = 0  # with a large error
    large_prompts: int = 0
    # Products of each prompt's gap and tokens. Its rollouts share their noise, so prompts are the independent draws.
    gap_gap: float = 0
    gap_tokens: float = 0
    tokens_tokens: float = 0

    def figures(self) -> dict[str, float | None]:
        """What a verdict rests on. The last three are None without tokens."""
        shares = (math.exp(self.whole.mean), self.whole.large_share, self.wrong_rows / max(self.rows, 1))
        names = ("typical_error", "share_of_large_errors", "share_of_wrong_rows")
        return {"rows": self.rows} | {
            name: each if self.rows else None for name, each in zip(names, shares, strict=True)
        }

    @property
    def standard_error(self) -> float:
        """The standard error of the mean gap, with prompts as the independent draws."""
        mean = self.whole.mean
        squares = self.gap_gap - 2 * mean * self.gap_tokens + mean**2 * self.tokens_tokens
        return math.sqrt(max(squares, (_LEAST_SPREAD * mean) ** 2 * self.tokens_tokens)) / max(self.whole.tokens, 1)


@dataclass(frozen=True)
class GapEvidence(Sums):
    media: Side = Side()
    text: Side = Side()


class _Rollout(NamedTuple):
    whole: Part
    own: Part  # without the start that it shares with an earlier rollout of its prompt
    masked: bool


class Collector:
    """Builds a step's `GapEvidence` from its rows, in which NeMo-RL keeps each prompt's rollouts together."""

    def __init__(self, healthy_gap: float) -> None:
        self._healthy_gap = healthy_gap
        self._evidence = GapEvidence()
        self._media: list[list[_Rollout]] = []  # by prompt
        self._text: list[list[_Rollout]] = []
        self._siblings: list[np.ndarray] = []  # the ids of the current prompt's rollouts

    def add(self, row: DumpRow, first_media: int | None) -> None:
        """Adds the next row. Tokens sampled before the position `first_media` count as text."""
        shared = max((_shared_start(row.ids, ids) for ids in self._siblings), default=0)
        if shared < row.positions[0] or len(self._siblings) == _MOST_ROLLOUTS:
            if len(self._media) == _WINDOW:
                self._weigh()
            shared, self._siblings = 0, []
            self._media.append([])
            self._text.append([])
        self._siblings.append(row.ids)

        after = row.positions > (math.inf if first_media is None else first_media)
        for prompts, chosen in ((self._media, after), (self._text, ~after)):
            if chosen.any():
                own = chosen & (row.positions >= shared)
                prompts[-1].append(_Rollout(Part.of(row, chosen), Part.of(row, own), row.masked))

    def result(self) -> GapEvidence:
        self._weigh()
        return self._evidence

    def _weigh(self) -> None:
        media, text = _total(self._media), _total(self._text)
        right = self._usual_drift(text if text.doubt >= 1 else media)
        self._evidence += GapEvidence(
            sum((self._side(each, self._usual_drift(media), right) for each in self._media if each), Side()),
            sum((self._side(each, self._usual_drift(text), right) for each in self._text if each), Side()),
        )
        self._media, self._text = [], []

    def _usual_drift(self, whole: Part) -> float:
        """Returns these tokens' drift, capped at a healthy run's because most of them may be wrong."""
        return min(whole.gap, self._healthy_gap * whole.tokens) / max(whole.doubt, 1)

    def _side(self, rollouts: Sequence[_Rollout], usual: float, right: float) -> Side:
        """Judges one prompt's rollouts, also together: a short answer says little, but a wrong image spoils all."""

        def is_high(part: Part, allowance: float) -> bool:
            return part.gap > max(_TIMES_USUAL * usual * part.doubt, self._healthy_gap * part.tokens) + allowance

        together = is_high(sum((each.own for each in rollouts), Part()), _OUTLIERS)
        wrong = [each for each in rollouts if is_high(each.whole, 0 if together else _OUTLIERS)]
        quiet = [each for each in rollouts if each.whole.gap <= (_TIMES_RIGHT * right + ROUNDING) * each.whole.doubt]
        whole = _total([rollouts])
        return Side(
            rows=len(rollouts),
            whole=whole,
            wrong_rows=len(wrong),
            wrong=_total([wrong]),
            masked_wrong_rows=sum(each.masked for each in wrong),
            right_rows=len(quiet) if 2 * len(quiet) >= len(rollouts) else 0,
            large_rows=sum(each.whole.large > 0 for each in rollouts),
            large_prompts=whole.large > 0,
            gap_gap=whole.gap**2,
            gap_tokens=whole.gap * whole.tokens,
            tokens_tokens=whole.tokens**2,
        )


def _total(prompts: Sequence[Sequence[_Rollout]]) -> Part:
    return sum((each.whole for rollouts in prompts for each in rollouts), Part())


def _shared_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    unequal = np.flatnonzero(first[:length] != second[:length])
    return int(unequal[0]) if unequal.size else length
