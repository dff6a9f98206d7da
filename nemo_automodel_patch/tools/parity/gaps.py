"""How far apart the two sides are at one place, and whether rounding explains it. The arguments are torch tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

TIMES_NOISE = 4  # two independent roundings lie 1.4 times the noise apart
FLOOR = 2.5e-5  # the least noise. It covers float32, which has no finer run to be measured against.
UNLIKE = 1e9  # the gap between values of different shapes, or that are no numbers
CEILING = 88.0  # of a difference of log-probs, whose exponential must be a number
# Where a router flips at a near tie, one healthy token is far off. Such tokens lay up to 115 times the noise off.
_FLIP_TIMES_NOISE, _LARGEST_FLIP, _FLIPS = 150, 3.0, 2
_BULK = 10  # times the noise; a token that is further off counts in full only in the error


class Gap(NamedTuple):
    """The distance between the generator and the learner at one place.

    Attributes:
        code: the stage, as a verdict names it.
        part: what in that stage, such as "video" or "routing".
        noise: the learner's own distance from its float32 run, in the same measure.
        row: the row's number in the trace, or None if the figures are over all rows.
        times: how many times the noise the gap may be.
    """

    code: str
    part: str
    gap: float
    noise: float = FLOOR
    row: int | None = None
    layer: int | None = None
    detail: str = ""
    times: float = TIMES_NOISE

    @property
    def limit(self) -> float:
        return self.times * max(self.noise, FLOOR)

    @property
    def differs(self) -> bool:
        return self.gap > self.limit

    @property
    def excess(self) -> float:
        return self.gap / self.limit


def between(theirs: Any, ours: Sequence[Any]) -> tuple[float, float]:
    """The gap and the noise of [tokens, width] values. `ours` are the learner's, and last those of its float32 run."""
    return distance(theirs, ours[0]), _noise(distance(ours[0], ours[-1]))


def between_logprobs(code: str, differences: Any, rounding: Any, least_noise: float = FLOOR) -> Gap:
    """Judges differences of log-probs by `rounding`, the learner's differences from its float32 run on those tokens.

    The result is the worse of two measures. The mean sees a small fault in most tokens, which a flip must not hide.
    NeMo-RL's error, less 1, sees rare large ones. No token is left out of it, but its limit has room for two flips.
    """
    sizes, tokens = differences.double().abs().nan_to_num(CEILING).clamp(max=CEILING), len(differences)
    rounding = rounding.double().abs().nan_to_num(0, 0)  # a learner that gives no numbers excuses nothing
    usual = max(float(rounding.clamp(max=_LARGEST_FLIP).mean()), least_noise)
    # Healthy sides lie 1.5 times the noise apart. The fewer the tokens, the less well are both known.
    times = 2 + 6 / math.sqrt(tokens) + 40 / tokens

    gap, noise = (float(values.clamp(max=_BULK * usual).mean()) for values in (sizes, rounding))
    bulk = Gap(code, "", gap, max(noise, least_noise), times=times)
    flip = min(_FLIP_TIMES_NOISE * usual, _LARGEST_FLIP)
    noise = max(float(rounding.clamp(max=flip).expm1().mean()), least_noise)
    room = _FLIPS * math.expm1(flip) / tokens
    error = Gap(code, "", _finite(sizes.expm1().mean()), noise, times=times + room / noise)

    far = int((sizes > _BULK * usual).sum())
    detail = f"Of {tokens:,} tokens, {far:,} are over {_BULK} times the noise off, and the worst by {sizes.max():.2g}."
    return max(bulk, error, key=lambda gap: gap.excess)._replace(detail=detail)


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
