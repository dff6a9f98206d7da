"""The checksum and the fingerprint of a tensor's values, taken on its device. Both are part of the stored format.

The checksum is exact: it covers every bit that the pixels have in bfloat16, which is what the tower is given.
The fingerprint is tolerant: it is for pixels that another process made, whose resize may differ in the last bit.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..core.causes import malformed
from ..core.images import Size, as_batches
from ..readback import upload

CHANNELS, SUMS = 3, 8  # a fingerprint has this many sums of each channel
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TOLERANCE = 0.01  # of the values' magnitude; a cast to bfloat16 moves a value by 0.004 of it at most
UNIT = 2**16  # fingerprints are fixed-point, so that they fit in the int64 record


class Measurement(NamedTuple):
    """The shape, checksum and fingerprint of one image, video or sound."""

    size: Size  # of each tile
    parts: int
    checksum: str | None  # None in float16, which rounds differently and so loses the bfloat16 bits
    fingerprint: tuple[int, ...]

    @classmethod
    def of(cls, tiles: Tensor | Sequence[Tensor]) -> "Measurement":
        """Measures unpadded tiles or frames of one size, each [3, height, width]. This reads their device."""
        return cls.join((tiles[0].shape[1], tiles[0].shape[2]), measure(tiles).cpu().numpy())

    @classmethod
    def join(cls, size: Any, rows: np.ndarray) -> "Measurement":
        """Combines the rows that `measure` gave for one item's parts. The result depends on their order."""
        checksum = hashlib.sha256(rows[:, 1].astype("<i8").tobytes()).hexdigest()[:16] if rows[:, 0].all() else None
        sums = rows[:, 2:] if len(rows) == 1 else rows[:, 2:] * _signs(b"tiles", len(rows))
        fingerprint = np.rint(sums.sum(axis=0) / len(rows) ** 0.5).astype(np.int64)
        return cls(size, len(rows), checksum, tuple(fingerprint.tolist()))


def magnitude(sums: ArrayLike) -> float:
    """The root mean square of the values behind a fingerprint, or behind the difference of two."""
    return float(np.mean(np.square(np.asarray(sums) / UNIT))) ** 0.5


def allowance(fingerprint: Sequence[int]) -> float:
    """The largest `magnitude` of a difference from this fingerprint that still counts as the same values."""
    return TOLERANCE * max(magnitude(fingerprint), 0.5)


def measure(pixel_values: Tensor | Sequence[Tensor], imgs_sizes: Tensor | None = None) -> Tensor:
    """Summarises each padded picture as int64 [n, 26]: whether the checksum is valid, it, and the fingerprint."""
    rows = []
    for batch, _, real in _unpadded(pixel_values, imgs_sizes):
        if batch.shape[1] != CHANNELS:
            malformed(f"An image record describes pixels of {CHANNELS} channels, but these have {batch.shape[1]}.")
        valid = real[0].new_full((len(batch), 1), batch.dtype != torch.float16, dtype=torch.int64)
        rows.append(torch.cat([valid, _checksums(batch, *real, torch.bfloat16), _fingerprints(batch, *real)], 1))
    return torch.cat(rows)


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have equal values in one dtype on one device, and so equal measurements."""
    if (one.dtype, one.device, one.shape) != (other.dtype, other.device, other.shape):
        return False
    if not (one.is_cpu and one.is_contiguous() and other.is_contiguous()):
        return torch.equal(one, other)
    blocks = (each.detach().view(-1).view(torch.uint8).split(2**18) for each in (one, other))
    return all(np.array_equal(*pair) for pair in zip(*blocks, strict=True))  # several times as fast as torch's


def identify(pixel_values: Tensor | Sequence[Tensor], imgs_sizes: Tensor | None = None) -> Tensor:
    """A cache key for each padded picture, int64 [n, 3]: height, width, and a checksum in its own dtype."""
    parts = _unpadded(pixel_values, imgs_sizes)
    return torch.cat([torch.cat([sizes, _checksums(batch, *real, batch.dtype)], 1) for batch, sizes, real in parts])


def _unpadded(pixel_values: Any, imgs_sizes: Tensor | None) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, Tensor]]]:
    """Yields each batch of pixels with its pictures' sizes and masks of their real rows and columns."""
    batches = [batch.detach() for batch in as_batches(pixel_values)]
    lengths, device = list(map(len, batches)), batches[0].device
    if imgs_sizes is None or imgs_sizes.shape != (sum(lengths), 2):  # the host refuses the latter after its read
        imgs_sizes = torch.tensor([batch.shape[2:] for batch in batches for _ in range(len(batch))], device="cpu")
    for batch, sizes in zip(batches, upload(imgs_sizes, device, torch.int64).split(lengths), strict=True):
        rows, columns = (torch.arange(batch.shape[2 + axis], device=device) < sizes[:, axis, None] for axis in (0, 1))
        yield batch.to(device), sizes, (rows, columns)


def multipliers(label: bytes, length: int, device: torch.device) -> Tensor:
    """Odd, pseudo-random int64 numbers. They come from a hash, because random generators change with releases."""
    return _multipliers(label, _rounded_up(length), device)[:length]


@functools.cache
def _multipliers(label: bytes, length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.frombuffer(hashlib.shake_128(label).digest(8 * length), dtype="<i8") | 1).to(device)


def _rounded_up(length: int) -> int:
    """The length of the cached table that serves `length`. A longer table starts with the shorter ones."""
    return max(2**14, 1 << (length - 1).bit_length())


def block_size(device: torch.device) -> int:
    """How many values to widen to int64 at a time: what fits a CPU's cache, or what keeps a GPU busy."""
    return 2**18 if device.type == "cpu" else 2**24


def _checksums(batch: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of bits * a[row, channel] * b[column], modulo 2**64. Both are odd, so one changed value always shows."""
    entries, channels, height, width = batch.shape
    across = (multipliers(b"columns", width, batch.device) * columns)[:, None, None]
    down = multipliers(b"rows", height * channels, batch.device).view(height, channels).T * rows[:, None]
    blocks = batch.split(block_size(batch.device) // max(entries * channels * width, 1) + 1, dim=2)
    # Reused, because new memory for each block costs a CPU more in page faults than the arithmetic does.
    narrow, wide = (batch.new_empty(blocks[0].shape, dtype=each) for each in (dtype, torch.int64))
    sums = []
    for block in blocks:
        part = np.s_[:, :, : block.shape[2]]
        bits = (block if block.dtype == dtype else narrow[part].copy_(block)).view(_WORDS[dtype.itemsize])
        sums.append(wide[part].copy_(bits).mul_(across).sum(dim=3))
    return (torch.cat(sums, dim=2) * down).sum(dim=(1, 2))[:, None]


def _fingerprints(batch: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[n, 24] sums with pseudo-random signs. The distance of two estimates the root-mean-square difference."""
    _, _, height, width = batch.shape
    down, across = _sign_table(b"down", height, batch.device), _sign_table(b"across", width, batch.device)
    with torch.autocast(batch.device.type, enabled=False):  # one entry at a time, to bound the float32 copy
        sums = [((down * rows[n]) @ entry.float() * (across * columns[n])).sum(dim=2) for n, entry in enumerate(batch)]
    scaled = torch.stack(sums).flatten(1) * (UNIT * (rows.sum(1) * columns.sum(1)).float().rsqrt()[:, None])
    return scaled.nan_to_num(2.0**40).clamp(-(2.0**40), 2.0**40).round().long()


def _sign_table(label: bytes, length: int, device: torch.device) -> Tensor:
    return _all_signs(label, _rounded_up(length), device)[..., :length].contiguous()


@functools.cache
def _all_signs(label: bytes, length: int, device: torch.device) -> Tensor:
    signs = _signs(label, length).reshape(-1, CHANNELS, SUMS)
    return torch.from_numpy(signs).permute(1, 2, 0).to(device, torch.float32).contiguous()


def _signs(label: bytes, rows: int) -> np.ndarray:
    stream = np.frombuffer(hashlib.shake_128(label).digest(rows * CHANNELS * SUMS), dtype=np.uint8)
    return (stream & 1).astype(np.int64).reshape(rows, -1) * 2 - 1
