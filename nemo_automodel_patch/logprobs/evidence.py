"""Sums up a step's rollouts by prompt, and finds the prompts that stand out from the others.

Tokens are compared by their score per doubt, their *drift*. Without that, a hard prompt would look wrong, and a prompt
with a certain answer would look right. A prompt's rollouts share their noise, so prompts are the independent draws.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .rollouts import CEILING, SCORES, Error, Part, Summary, Sums

ROUNDING = 1e-3  # a drift below this is less than bfloat16's, and no sign of anything
_QUIET_SHARE = 1 / 3  # the drift below which this share of the doubt lies is a step's usual one, even if half is wrong
_TIMES_USUAL = 4  # what makes a prompt wrong
_SHORT = 5  # the doubt that is added to each answer for that test, since a short one is often unlucky
_OUTLIERS = 3  # how many lone tokens of a prompt are forgiven there
_LEAST_SPREAD = 0.2  # prompts differ by this much, even where a handful of them happen to agree
_MOST_ROLLOUTS = 16  # unlike images can have the same ids, so a longer series of one prompt is split
_WINDOW = 512  # prompts that are compared with each other


class Drift(NamedTuple):
    value: float
    standard_error: float

    def above(self, reference: "Drift", times: float) -> float:
        """Returns by how many standard errors it is above so many `times` the reference."""
        spread = math.hypot(self.standard_error, times * reference.standard_error)
        return (self.value - times * reference.value) / spread if spread else 0.0


@dataclass(frozen=True)
class Level(Sums):
    """One score over some prompts."""

    total: float = 0
    doubt: float = 0
    usual_total: float = 0  # what the total would be if all prompts had their step's usual drift
    usual_variance: float = 0
    # For the mean's standard error: products of each prompt's total and doubt, and squares of each row's highest score.
    total_total: float = 0
    total_doubt: float = 0
    doubt_doubt: float = 0
    lone_lone: float = 0

    @property
    def mean(self) -> Drift:
        doubt = max(self.doubt, 1)
        drift = max(self.total / doubt, ROUNDING)
        between_prompts = self.total_total - 2 * drift * self.total_doubt + drift**2 * self.doubt_doubt
        least = (_LEAST_SPREAD * drift) ** 2 * self.doubt_doubt
        return Drift(drift, math.sqrt(max(between_prompts, least, self.lone_lone)) / doubt)

    @property
    def usual(self) -> Drift:
        """That of a quiet prompt. It shows a fault that hits all prompts, however unevenly."""
        doubt = max(self.doubt, 1)
        return Drift(max(self.usual_total / doubt, ROUNDING), math.sqrt(self.usual_variance) / doubt)


@dataclass(frozen=True)
class Side(Sums):
    """The evidence from the tokens that were sampled after media, or from all the others. It has masked rows too."""

    rows: int = 0
    error: Error = field(default_factory=Error)
    typical: Level = Level()
    rare: Level = Level()
    wrong_prompts: int = 0  # one that is wrong by twice the margin counts twice
    wrong_rows: int = 0
    masked_wrong_rows: int = 0

    @property
    def levels(self) -> tuple[Level, Level]:
        """In the order of `SCORES`."""
        return self.typical, self.rare

    @property
    def typical_error(self) -> float:
        return math.exp(self.typical.total / max(self.error.tokens, 1))

    @property
    def wrong_share(self) -> float:
        return self.wrong_rows / max(self.rows, 1)


@dataclass(frozen=True)
class Evidence(Sums):
    media: Side = Side()
    text: Side = Side()
    trained: Error = field(default_factory=Error)  # of the rows that are not masked
    zeroed: Error = field(default_factory=Error)  # of their tokens that top-p or top-k left out for the learner


class _Answer(NamedTuple):
    part: Part
    masked: bool


class Collector:
    """Builds a step's `Evidence` from its rollouts. Those of one prompt must follow each other."""

    def __init__(self) -> None:
        self._evidence = Evidence()
        self._prompts: list[list[Summary]] = []

    def add(self, rollout: Summary) -> None:
        last = self._prompts[-1] if self._prompts else []
        if last and last[0].prompt == rollout.prompt and len(last) < _MOST_ROLLOUTS:
            last.append(rollout)
            return
        if len(self._prompts) == _WINDOW:
            self._weigh()
        self._prompts.append([rollout])

    def result(self) -> Evidence:
        self._weigh()
        return self._evidence

    def _weigh(self) -> None:
        trained = [rollout for rollouts in self._prompts for rollout in rollouts if not rollout.masked]
        self._evidence += Evidence(
            media=_side(self._answers(lambda rollout: rollout.media)),
            text=_side(self._answers(lambda rollout: rollout.text)),
            trained=sum((rollout.error for rollout in trained), Error()),
            zeroed=sum((rollout.zeroed.error for rollout in trained if rollout.zeroed), Error()),
        )
        self._prompts = []

    def _answers(self, part_of: Callable[[Summary], Part | None]) -> list[list[_Answer]]:
        """Returns one side's parts, by prompt."""
        prompts = []
        for rollouts in self._prompts:
            if answers := [_Answer(part, rollout.masked) for rollout in rollouts if (part := part_of(rollout))]:
                prompts.append(answers)
        return prompts


def _side(prompts: Sequence[Sequence[_Answer]]) -> Side:
    if not prompts:
        return Side()
    typical, rare = levels = [_level(prompts, score) for score in range(len(SCORES))]
    wrong_prompts, wrong = 0, list[_Answer]()
    for answers in prompts:
        found = max((_wrong(answers, score, level.usual.value) for score, level in enumerate(levels)), key=len)
        if found:
            wrong_prompts += 2 if _wrong(answers, 0, 2 * typical.usual.value) else 1
        wrong += found
    errors = [answer.part.error for answers in prompts for answer in answers]
    masked = sum(answer.masked for answer in wrong)
    return Side(len(errors), sum(errors, Error()), typical, rare, wrong_prompts, len(wrong), masked)


def _level(prompts: Sequence[Sequence[_Answer]], score: int) -> Level:
    totals = np.array([sum(answer.part.scores[score] for answer in answers) for answers in prompts])
    doubts = np.array([sum(answer.part.doubt for answer in answers) for answers in prompts])
    lone = SCORES[score](np.array([answer.part.furthest for answers in prompts for answer in answers]))

    drifts = totals / np.maximum(doubts, 1)
    order = np.argsort(drifts)
    quiet = order[np.searchsorted(doubts[order].cumsum(), _QUIET_SHARE * doubts.sum())]
    usual = drifts[quiet] * doubts.sum()
    # Among few prompts, even a quiet one may owe its drift to one token.
    from_one_token = max(_outliers(prompts[quiet], score), default=0) / max(doubts[quiet], 1) * doubts.sum()
    variance = (_LEAST_SPREAD * drifts[quiet]) ** 2 * (doubts @ doubts) + from_one_token**2
    sums = (totals.sum(), doubts.sum(), usual, variance)
    products = (totals @ totals, totals @ doubts, doubts @ doubts, lone @ lone)
    return Level(*map(float, sums + products))


def _wrong(answers: Sequence[_Answer], score: int, usual: float) -> Sequence[_Answer]:
    """Returns a prompt's answers that are off beyond doubt. A short one says little, but a wrong image spoils all."""
    excesses = [answer.part.scores[score] - _TIMES_USUAL * usual * (answer.part.doubt + _SHORT) for answer in answers]
    if sum(excesses) > sum(_outliers(answers, score)[-_OUTLIERS:]):
        return answers
    allowance = _OUTLIERS * float(SCORES[score](np.array(CEILING)))
    return [answer for answer, excess in zip(answers, excesses, strict=True) if excess > allowance]


def _outliers(answers: Sequence[_Answer], score: int) -> list[float]:
    """Returns the answers' highest scores in rising order. Rollouts that start alike share one, by its position."""
    found = defaultdict[int, float](float)
    for part, _ in answers:
        if part.furthest < CEILING:  # a log-prob that is no number is never noise
            found[part.furthest_at] += float(SCORES[score](np.array(part.furthest)))
    return sorted(found.values())
