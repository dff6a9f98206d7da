"""Two summaries of an image's pixels, taken on their device without reading it. Both are part of the stored format.

The checksum is exact: it covers every bit that the pixels have in bfloat16, which is what the tower is given.
The fingerprint is tolerant: it is for pixels that another process made, whose resize may differ in the last bit.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.causes import malformed
from ..core.images import Size, as_batches

CHANNELS, SUMS = 3, 8  # a fingerprint has this many sums of each channel
UNIT = 2**16  # fingerprints are fixed-point, so that they fit in the int64 record


class Measurement(NamedTuple):
    """One image as the learner holds it."""

    size: Size  # of each tile
    tiles: int
    checksum: str | None  # None in float16, which rounds differently and so loses the bfloat16 bits
    fingerprint: tuple[int, ...]

    @classmethod
    def of(cls, tiles: Tensor | Sequence[Tensor]) -> "Measurement":
        """From an image's unpadded tiles, each [3, height, width]. This reads their device."""
        return cls.join((tiles[0].shape[1], tiles[0].shape[2]), measure(tiles).cpu().numpy())

    @classmethod
    def join(cls, size: Any, rows: np.ndarray) -> "Measurement":
        """From the rows that `measure` gave for an image's tiles. The result depends on their order."""
        checksum = hashlib.sha256(rows[:, 1].astype("<i8").tobytes()).hexdigest()[:16] if rows[:, 0].all() else None
        sums = rows[:, 2:] if len(rows) == 1 else rows[:, 2:] * _signs(b"tiles", len(rows))
        fingerprint = np.rint(sums.sum(axis=0) / len(rows) ** 0.5).astype(np.int64)
        return cls(size, len(rows), checksum, tuple(fingerprint.tolist()))


def measure(pixel_values: Tensor | Sequence[Tensor], imgs_sizes: Tensor | None = None) -> Tensor:
    """int64 [entries, 26], whatever the padding: whether the checksum is valid, the checksum, and the fingerprint."""
    batches = [batch.detach() for batch in as_batches(pixel_values)]
    if channels := {batch.shape[1] for batch in batches} - {CHANNELS}:
        malformed(f"An image record describes pixels of {CHANNELS} channels, but these have {min(channels)}.")
    lengths, device = list(map(len, batches)), batches[0].device
    if imgs_sizes is None or imgs_sizes.shape != (sum(lengths), 2):  # the host refuses the latter after its read
        imgs_sizes = torch.tensor([batch.shape[2:] for batch in batches for _ in range(len(batch))], device="cpu")
    rows = []
    for batch, sizes in zip(batches, imgs_sizes.to(device, torch.int64).split(lengths), strict=True):
        valid = sizes.new_full((len(batch), 1), batch.dtype != torch.float16)
        real = [torch.arange(batch.shape[2 + axis], device=device) < sizes[:, axis, None] for axis in (0, 1)]
        rows.append(torch.cat([valid, _checksums(batch.to(device), *real), _fingerprints(batch.to(device), *real)], 1))
    return torch.cat(rows)


@functools.lru_cache(maxsize=256)
def multipliers(label: bytes, length: int, device: torch.device) -> Tensor:
    """Odd, pseudo-random int64 numbers. They come from a hash: generators of random numbers change with releases."""
    return torch.from_numpy(np.frombuffer(hashlib.shake_128(label).digest(8 * length), dtype="<i8") | 1).to(device)


def block_size(device: torch.device) -> int:
    """How many values to widen to int64 at a time: what fits a CPU's cache, or what keeps a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**24


def _checksums(batch: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The sum of bits * a[row, channel] * b[column], modulo 2**64. Both are odd, so one changed value always shows."""
    entries, _, height, width = batch.shape
    across = (multipliers(b"columns", width, batch.device) * columns)[:, None, None]
    down = multipliers(b"rows", height * CHANNELS, batch.device).view(height, CHANNELS).T * rows[:, None]
    blocks = batch.split(block_size(batch.device) // max(entries * CHANNELS * width, 1) + 1, dim=2)
    sums = [block.bfloat16().view(torch.int16).long().mul_(across).sum(dim=3) for block in blocks]
    return (torch.cat(sums, dim=2) * down).sum(dim=(1, 2))[:, None]


def _fingerprints(batch: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sums with fixed pseudo-random signs. The distance between two estimates the root-mean-square difference."""
    _, _, height, width = batch.shape
    down, across = _sign_table(b"down", height, batch.device), _sign_table(b"across", width, batch.device)
    with torch.autocast(batch.device.type, enabled=False):  # one entry at a time, to bound the float32 copy
        sums = [((down * rows[n]) @ entry.float() * (across * columns[n])).sum(dim=2) for n, entry in enumerate(batch)]
    scaled = torch.stack(sums).flatten(1) * (UNIT * (rows.sum(1) * columns.sum(1)).float().rsqrt()[:, None])
    return scaled.nan_to_num(2.0**40).clamp(-(2.0**40), 2.0**40).round().long()


@functools.lru_cache(maxsize=256)
def _sign_table(label: bytes, length: int, device: torch.device) -> Tensor:
    signs = _signs(label, length).reshape(-1, CHANNELS, SUMS)
    return torch.from_numpy(signs).permute(1, 2, 0).to(device, torch.float32).contiguous()


def _signs(label: bytes, rows: int) -> np.ndarray:
    stream = np.frombuffer(hashlib.shake_128(label).digest(rows * CHANNELS * SUMS), dtype=np.uint8)
    return (stream & 1).astype(np.int64).reshape(rows, -1) * 2 - 1
