"""Spares a group's rollouts a checksum each: they hold one tensor, or follow each other with equal copies of it."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from ...media.measure import identify, measure, same_bits
from .transport import as_images


def marks_of(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """A value that stays equal only for these very tensors, until one is written to. Empty if that cannot be told."""
    # An inference tensor does not count its writes. A weak reference equals no later tensor at the same address.
    countable = not any(each.is_inference() for each in tensors)
    return tuple((WeakIdRef(each), each._version) for each in tensors) if countable else ()


class _Once:
    """Calls `summarise` on a row's pixels and sizes, unless it knows these tensors, or the last row's equal them."""

    def __init__(self, summarise: Callable[..., Tensor]) -> None:
        self._summarise, self._known = summarise, WeakIdKeyDictionary()  # by a row's first tensor
        self._last: list[weakref.ref[Tensor]] = []

    def __call__(self, parts: list[Tensor], sizes: np.ndarray | None) -> np.ndarray:
        layout = str(np.asarray(sizes).tolist())
        found, last = self._kept(parts, layout), [each for each in (ref() for ref in self._last) if each is not None]
        if found is None and len(last) == len(parts) and all(map(same_bits, last, parts)):
            found = self._kept(last, layout)
        if found is None:
            found = self._summarise(as_images(parts, sizes), None if sizes is None else torch.from_numpy(sizes)).numpy()
        if marks := marks_of(parts):
            self._known.setdefault(parts[0], {})[marks, layout] = found
        self._last = list(map(weakref.ref, parts))
        return found

    def _kept(self, parts: list[Tensor], layout: str) -> np.ndarray | None:
        return self._known.get(parts[0], {}).get((marks_of(parts), layout))


measured, identified = _Once(measure), _Once(identify)
