"""Rounds merged weights to their stored dtype, and measures how much of a LoRA's update that loses."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from .shard import WIDTHS

Rounding = Literal["nearest", "stochastic"]
ROUNDINGS = get_args(Rounding)
MOST_LOST = 0.1
_DROPPED_BITS = {"BF16": 16, "F16": 13}  # of float32's mantissa


def rounded(values: np.ndarray, dtype: str, seed: int | None = None, position: int = 0) -> np.ndarray:
    """Returns the bytes of flat float32 `values` in `dtype`: the nearest, and from a tie the even one.

    With a `seed`, each goes to either neighbour at random, so that it is right on average. `position` is the first
    value's index in its tensor, so that the result does not depend on how the tensor is cut into parts.
    """
    bits = values.view("<u4")
    if seed is not None and dtype in _DROPPED_BITS:
        dropped = np.uint32(2 ** _DROPPED_BITS[dtype] - 1)
        noise = np.random.PCG64(seed).advance(position).random_raw(len(bits)).astype("<u4")
        bits = (bits + (noise & dropped)) & ~dropped
    if dtype == "BF16":
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(np.uint8)
    return bits.view("<f4").astype(f"<f{WIDTHS[dtype]}").view(np.uint8)


@dataclass
class Loss:
    """Compares the changes that weights got with those that they should have got."""

    wanted: float = 0.0
    kept: float = 0.0
    changed: int = 0
    unmoved: int = 0

    def add(self, wanted: np.ndarray, got: np.ndarray) -> None:
        # Only what lies along the update counts. The rest of the error is noise, as in any rounded weight.
        self.wanted += float(np.sum(wanted * wanted, dtype=np.float64))
        self.kept += float(np.sum(wanted * got, dtype=np.float64))
        self.changed += int(np.count_nonzero(wanted))
        self.unmoved += int(np.count_nonzero((wanted != 0) & (got == 0)))

    @property
    def share(self) -> float:
        return max(0.0, 1 - self.kept / self.wanted) if self.wanted else 0.0

    def __str__(self) -> str:
        return f"would lose {self.share:.0%} of it; {self.unmoved / self.changed:.0%} of the values would not move"
