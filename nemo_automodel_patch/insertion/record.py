"""The image record in its tensor form, and its check inside `forward`."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .match import Item
from .media import Pixels
from .runs import Run


def measure(record: Tensor, pixel_values: Pixels, imgs_sizes: Tensor | None) -> Tensor:
    """Whatever `verify` needs from the pixels, as an int64 tensor on their device. Must not read the device."""
    raise NotImplementedError


def tiles(record: np.ndarray) -> list[int]:
    """How many entries of `pixel_values` each recorded image has."""
    raise NotImplementedError


def verify(record: np.ndarray, measured: np.ndarray, runs: Sequence[Run], items: Sequence[Item]) -> None:
    """Raises unless the items, which already fit their runs, are the recorded images."""
    raise NotImplementedError
