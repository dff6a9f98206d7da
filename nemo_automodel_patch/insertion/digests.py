"""Tells whether tensors have changed, with little work for their device and one read of it."""

import hashlib
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..readback import read
from ..record.measure import block_size, multipliers

_ROW = 2**14  # 32-bit words that one checksum covers


def digests(groups: Sequence[Sequence[Tensor]]) -> list[Hashable]:
    """A digest of every bit of each group of tensors: their device sums rows, and the host hashes the sums."""
    sums = read({f"{i}.{j}": row_sums(tensor) for i, group in enumerate(groups) for j, tensor in enumerate(group)})
    found: list[Hashable] = []
    for i, group in enumerate(groups):
        parts = (f"{each.shape}{each.dtype}".encode() + sums[f"{i}.{j}"].tobytes() for j, each in enumerate(group))
        found.append(hashlib.sha256(b"".join(parts)).digest())
    return found


def row_sums(tensor: Tensor) -> Tensor:
    """Sums with odd 64-bit weights. One changed value always shows, and any other change but for a chance of 2**-32."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    weights, whole = multipliers(b"cache", _ROW, words.device), len(words) // _ROW * _ROW
    blocks = [*words[:whole].view(-1, _ROW).split(block_size(words.device) // _ROW), words[None, whole:]]
    return torch.cat([block.long().mul_(weights[: block.shape[1]]).sum(dim=1) for block in blocks])
