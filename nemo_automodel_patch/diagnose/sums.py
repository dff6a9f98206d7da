"""Running sums, so that a dump of any length takes the same memory, and steps can be pooled."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

# Healthy runs have lone tokens that are off by a factor of thousands. In a gap no token counts for more than this.
CAP = 1.0


def gaps(differences: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(differences), CAP)


class Sums:
    """A dataclass of numbers that are added field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Measure(Sums):
    """The error over some sampled tokens, where `d` is the learner's log-prob less the generator's."""

    rows: int = 0
    tokens: int = 0
    error_sum: float = 0
    kl_sum: float = 0
    gap_sum: float = 0

    @classmethod
    def of(cls, d: np.ndarray) -> Self:
        return cls(1, len(d), float(np.exp(np.abs(d)).sum()), float((np.expm1(d) - d).sum()), float(gaps(d).sum()))

    def figures(self) -> dict[str, float | None]:
        """`error` is NeMo-RL's `token_mult_prob_error`. The three means are None without tokens."""
        return {
            "rows": self.rows,
            "tokens": self.tokens,
            "error": self.error_sum / self.tokens if self.tokens else None,
            "typical_error": math.exp(self.gap_sum / self.tokens) if self.tokens else None,
            "mismatch_kl": self.kl_sum / self.tokens if self.tokens else None,
        }
