"""Reads every form of `pixel_values` from its shapes alone. An entry of it is one image, tile or frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..errors import Misfit, count
from .causes import malformed
from .fit import Item

Size = tuple[int, int]  # height, then width


@dataclass(frozen=True)
class Images:
    """A batch's `pixel_values`, with the unpadded size of each entry."""

    batches: list[Any]  # tensors of [entries, channels, height, width]
    sizes: list[Size]
    padded: bool  # whether the sizes came from `imgs_sizes`
    listed: bool  # whether `pixel_values` was a list
    places: list[int] | None = None  # where each entry lies in `pixel_values`, if frames of video lie there too

    @classmethod
    def read(cls, pixel_values: Any, imgs_sizes: np.ndarray | None = None) -> Self:
        """Reads a tensor or a list of tensors, with [entries, 2] sizes. Raises `AlignmentError` if they disagree."""
        batches, listed = as_batches(pixel_values), not hasattr(pixel_values, "shape")
        extents = [(batch.shape[2], batch.shape[3]) for batch in batches for _ in range(len(batch))]
        if imgs_sizes is None:
            return cls(batches, extents, padded=False, listed=listed)
        if imgs_sizes.size and imgs_sizes.shape[1:] != (2,):
            malformed(f"`imgs_sizes` must be shaped [images, 2], not {list(imgs_sizes.shape)}.")
        sizes = [(height, width) for height, width in imgs_sizes.tolist()]
        if len(sizes) != len(extents):
            malformed(f"`pixel_values` holds {count(len(extents), 'image')}, but `imgs_sizes` {len(sizes)}.")
        misfits = [
            Misfit(item=index, size=size, detail="its size is {}x{}, but its pixels are {}x{}".format(*size, *extent))
            for index, (size, extent) in enumerate(zip(sizes, extents, strict=True))
            if size[0] > extent[0] or size[1] > extent[1]
        ]
        if misfits:
            malformed("`imgs_sizes` (height, then width) exceeds `pixel_values`.", misfits)
        return cls(batches, sizes, padded=True, listed=listed)

    def crops(self) -> list[Any]:
        """Each entry as a [channels, height, width] view without its padding."""
        entries = (entry for batch in self.batches for entry in batch)
        return [entry[:, :height, :width] for entry, (height, width) in zip(entries, self.sizes, strict=True)]

    def subset(self, places: list[int]) -> Self:
        """The entries at these indices, as a tensor or a list, whichever `pixel_values` was."""
        if self.listed:
            entries = [entry[None] for batch in self.batches for entry in batch]
            batches = [entries[place] for place in places]
        else:
            batches = [self._gathered([self.batches[0][place] for place in places])] if places else []
        return replace(self, batches=batches, sizes=[self.sizes[place] for place in places], places=places)

    def stacked(self, first: int, length: int) -> Any:
        """`length` entries of one size from index `first`, as [length, channels, height, width] without padding."""
        (height, width), start = self.sizes[first], first
        for batch in self.batches:
            if 0 <= start <= len(batch) - length:
                return batch[start : start + length, :, :height, :width]
            start -= len(batch)
        return self._gathered(self.crops()[first : first + length])

    @staticmethod
    def _gathered(entries: list[Any]) -> Any:
        """`torch.stack` without importing torch. Indexing with a list would wait for the device."""
        stacked = entries[0].new_empty((len(entries), *entries[0].shape))
        for index, entry in enumerate(entries):
            stacked[index] = entry
        return stacked


def as_batches(pixel_values: Any) -> list[Any]:
    """Any form of `pixel_values` as a list of [entries, channels, height, width] tensors."""
    given = [pixel_values] if hasattr(pixel_values, "shape") else list(pixel_values)
    for batch in given:
        if not hasattr(batch, "dim") or batch.dim() not in (3, 4):
            found = tuple(batch.shape) if hasattr(batch, "dim") else type(batch).__name__
            malformed(f"Pixels must be shaped [n, channels, height, width] or [channels, height, width], not {found}.")
    return [batch if batch.dim() == 4 else batch[None] for batch in given]


def grid_items(sizes: Sequence[Size], cell: int, kind: str = "image") -> list[Item]:
    """An item for each size, with a feature for each square of `cell` pixels. Raises if a size is no multiple."""
    misfits = [
        Misfit(kind, index, size=(height, width), detail=f"{height}x{width} is not a positive multiple of {cell}")
        for index, (height, width) in enumerate(sizes)
        if min(height, width) <= 0 or height % cell or width % cell
    ]
    if misfits:
        malformed(f"{len(misfits)} of {count(len(sizes), kind)} cannot be cut into {cell}-pixel squares.", misfits)
    tiled = kind == "image"
    return [Item(size[0] * size[1] // cell**2, size, (index,), joinable=tiled) for index, size in enumerate(sizes)]
