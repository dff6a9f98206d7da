"""Reduces one rollout's log-probs to the few sums that a verdict needs.

`d` is the learner's log-prob minus the generator's. A token's *doubt* is one minus the probability that the generator
gave it. The same change of the logits moves a log-prob in proportion to the doubt.
"""

import zlib
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

# NeMo-RL's float32 overflows just above exp(88). Larger differences, and those that are no number, count as this.
CEILING = 88.0
CAP = 1.0  # healthy runs have lone tokens that are far off, so in the typical error none counts for more than this
LARGE = 5.0  # a large error: a token that is off by a factor of 150
_UNSURE = -0.5  # a log-prob of the generator at which the learner's is never exactly 0


def typical(distances: np.ndarray) -> np.ndarray:
    """Scores each `abs(d)` so that many small errors show."""
    return np.minimum(distances, CAP)


def rare(distances: np.ndarray) -> np.ndarray:
    """Scores each `abs(d)` so that a few large errors show."""
    return np.expm1(np.minimum(distances, LARGE))


SCORES = (typical, rare)  # every rule is applied to both


class Sums:
    """Gives a dataclass of numbers a `+` that adds field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Error(Sums):
    """NeMo-RL's `token_mult_prob_error` of some tokens, which is the mean of `exp(abs(d))`."""

    tokens: int = 0
    total: float = 0
    large: int = 0  # how many of them have a large error

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else 1.0


class Part(NamedTuple):
    """Some sampled tokens of one rollout."""

    error: Error
    doubt: float
    scores: tuple[float, ...]  # the sum of each of `SCORES`
    furthest: float  # the largest `abs(d)`
    furthest_at: int  # its position in the rollout


class Summary(NamedTuple):
    """A rollout without its arrays. It is small enough for ranks to exchange."""

    prompt: int  # equal for the rollouts of one prompt
    masked: bool
    media: Part | None  # the tokens that were sampled after the first media
    text: Part | None  # the others
    zeroed: Part | None  # in neither: the learner has no log-prob for them

    @property
    def error(self) -> Error:
        return sum((part.error for part in (self.media, self.text, self.zeroed) if part), Error())


@dataclass(frozen=True)
class Rollout:
    masked: bool  # kept out of the loss
    ids: np.ndarray  # the whole row; empty if they are unknown
    positions: np.ndarray  # of the sampled tokens
    generator: np.ndarray  # each side's log-probs of those
    learner: np.ndarray

    def differences(self) -> np.ndarray:
        """Returns `d` for each sampled token, clipped to `CEILING`."""
        with np.errstate(invalid="ignore"):
            d = np.subtract(self.learner, self.generator, dtype=np.float64)
        return np.where(np.isnan(d), CEILING, d.clip(-CEILING, CEILING))

    def is_scored(self) -> bool:
        """False if it has no log-probs to compare. Under top-k or top-p, NeMo-RL zeroes those of a masked row."""
        return bool(self.positions.size and (self.learner.any() or not self.masked))

    def summary(self, first_media: int | None) -> Summary:
        """Sums it up. `first_media` is the position of its first placeholder."""
        distances, doubts = np.abs(self.differences()), -np.expm1(np.fmin(self.generator, 0))

        def part(chosen: np.ndarray) -> Part | None:
            if not chosen.any():
                return None
            own = distances[chosen]
            error = Error(len(own), float(np.exp(own).sum()), int(np.count_nonzero(own > LARGE)))
            scores = tuple(float(score(own).sum()) for score in SCORES)
            at = own.argmax()
            return Part(error, float(doubts[chosen].sum()), scores, float(own[at]), int(self.positions[chosen][at]))

        zeroed = (self.learner == 0) & (self.generator < _UNSURE)  # NeMo-RL writes 0 where top-p or top-k cut a token
        after_media = self.positions > (np.inf if first_media is None else first_media)
        prompt = zlib.crc32(self.ids[: self.positions[0]].tobytes())
        return Summary(prompt, self.masked, part(after_media & ~zeroed), part(~after_media & ~zeroed), part(zeroed))
