"""Detects changes to a tower's weights cheaply, for the feature cache."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..media.measure import block_size, multipliers
from ..readback import Reading

SAMPLED = 2**20  # about this many values of a tower are compared in each forward, whatever its size
_ROW = 2**14  # 32-bit words that one checksum covers


class Watch:
    """A digest of every bit of some tensors, which is computed again only when they may have changed.

    A write raises a tensor's version counter, unless it goes through `.data`. So evenly spaced values are
    compared too, in a few operations however many tensors there are.
    """

    def __init__(self) -> None:
        self._marks: list[Hashable] = []
        self._views: list[list[Tensor]] = []
        self._sample = self._digest = b""

    def ask(self, tensors: Sequence[Tensor], reading: Reading) -> Callable[[], bytes]:
        """Adds what it needs to `reading`, and returns a function that gives the digest."""
        marks = list(map(_mark, tensors))
        whole = None
        if marks != self._marks:
            self._marks, self._views, whole = [], _spaced(tensors), _ask_for_sums(tensors, reading)
        sample = _ask_for_sums([torch.cat(list(map(_flat, views))) for views in self._views], reading)

        @functools.cache
        def digest() -> bytes:
            if whole is not None or sample() != self._sample:
                self._digest = (whole or _ask_for_sums(tensors, Reading()))()
                self._marks, self._sample = marks, sample()
            return self._digest

        return digest


def _mark(tensor: Tensor) -> Hashable:
    """What the host knows of a tensor. Its address is unique, because `Watch`'s views keep the memory alive."""
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version


def _flat(view: Tensor) -> Tensor:
    return view if view.dim() == 1 else view.reshape(-1)


def _spaced(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Views of every nth value, by device and dtype. They share the tensors' memory, and so show every later write."""
    step, groups = sum(tensor.numel() for tensor in tensors) // SAMPLED | 1, defaultdict(list)
    for tensor in (tensor.detach() for tensor in tensors):
        groups[tensor.device, tensor.dtype].append(tensor.view(-1)[::step] if tensor.is_contiguous() else tensor)
    return list(groups.values())


def _ask_for_sums(tensors: Sequence[Tensor], reading: Reading) -> Callable[[], bytes]:
    sums = reading.ask({str(index): row_sums(tensor) for index, tensor in enumerate(tensors)})
    forms = [f"{tensor.shape}{tensor.dtype}".encode() for tensor in tensors]
    return lambda: hashlib.sha256(b"".join([*forms, *(each.tobytes() for each in sums().values())])).digest()


def row_sums(tensor: Tensor) -> Tensor:
    """int64 checksums of a tensor's bytes. One changed value always shows; other changes all but 2**-32 of the time."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    weights, whole = multipliers(b"cache", _ROW, words.device), len(words) // _ROW * _ROW
    blocks = [*words[:whole].view(-1, _ROW).split(block_size(words.device) // _ROW), words[None, whole:]]
    return torch.cat([block.long().mul_(weights[: block.shape[1]]).sum(dim=1) for block in blocks])
