"""Reads a tensor that several ranks saved in blocks, as if it were stored whole in one file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import raise_faults
from .shard import WIDTHS, Stored

Shape = tuple[int, ...]


class Block(NamedTuple):
    """One rank's part of a tensor. `corner` is the index of its first element in the whole tensor."""

    corner: Shape
    stored: Stored
    axes: Shape | None = None  # set if a transposed view was saved: the block is `stored.transpose(axes)`

    @property
    def shape(self) -> Shape:
        return self.stored.shape if self.axes is None else tuple(self.stored.shape[axis] for axis in self.axes)

    @property
    def end(self) -> Shape:
        return tuple(start + size for start, size in zip(self.corner, self.shape, strict=True))

    def read_rows(self, top: int, bottom: int) -> np.ndarray:
        """Returns the block's rows from `top` up to `bottom`, as unsigned integers with the same bits."""
        kind = f"u{WIDTHS[self.stored.dtype]}"
        if self.axes is not None:
            whole = self.stored.read_into(np.empty(self.stored.nbytes, np.uint8))
            return whole.view(kind).reshape(self.stored.shape).transpose(self.axes)[top:bottom]
        row = self.stored.nbytes // self.shape[0]
        rows = self.stored.read_into(np.empty((bottom - top) * row, np.uint8), top * row)
        return rows.view(kind).reshape(-1, *self.shape[1:])


@dataclass(frozen=True, slots=True)
class Assembled(Stored):
    """A `Stored` tensor made of blocks. `offset` counts bytes within the whole tensor, whose shape is `whole`."""

    whole: Shape
    blocks: tuple[Block, ...]

    @property
    def paths(self) -> set[Path]:
        return {block.stored.path for block in self.blocks}

    def read_into(self, out: np.ndarray, start: int = 0) -> np.ndarray:
        row = math.prod(self.whole[1:]) * WIDTHS[self.dtype]
        first, stop = self.offset + start, self.offset + start + len(out)
        if all(block.axes is None and block.shape[1:] == self.whole[1:] for block in self.blocks):
            for block in self.blocks:  # FSDP's blocks are whole rows, so they need no intermediate copy
                at = block.corner[0] * row
                low, high = max(first, at), min(stop, at + block.stored.nbytes)
                if low < high:
                    block.stored.read_into(out[low - first : high - first], low - at)
            return out

        at = first
        while at < stop:
            top, skipped = divmod(at, row)
            size = 0 if skipped else (stop - at) // row * row
            if size:
                self._fill(out[at - first :][:size], top)
            else:  # the range starts or ends inside this row
                size = min(row - skipped, stop - at)
                out[at - first :][:size] = self._fill(np.empty(row, np.uint8), top)[skipped:][:size]
            at += size
        return out

    def _fill(self, out: np.ndarray, top: int) -> np.ndarray:
        """Fills the bytes `out` with whole rows of the tensor, starting at row `top`."""
        rows = out.view(f"u{WIDTHS[self.dtype]}").reshape(-1, *self.whole[1:])
        for block in self.blocks:
            low, high = max(top, block.corner[0]), min(top + len(rows), block.end[0])
            if low < high:
                place = slice(low - top, high - top), *map(slice, block.corner[1:], block.end[1:])
                rows[place] = block.read_rows(low - block.corner[0], high - block.corner[0])
        return out


def assemble(blocks: Mapping[str, Sequence[Block]], shapes: Mapping[str, Shape]) -> dict[str, Stored]:
    """Joins each tensor's blocks, which must cover it exactly once. A shape not in `shapes` is inferred from them."""
    tensors: dict[str, Stored] = {}
    faults = []
    for name, given in blocks.items():
        parts = [block for block in given if block.stored.nbytes] or list(given[:1])  # the last ranks may hold nothing
        first = parts[0].stored
        if len({(part.stored.dtype, len(each)) for part in parts for each in (part.corner, part.shape)}) > 1:
            faults.append(f"{name} differs in dtype or dimensions between {_files(parts)}")
            continue
        shape = shapes[name] if name in shapes else tuple(map(max, zip(*(part.end for part in parts), strict=True)))
        if len(parts) == 1 and parts[0] == Block((0,) * len(shape), first) and first.shape == shape:
            tensors[name] = first
        elif fault := _coverage_fault(parts, shape):
            faults.append(f"{name}: {fault}")
        else:
            tensors[name] = Assembled(first.path, 0, first.dtype, shape, shape, tuple(parts))
    raise_faults(
        faults, "tensor", "not covered exactly by the shards", "keep every rank's file of one save, and no other."
    )
    return tensors


def _coverage_fault(blocks: Sequence[Block], shape: Shape) -> str | None:
    """Describes a block that lies outside `shape`, an overlap or a gap. Returns None if there is none."""
    boxes = [(block.corner, block.end) for block in blocks]
    for block, (corner, end) in zip(blocks, boxes, strict=True):
        inside = all(0 <= a <= b <= size for a, b, size in zip(corner, end, shape, strict=False))
        if len(end) != len(shape) or not inside:
            return f"the block in {_files([block])} lies outside {list(shape)}"
    # The blocks' edges cut the tensor into a grid, and each cell must belong to exactly one block.
    edges = [sorted({0, size, *(point[axis] for box in boxes for point in box)}) for axis, size in enumerate(shape)]
    owners = np.full([len(cuts) - 1 for cuts in edges], -1)
    for number, (corner, end) in enumerate(boxes):
        cells = tuple(slice(cuts.index(a), cuts.index(b)) for cuts, a, b in zip(edges, corner, end, strict=True))
        other = owners[cells].max(initial=-1)
        if other >= 0:
            return f"{_files([blocks[other], blocks[number]])} overlap at {_box(corner, end)}"
        owners[cells] = number
    for cell in np.argwhere(owners < 0)[:1]:
        low, high = ([cuts[index + step] for cuts, index in zip(edges, cell, strict=True)] for step in (0, 1))
        return f"no shard holds {_box(low, high)}"
    return None


def _box(corner: Sequence[int], end: Sequence[int]) -> str:
    return "[" + ", ".join(f"{a}:{b}" for a, b in zip(corner, end, strict=True)) + "]"


def _files(blocks: Sequence[Block]) -> str:
    return " and ".join(block.stored.path.name for block in blocks)
