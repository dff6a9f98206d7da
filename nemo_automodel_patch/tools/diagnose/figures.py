"""The means that the report shows, for any set of tokens and for tokens by a label."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...logprobs.rollouts import LARGE, Sums, typical

EDGES = ("first token", "inside", "last token", "only token")  # of a turn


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
    def of(cls, values: np.ndarray) -> Self:
        """Sums up what `per_token` gives for one row."""
        return cls.from_sums(1, *values.sum(axis=1))

    @classmethod
    def from_sums(cls, rows: float, tokens: float, error: float, kl: float, gap: float, large: float) -> Self:
        return cls(int(rows), int(tokens), float(error), float(kl), float(gap), int(large))

    @property
    def excess(self) -> float:
        """What these tokens add to the error of a run without any."""
        return self.error_sum - self.tokens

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


def per_token(d: np.ndarray) -> np.ndarray:
    """Returns each token's share of a `Measure`'s fields after `rows`, as [5, tokens]."""
    distances = np.abs(d)
    return np.stack([np.ones_like(d), np.exp(distances), np.expm1(d) - d, typical(distances), distances > LARGE])


class ByLabel:
    """A `Measure` for each label. Labels are whole numbers from 0, such as token ids."""

    def __init__(self) -> None:
        self._sums = np.zeros((6, 0))

    def add(self, labels: np.ndarray, values: np.ndarray) -> None:
        """Adds one row, of which `values` are `per_token`'s."""
        self._widen(labels.max() + 1)
        self._sums[0, labels] += 1  # once for each distinct label
        for sums, field in zip(self._sums[1:], values, strict=True):
            np.add.at(sums, labels, field)

    def merge(self, other: Self) -> None:
        self._widen(other._sums.shape[1])
        self._sums[:, : other._sums.shape[1]] += other._sums

    def measures(self) -> dict[int, Measure]:
        return {int(label): Measure.from_sums(*self._sums[:, label]) for label in np.flatnonzero(self._sums[0])}

    def _widen(self, labels: int) -> None:
        if labels > self._sums.shape[1]:
            self._sums = np.pad(self._sums, ((0, 0), (0, labels - self._sums.shape[1])))


def places(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each sampled token's turn and its position in that answer, both from 1, and its index in `EDGES`."""
    is_first = np.diff(positions, prepend=-2) > 1
    is_last = np.roll(is_first, -1)
    turns = is_first.cumsum()
    in_answer = positions - positions[is_first][turns - 1] + 1
    return turns, in_answer, np.select([is_first & is_last, is_first, is_last], [3, 0, 2], default=1)
