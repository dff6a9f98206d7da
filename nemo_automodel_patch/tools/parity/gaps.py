"""How far apart the two sides are at one place, and whether rounding explains it. The arguments are torch tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

TIMES_NOISE = 4  # two independent roundings lie 1.4 times the noise apart
FLOOR = 2.5e-5  # the least noise. It covers float32, which has no finer run to be measured against.
UNLIKE = 1e9  # the gap between values of different shapes, or that are no numbers
_FLIP = 2.0  # the most that another choice of experts is taken to move a log-prob
CEILING = 88.0  # of a difference of log-probs, whose exponential must be a number


class Gap(NamedTuple):
    """The distance between the generator and the learner at one place.

    Attributes:
        code: the stage, as a verdict names it.
        part: what in that stage, such as "video" or "routing".
        noise: the learner's own distance from its float32 run, in the same measure.
        row: the row's number in the trace, or None if the figures are over all rows.
    """

    code: str
    part: str
    gap: float
    noise: float = FLOOR
    row: int | None = None
    layer: int | None = None
    detail: str = ""

    @property
    def limit(self) -> float:
        return TIMES_NOISE * max(self.noise, FLOOR)

    @property
    def differs(self) -> bool:
        return self.gap > self.limit


def between(theirs: Any, ours: Sequence[Any]) -> tuple[float, float]:
    """The gap and the noise of [tokens, width] values. `ours` are the learner's, and last those of its float32 run."""
    return distance(theirs, ours[0]), _noise(distance(ours[0], ours[-1]))


def between_logprobs(one: Any, other: Any, ours: Sequence[Any]) -> tuple[float, float]:
    """The mean absolute difference of two lists of log-probs, and that of `ours`, which are as for `between`.

    Below float32, a few tokens are far off because a router flipped at a near tie. So the worst twentieth count only
    by what a flip does not explain.
    """

    def mean(differences: Any) -> float:
        ranked = differences.abs().sort(descending=True).values
        flips = math.ceil(len(ranked) / 20) if len(ours) > 1 else 0
        return _finite(((ranked[:flips] - _FLIP).clamp(min=0).sum() + ranked[flips:].sum()) / len(ranked))

    return mean(one - other), _noise(mean(ours[0] - ours[-1]))


def between_routes(experts: Any, scores: Any, ours: Sequence[tuple[Any, Any, Any]]) -> tuple[float, float]:
    """The gap and the noise of a router, in units of its scores. A flip at a near tie is a small gap.

    Args:
        experts, scores: the generator's choice and its scores for those experts, [tokens, top-k].
        ours: the learner's choice, its scores for all experts, and its bias; last those of its float32 run.
    """
    chosen, all_scores, bias = ours[0]
    ranked = all_scores + bias
    lost = ranked.gather(1, chosen).amin(1) - ranked.gather(1, experts).amin(1)  # by taking the generator's choice
    gap = lost.abs().max().maximum((all_scores.gather(1, experts) - scores).abs().max())
    return _finite(gap), _noise(_finite((all_scores - ours[-1][1]).abs().max()))


def distance(one: Any, other: Any) -> float:
    """The relative distance of each token, averaged by fourth powers so that a fault in few tokens still shows."""
    if one.shape != other.shape:
        return UNLIKE
    sizes = other.float().norm(dim=-1)
    sizes = sizes + 0.1 * sizes.median() + 1e-30  # a token whose terms cancel has a small value, but the usual error
    return _finite(((one.float() - other.float()).norm(dim=-1) / sizes).double().pow(4).mean().pow(0.25))


def _finite(value: Any) -> float:
    return min(float(value), UNLIKE) if math.isfinite(value) else UNLIKE


def _noise(value: float) -> float:
    return max(value, FLOOR) if value < UNLIKE else FLOOR  # a learner that gives no numbers excuses nothing
