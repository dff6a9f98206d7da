"""The image record in its tensor form, the pixel fingerprint, and their check inside `forward`.

A fingerprint is eight signed sums of each channel, with fixed pseudo-random signs. The distance between two of them
estimates the root-mean-square difference of the pixels, so rounding stays small and another picture does not.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import AlignmentError, Cause, Misfit, count
from .match import Item
from .media import Pixels, batches, malformed
from .runs import Run

VERSION = 1
CHANNELS, SUMS = 3, 8
UNIT = 2**16  # fingerprints are fixed-point, so that they fit in the int64 record
TOLERANCE = 0.01  # of the pixels' magnitude; a cast to bfloat16 moves a value by 0.004 of it at most


class Column(IntEnum):
    """One row of the tensor describes one image."""

    VERSION = 0
    INDEX = 1  # its place in its request
    HEIGHT = 2  # in pixels, of each of its entries in `pixel_values`
    WIDTH = 3
    TILES = 4
    TOKENS = 5
    GRID_HEIGHT = 6  # in patches, of the whole image
    GRID_WIDTH = 7
    CAPTURED = 8
    HAS_SOURCE = 9
    SOURCE = 10
    HAS_FINGERPRINT = 11


FINGERPRINT = slice(len(Column), len(Column) + CHANNELS * SUMS)
SETTINGS = slice(FINGERPRINT.stop, FINGERPRINT.stop + 14)
COLUMNS = SETTINGS.stop

cause = Cause.documented_in("rollout.md")
_REPRODUCE = "make the learner's pixels with `rollout.reproduce`"
RESIZED = cause("resized", "the generator and the learner resized the image differently.", _REPRODUCE)
TRANSPOSED = cause(
    "transposed",
    "the grid is transposed: an EXIF rotation was ignored, or height and width changed places.",
    _REPRODUCE,
)
GROUPING = cause("grouping", "the generator and the learner cut the image into different tiles.", _REPRODUCE)
SWAPPED = cause(
    "swapped", "the images are the generator's, in another order.", "keep images in the order of their placeholders"
)
NORMALISATION = cause(
    "normalisation",
    "the picture is the generator's, but it was scaled with another mean or standard deviation.",
    "use the checkpoint's `norm_mean` and `norm_std` on both sides, once",
)
SUBSTITUTED = cause(
    "substituted",
    "another picture took the image's place, or its rotation or transparency was handled differently.",
    "give the learner the very image that the generator received",
)
IMAGE_COUNT = cause(
    "image-count", "images were dropped or added after generation.", "pass one image for each run of placeholders"
)


class Picture(NamedTuple):
    """One processed image, as far as a record describes it."""

    size: tuple[int, int]  # of each tile
    tiles: int
    fingerprint: np.ndarray | None


def fingerprints(pixel_values: Pixels, imgs_sizes: Tensor | None = None) -> Tensor:
    """One fingerprint for each entry, whatever its padding: int64 [entries, 24]. Never reads the device."""
    entries = [entry for batch in batches(pixel_values) for entry in batch.detach()]
    if not entries:
        return torch.zeros(0, CHANNELS * SUMS, dtype=torch.int64)
    if channels := {len(entry) for entry in entries} - {CHANNELS}:
        malformed(f"An image record describes pixels of {CHANNELS} channels, but these have {min(channels)}.")
    device = entries[0].device
    sizes = _extents(entries) if imgs_sizes is None else imgs_sizes
    sizes = sizes.to(device, torch.int64)
    sums = []
    with torch.autocast(device.type, enabled=False):
        for entry, size in zip(entries, sizes, strict=True):  # one at a time, to bound the float32 copy
            down, across = (_signs(axis, entry.shape[1 + axis], size[axis]) for axis in (0, 1))
            sums.append((down @ entry.to(device, torch.float32) * across).sum(dim=2))
    scaled = torch.stack(sums).flatten(1) * (UNIT * sizes.prod(dim=1, keepdim=True).float().rsqrt())
    return scaled.nan_to_num(2.0**40).clamp(-(2.0**40), 2.0**40).round().long()


def joined(tiles: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """The fingerprint of an image from those of its tiles. It depends on their order."""
    if len(tiles) == 1:
        return tiles[0]
    signs = _sign_bits(b"tiles", len(tiles))
    return np.rint((np.asarray(tiles) * signs).sum(axis=0) / len(tiles) ** 0.5).astype(np.int64)


def compare(expected: Sequence[Picture], found: Sequence[Picture], runs: Sequence[Run] = ()) -> None:
    """Raises unless the learner's pictures (`found`) are the generator's, in order."""
    if len(expected) != len(found):
        summary = f"The generator saw {count(len(expected), 'image')}, but the learner has {len(found)}."
        raise AlignmentError(summary, cause=IMAGE_COUNT)
    wrong = [index for index, pair in enumerate(zip(expected, found, strict=True)) if not _same(*pair)]
    if not wrong:
        return
    misfits, causes = [], []
    for index in wrong:
        twin = next((other for other in wrong if _same(expected[other], found[index])), None)
        if twin is not None and expected[twin].fingerprint is not None:
            why, detail = SWAPPED, f"these are the pixels of the generator's image {twin}"
        else:
            why, detail = _difference(expected[index], found[index])
        row, positions = (runs[index].row, runs[index].positions) if runs else (None, None)
        misfits.append(Misfit(item=index, row=row, positions=positions, size=found[index].size, detail=detail))
        causes.append(why)
    raise unlike(misfits, len(found), causes[0])


def unlike(misfits: Sequence[Misfit], images: int, why: Cause) -> AlignmentError:
    verb = "is" if len(misfits) == 1 else "are"
    subject = "The image" if images == 1 else f"{len(misfits)} of {images} images"
    return AlignmentError(f"{subject} {verb} not what the generator saw.", misfits, why)


def pictures(record: np.ndarray) -> list[Picture]:
    """What the rows of a record say about the pixels."""
    columns = record[:, [Column.HEIGHT, Column.WIDTH, Column.TILES, Column.HAS_FINGERPRINT]].tolist()
    return [
        Picture((height, width), tiles, fingerprint if known else None)
        for (height, width, tiles, known), fingerprint in zip(columns, record[:, FINGERPRINT], strict=True)
    ]


def check_format(record: np.ndarray) -> None:
    if record.ndim == 2 and record.size and (unknown := set(record[:, Column.VERSION].tolist()) - {VERSION}):
        malformed(
            f"The image record has format version {min(unknown)}, and this release reads version {VERSION}. "
            "Install the same release of nemo-automodel-patch on both sides."
        )
    if record.ndim != 2 or record.shape[1] != COLUMNS:
        malformed(f"An image record must be shaped [images, {COLUMNS}], not {list(record.shape)}.")


def measure(record: Tensor, pixel_values: Pixels, imgs_sizes: Tensor | None) -> Tensor:
    """Each entry's area and then its fingerprint, on the pixels' device, for the one read of `forward`."""
    entries = [entry for batch in batches(pixel_values) for entry in batch]
    if imgs_sizes is None or len(imgs_sizes) != len(entries):  # the host refuses the latter before it looks here
        imgs_sizes = _extents(entries)
    sums = fingerprints(pixel_values, imgs_sizes)
    return torch.cat([imgs_sizes.to(sums.device, torch.int64).prod(dim=1, keepdim=True), sums], dim=1)


def tiles(record: np.ndarray) -> list[int]:
    """How many entries of `pixel_values` each recorded image has."""
    check_format(record)
    return record[:, Column.TILES].tolist()


def verify(record: np.ndarray, measured: np.ndarray, runs: Sequence[Run], items: Sequence[Item]) -> None:
    """Raises unless the items, which already fit their runs, are the recorded images."""
    # Items leave out padding tiles, and know an entry only by its offset in features, which is the area before it.
    by_area = dict(zip(accumulate(measured[:, 0].tolist(), initial=0), measured[:, 1:], strict=False))
    found = []
    for item in items:
        height, width = item[0].size
        sums = [by_area[entry.offset * math.prod(entry.size) // entry.features] for entry in item]
        found.append(Picture((height, width), len(item), joined(sums)))
    compare(pictures(record), found, runs)


def _same(expected: Picture, found: Picture) -> bool:
    if (expected.size, expected.tiles) != (found.size, found.tiles):
        return False
    if expected.fingerprint is None or found.fingerprint is None:
        return True
    return _magnitude(found.fingerprint - expected.fingerprint) <= _allowance(expected.fingerprint)


def _difference(expected: Picture, found: Picture) -> tuple[Cause, str]:
    if expected.tiles != found.tiles:
        return GROUPING, f"{count(found.tiles, 'tile')}, but the generator had {expected.tiles}"
    if expected.size != found.size:
        why = TRANSPOSED if expected.size == found.size[::-1] else RESIZED
        return why, "{}x{} pixels, but the generator had {}x{}".format(*found.size, *expected.size)
    assert expected.fingerprint is not None and found.fingerprint is not None
    gap = _magnitude(found.fingerprint - expected.fingerprint)
    if gap > 2**20:
        return SUBSTITUTED, "its pixels are not finite"
    flat = joined([fingerprints(torch.ones(CHANNELS, *found.size))[0].numpy()] * found.tiles)
    rescaled = _rescaling_error(expected.fingerprint, found.fingerprint, flat) < min(
        gap / 4, _allowance(found.fingerprint)
    )
    return NORMALISATION if rescaled else SUBSTITUTED, f"the size is right, but the pixels differ by about {gap:.2g}"


def _rescaling_error(expected: np.ndarray, found: np.ndarray, flat: np.ndarray) -> float:
    """What is left of a difference once each channel may be stretched and shifted. Fingerprints are linear."""
    left = []
    for before, after, ones in zip(*(sums.reshape(CHANNELS, SUMS) for sums in (expected, found, flat)), strict=True):
        basis = np.stack([before, ones], axis=1).astype(np.float64)
        fit, _, rank, _ = np.linalg.lstsq(basis, after, rcond=1e-3)
        if rank < 2 or fit[0] < 0.05:  # any blank picture is a rescaling of any other
            return np.inf
        left.append(after - basis @ fit)
    return _magnitude(np.concatenate(left))


def _magnitude(sums: np.ndarray) -> float:
    scaled = sums / UNIT
    return float(scaled @ scaled / len(scaled)) ** 0.5


def _allowance(fingerprint: np.ndarray) -> float:
    return TOLERANCE * max(_magnitude(fingerprint), 0.5)


def _extents(entries: Sequence[Tensor]) -> Tensor:
    return torch.tensor([entry.shape[1:] for entry in entries], device="cpu")


def _signs(axis: int, length: int, real: Tensor) -> Tensor:
    """[channels, sums, length] of ±1 up to position `real`, a number on the device, and 0 from there on."""
    table = _sign_table(axis, max(length - 1, 4095).bit_length(), real.device)
    return table[:, :, :length] * (torch.arange(length, device=real.device) < real)


@functools.lru_cache(maxsize=64)
def _sign_table(axis: int, bits: int, device: torch.device) -> Tensor:
    signs = _sign_bits((b"down", b"across")[axis], 2**bits).reshape(-1, CHANNELS, SUMS)
    return torch.from_numpy(signs).permute(1, 2, 0).to(device, torch.float32).contiguous()


def _sign_bits(label: bytes, rows: int) -> np.ndarray:
    """[rows, 24] of ±1. Part of the stored format, hence a hash: generators of random numbers change with releases."""
    stream = np.frombuffer(hashlib.shake_128(label).digest(rows * CHANNELS * SUMS), dtype=np.uint8)
    return (stream & 1).astype(np.int64).reshape(rows, -1) * 2 - 1
