"""What was done to each image of a request, in a form that can travel with the rollout."""

import dataclasses
import json
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from ..insertion import record as layout
from ..insertion.record import Column
from .geometry import Grid
from .settings import RESIZES, ImageSettings

_WHOLE = ("max_model_len", "min_num_patches", "max_num_patches", "patch_size", "tile_size", "max_tiles")
_FLAGS = ("dynamic", "thumbnail", "color_key")


class Level(IntEnum):
    """How much is known about one image on the learner. Each level includes those below it."""

    COUNT = 1
    GEOMETRY = 2
    PIXELS = 3

    def __str__(self) -> str:
        return ("count matched", "geometry reproduced", "pixels verified")[self - 1]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """One processed image.

    Attributes:
        index: its place in its request.
        source: a digest of the upright RGB picture before resizing, or None if that was not seen.
        fingerprint: of the processed pixels, or None if they were not seen.
        captured: whether this was observed in the generator. Otherwise it describes a reproduction.
    """

    index: int
    source: str | None
    grid: Grid
    settings: ImageSettings
    fingerprint: tuple[int, ...] | None
    captured: bool

    def __post_init__(self) -> None:
        if self.source is not None and not re.fullmatch("[0-9a-f]{16}", self.source):
            raise ValueError(f"a source digest is 16 hexadecimal digits, not {self.source!r}")
        if self.fingerprint is not None and len(self.fingerprint) != layout.CHANNELS * layout.SUMS:
            raise ValueError(f"a fingerprint has {layout.CHANNELS * layout.SUMS} numbers, not {len(self.fingerprint)}")
        numbers = (self.index, *self.grid, *(self.fingerprint or ()))
        if not all(isinstance(number, int) and abs(number) < 2**62 for number in numbers) or min(self.grid) < 1:
            raise ValueError(f"an index, a grid and a fingerprint hold whole numbers, a grid positive ones: {numbers}")

    @property
    def level(self) -> Level:
        """What pixels that agree with this record have earned. Agreeing with a reproduction proves no pixel."""
        return Level.PIXELS if self.captured and self.fingerprint is not None else Level.GEOMETRY


class Record(Sequence[ImageRecord]):
    """Images in the order of their placeholders. Slice it for one turn; add records up for a row or a batch."""

    def __init__(self, images: Iterable[ImageRecord] = ()) -> None:
        self.images = tuple(images)

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[ImageRecord]:
        return iter(self.images)

    @overload
    def __getitem__(self, index: int) -> ImageRecord: ...
    @overload
    def __getitem__(self, index: slice) -> "Record": ...
    def __getitem__(self, index: int | slice) -> "ImageRecord | Record":
        return Record(self.images[index]) if isinstance(index, slice) else self.images[index]

    def __add__(self, other: "Record") -> "Record":
        return Record(self.images + other.images)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self.images == other.images

    def __repr__(self) -> str:
        return f"Record({list(self.images)})"

    @property
    def token_counts(self) -> list[int]:
        return [image.grid.tokens for image in self]

    def to_json(self) -> str:
        images = [dataclasses.asdict(image) | {"grid": image.grid._asdict()} for image in self]
        return json.dumps({"version": layout.VERSION, "images": images}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        try:
            content = json.loads(text)
            if content["version"] != layout.VERSION:
                raise ValueError(f"its format version is {content['version']!r}; this release reads {layout.VERSION}")
            return cls(map(_from_fields, content["images"]))
        except (KeyError, TypeError, ValueError) as error:
            why = f"it lacks the field {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read the image record: {why}") from None

    def to_tensor(self) -> Tensor:
        """int64 [images, columns], which `forward` takes as `image_record`. Rows can be concatenated freely."""
        rows = np.zeros((len(self), layout.COLUMNS), dtype=np.int64)
        for row, image in zip(rows, self, strict=True):
            _fill(row, image)
        return torch.from_numpy(rows)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Record":
        if tensor.dtype != torch.int64:
            raise ValueError(f"an image record is int64, and this one was cast to {tensor.dtype}")
        rows = tensor.cpu().numpy()
        layout.check_format(rows)
        return cls(map(_from_row, rows.tolist()))


def fingerprint(tiles: Tensor) -> tuple[int, ...]:
    """Of one image's unpadded, normalised [tiles, 3, height, width]."""
    return tuple(layout.joined(layout.fingerprints(tiles).cpu().numpy()).tolist())


def pictures(record: Record) -> list[layout.Picture]:
    return layout.pictures(record.to_tensor().numpy())


def _from_fields(fields: dict[str, Any]) -> ImageRecord:
    return ImageRecord(
        index=fields["index"],
        source=fields["source"],
        grid=Grid(**fields["grid"]),
        settings=ImageSettings(**fields["settings"]),
        fingerprint=None if fields["fingerprint"] is None else tuple(fields["fingerprint"]),
        captured=fields["captured"] is True,
    )


def _fill(row: np.ndarray, image: ImageRecord) -> None:
    settings = image.settings
    row[[Column.VERSION, Column.INDEX, Column.CAPTURED]] = layout.VERSION, image.index, image.captured
    row[[Column.HEIGHT, Column.WIDTH]] = image.grid.entry_size(settings)
    row[[Column.GRID_HEIGHT, Column.GRID_WIDTH, Column.TOKENS, Column.TILES]] = image.grid
    if image.source is not None:
        row[[Column.HAS_SOURCE, Column.SOURCE]] = 1, int.from_bytes(bytes.fromhex(image.source), signed=True)
    if image.fingerprint is not None:
        row[Column.HAS_FINGERPRINT], row[layout.FINGERPRINT] = 1, image.fingerprint
    row[layout.SETTINGS] = [
        *(getattr(settings, name) for name in _WHOLE),
        sum(bool(getattr(settings, name)) << bit for bit, name in enumerate(_FLAGS)),
        RESIZES.index(settings.resize),
        *struct.unpack("<6q", struct.pack("<6d", *settings.mean, *settings.std)),
    ]


def _from_row(row: list[int]) -> ImageRecord:
    packed = row[layout.SETTINGS]
    flags, resize, *statistics = packed[len(_WHOLE) :]
    floats = struct.unpack("<6d", struct.pack("<6q", *statistics))
    settings: dict[str, Any] = dict(zip(_WHOLE, packed, strict=False))
    settings |= {name: bool(flags >> bit & 1) for bit, name in enumerate(_FLAGS)}
    settings |= {"resize": dict(enumerate(RESIZES)).get(resize, resize), "mean": floats[:3], "std": floats[3:]}
    return ImageRecord(
        index=row[Column.INDEX],
        source=row[Column.SOURCE].to_bytes(8, signed=True).hex() if row[Column.HAS_SOURCE] else None,
        grid=Grid(row[Column.GRID_HEIGHT], row[Column.GRID_WIDTH], row[Column.TOKENS], row[Column.TILES]),
        settings=ImageSettings(**settings),
        fingerprint=tuple(row[layout.FINGERPRINT]) if row[Column.HAS_FINGERPRINT] else None,
        captured=bool(row[Column.CAPTURED]),
    )
