"""Reads and lays out safetensors files as byte ranges.

The safetensors library gives no offsets and writes only whole files from memory, and importing torch alone would
take half a gigabyte, so this reads and lays out the header itself.
"""

import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CheckpointError, printable
from .plan import UNQUANTISED, Piece

MAX_JSON_BYTES = 100_000_000  # safetensors' own limit for a header
WIDTHS = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
TORCH_NAMES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
TORCH_NAMES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8"}
_PICKLES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_STRIP_ROWS = 256


@dataclass(frozen=True, slots=True)
class Stored:
    """Where a tensor, or some of its rows, lies in a file. `dtype` is safetensors' name, such as "BF16"."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]

    @property
    def paths(self) -> set[Path]:
        return {self.path}

    def select(self, piece: Piece) -> "Stored":
        if piece.rows is None:
            return self
        row = self.nbytes // self.shape[0]
        if isinstance(piece.rows, int):
            return replace(self, offset=self.offset + piece.rows * row, shape=self.shape[1:])
        start, stop = piece.rows.start, piece.rows.stop
        return replace(self, offset=self.offset + start * row, shape=(stop - start, *self.shape[1:]))

    def read_into(self, out: np.ndarray, start: int = 0) -> np.ndarray:
        """Fills the bytes `out` from byte `start` of the tensor. (mmap would kill the process if the file shrank.)"""
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset + start)
            done = 0
            while done < len(out):
                if not (got := file.readinto(out.data[done:])):
                    raise CheckpointError(f"{printable(self.path)} became shorter while it was being read")
                done += got
        return out

    def read_transposed(self, out: np.ndarray) -> np.ndarray:
        """Fills `out` with the transpose of this matrix, bit for bit."""
        rows, columns = self.shape
        kind, width = np.dtype(f"u{WIDTHS[self.dtype]}"), WIDTHS[self.dtype]
        transposed = out.view(kind).reshape(columns, rows)
        raw = np.empty(min(rows, _STRIP_ROWS) * columns * width, np.uint8)
        # A strip fits the CPU's cache. Padding keeps rows of 2^n bytes in different cache sets, for triple the speed.
        padded = np.empty((min(rows, _STRIP_ROWS), columns + 64 // width), kind)[:, :columns]
        for top in range(0, rows, _STRIP_ROWS):
            strip = padded[: rows - top]
            strip[:] = self.read_into(raw[: strip.nbytes], top * columns * width).view(kind).reshape(strip.shape)
            transposed[:, top : top + _STRIP_ROWS] = strip.T
        return out

    def values(self) -> list[float]:
        return as_floats(self.read_into(np.empty(self.nbytes, np.uint8)), self.dtype).tolist()

    def widened(self, dtype: str) -> "Stored":
        """Returns a view that reads the same values in `dtype`: its own, or a wider F32 or F64."""
        return self if dtype == self.dtype else _Widened(self.path, 0, dtype, self.shape, self)


@dataclass(frozen=True, slots=True)
class _Widened(Stored):
    narrow: Stored

    def read_into(self, out: np.ndarray, start: int = 0) -> np.ndarray:
        factor = WIDTHS[self.dtype] // WIDTHS[self.narrow.dtype]
        raw = self.narrow.read_into(np.empty(len(out) // factor, np.uint8), (self.offset + start) // factor)
        out.view(f"<f{WIDTHS[self.dtype]}")[:] = as_floats(raw, self.narrow.dtype)
        return out


def common_dtype(dtypes: Collection[str]) -> str:
    """Returns the narrowest dtype that holds the values of all these floating-point dtypes exactly."""
    return next(iter(dtypes)) if len(set(dtypes)) == 1 else "F64" if "F64" in dtypes else "F32"


def as_floats(raw: np.ndarray, dtype: str) -> np.ndarray:
    return (raw.view("<u2").astype("<u4") << 16).view("<f4") if dtype == "BF16" else raw.view(f"<f{WIDTHS[dtype]}")


def read_shard(path: Path) -> tuple[dict[str, Stored], Any]:
    """Returns a safetensors file's tensors and its `__metadata__`. Raises `CheckpointError` if it is damaged."""
    shown = printable(path)
    with open(path, "rb") as file:
        size, lead = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(lead[:8], "little")
        if len(lead) == 9 and (lead[8:] != b"{" or length > MAX_JSON_BYTES):
            raise CheckpointError(f"{shown} is {_what_else(lead)}")
        if size < 9 or 8 + length > size:
            raise CheckpointError(f"{shown} is truncated: it ends after {size:,} bytes, inside its header")
        file.seek(8)
        header = parse_json(file.read(length), f"the header of {shown}")
    notes = header.pop("__metadata__", None)
    tensors = {name: _stored(path, 8 + length, name, fields) for name, fields in header.items()}
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            raise CheckpointError(f"{shown} is damaged: {printable(name)} overlaps another tensor, or follows a gap")
        end += tensor.nbytes
    if size != end:
        state = "truncated" if size < end else "damaged"
        raise CheckpointError(f"{shown} is {state}: it has {size:,} bytes, and its header promises {end:,}")
    return tensors, notes


def lay_out(path: Path, tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> tuple[bytes, dict[str, Stored]]:
    """Returns the header for these dtypes and shapes, and each tensor's place. Wide dtypes go first, to align all."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -WIDTHS[item[1][0]]):
        start, end = end, end + math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    places = {name: Stored(path, 8 + len(text) + header[name]["data_offsets"][0], *tensors[name]) for name in tensors}
    return len(text).to_bytes(8, "little") + text, places


def parse_json(data: bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{what} is not a JSON object")
    return parsed


def _what_else(lead: bytes) -> str:
    if lead.startswith(_PICKLES):
        return "a pickle file, which is never loaded because it can run code"
    if lead.startswith(b"version "):
        return "a Git LFS pointer, not the weights; run `git lfs pull`"
    return "not a safetensors file"


def _stored(path: Path, base: int, name: str, fields: Any) -> Stored:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]} if all(
            type(size) is int and size >= 0 for size in shape
        ):
            if dtype not in WIDTHS:
                raise CheckpointError(f"{printable(name)} is quantised ({printable(dtype)}).\nFix: {UNQUANTISED}")
            tensor = Stored(path, base + start, dtype, tuple(shape))
            if tensor.nbytes == end - start:
                return tensor
    raise CheckpointError(f"{printable(path)} is damaged: the header's entry for {printable(name)} does not add up")
