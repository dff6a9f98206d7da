"""The record of a request's images, which travels beside their pixels from the generator to `forward`."""

import dataclasses
import json
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, overload

import torch
from torch import Tensor

from ..core.causes import malformed
from ..core.images import Size
from .image_settings import MERGE, RESIZES, Grid, ImageSettings
from .measure import CHANNELS, SUMS

VERSION = 2  # version 1 lacks `checksum`, `sealed`, `repaired` and the settings' `background`
COLUMNS = 50  # in both versions, so that their rows can be concatenated

_WHOLE_SETTINGS = ("max_model_len", "min_num_patches", "max_num_patches", "patch_size", "tile_size", "max_tiles")
_FLAG_SETTINGS = ("dynamic", "thumbnail", "color_key")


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
    """One processed image. Equality leaves out the last three fields, which the learner sets.

    Attributes:
        index: its place in its request.
        source: a digest of the upright RGB picture before resizing, or None if that was not seen.
        fingerprint: a tolerant summary of the processed pixels, or None if they were not seen.
        captured: whether this was observed in the generator. Otherwise it describes a reproduction.
        checksum: an exact summary of the processed pixels in bfloat16, or None.
        sealed: whether the checksum is of the learner's own tensor, so that any other pixels are an error.
        repaired: whether that tensor replaced what the learner's processor had made.
    """

    index: int
    source: str | None
    grid: Grid
    settings: ImageSettings
    fingerprint: tuple[int, ...] | None
    captured: bool
    checksum: str | None = field(default=None, compare=False)
    sealed: bool = field(default=False, compare=False)
    repaired: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for digest in (self.source, self.checksum):
            if digest is not None and not re.fullmatch("[0-9a-f]{16}", digest):
                raise ValueError(f"a source digest or a checksum is 16 hexadecimal digits, not {digest!r}")
        if self.fingerprint is not None and len(self.fingerprint) != CHANNELS * SUMS:
            raise ValueError(f"a fingerprint has {CHANNELS * SUMS} numbers, not {len(self.fingerprint)}")
        numbers = (self.index, *self.grid, *(self.fingerprint or ()))
        if not all(isinstance(number, int) and abs(number) < 2**62 for number in numbers) or min(self.grid) < 1:
            raise ValueError(f"an index, a grid and a fingerprint hold whole numbers, a grid positive ones: {numbers}")

    @property
    def size(self) -> Size:
        """The (height, width) in pixels of each of its entries in `pixel_values`."""
        return self.grid.entry_size(self.settings)

    @property
    def level(self) -> Level:
        """What pixels with this record's checksum have earned. Being equal to a reproduction proves no pixel."""
        if self.captured and self.fingerprint is not None and self.checksum is not None:
            return Level.PIXELS
        return Level.GEOMETRY if self.captured or self.source is not None else Level.COUNT


def unrecorded(size: Sequence[int], tiles: int = 1) -> ImageRecord:
    """Holds the place of an image of which only the size is known, among images that have records."""
    grid = Grid(size[0], size[1], size[0] * size[1] // MERGE**2, tiles)
    return ImageRecord(0, None, grid, ImageSettings(patch_size=1), None, False)


class Record(Sequence[ImageRecord]):
    """Images in the order of their placeholders. Slice it for one turn; add records up for a row or a batch."""

    def __init__(self, images: Iterable[ImageRecord] = ()) -> None:
        self.images = tuple(images)

    def __len__(self) -> int:
        return len(self.images)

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
        """The length of each image's run of placeholders."""
        return [image.grid.tokens for image in self]

    def to_json(self) -> str:
        images = [dataclasses.asdict(image) | {"grid": image.grid._asdict()} for image in self]
        return json.dumps({"version": VERSION, "images": images}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        """Reads what `to_json` of this or an earlier release wrote. Raises `ValueError` for anything else."""
        try:
            content = json.loads(text)
            if content["version"] not in (1, VERSION):
                raise ValueError(f"its format version is {content['version']!r}; this release reads 1 to {VERSION}")
            return cls(map(_from_fields, content["images"]))
        except (KeyError, TypeError, ValueError) as error:
            why = f"it lacks the field {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read the image record: {why}") from None

    def to_tensor(self) -> Tensor:
        """int64 [images, 50] on the CPU, which `forward` takes as `image_record`. Rows can be concatenated freely."""
        return torch.tensor(list(map(_to_row, self)), dtype=torch.int64, device="cpu").reshape(-1, COLUMNS)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Record":
        """Reads what `to_tensor` of this or an earlier release wrote. Raises `ValueError` for anything else."""
        if tensor.dtype != torch.int64:
            raise ValueError(f"an image record is int64, and this one was cast to {tensor.dtype}")
        return from_rows(tensor.cpu().numpy())


def from_rows(rows: Any) -> Record:
    """The record in the host's copy of its tensor. Raises `AlignmentError` if that is damaged."""
    if rows.ndim == 2 and rows.size and (unknown := set(rows[:, 0].tolist()) - {1, VERSION}):
        malformed(
            f"The image record has format version {min(unknown)}, and this release reads 1 to {VERSION}. "
            "Install the same release of nemo-automodel-patch on both sides."
        )
    if rows.ndim != 2 or rows.shape[1] != COLUMNS:
        malformed(f"An image record must be shaped [images, {COLUMNS}], not {list(rows.shape)}.")
    try:
        return Record(map(_from_row, rows.tolist()))
    except ValueError as error:
        malformed(f"The image record is damaged: {error}.")


def _from_fields(fields: dict[str, Any]) -> ImageRecord:
    fields = fields | {"grid": Grid(**fields["grid"]), "settings": ImageSettings(**fields["settings"])}
    fields |= {name: fields.get(name) is True for name in ("captured", "sealed", "repaired")}
    fields["fingerprint"] = fields["fingerprint"] and tuple(fields["fingerprint"])
    return ImageRecord(**fields)


def _to_row(image: ImageRecord) -> list[int]:
    settings, grid = image.settings, image.grid
    flags = _bits([image.captured, image.fingerprint, image.checksum, image.sealed, image.repaired])
    switches = _bits(getattr(settings, name) for name in _FLAG_SETTINGS)
    switches |= int.from_bytes(bytes(255 - level for level in settings.background)) << 8  # 0 is white, as in version 1
    digests = struct.unpack(">2q", bytes.fromhex((image.source or "0" * 16) + (image.checksum or "0" * 16)))
    return [
        *(VERSION, image.index, *image.size, grid.tiles, grid.tokens, grid.height, grid.width),
        *(flags, image.source is not None, *digests),
        *(image.fingerprint or [0] * CHANNELS * SUMS),
        *(getattr(settings, name) for name in _WHOLE_SETTINGS),
        *(switches, RESIZES.index(settings.resize)),
        *struct.unpack("<6q", struct.pack("<6d", *settings.mean, *settings.std)),
    ]


def _from_row(row: list[Any]) -> ImageRecord:
    version, index, _, _, tiles, tokens, height, width, flags, has_source, source, checksum = row[:12]
    if version == 1:  # it had `captured` where the flags are, and "has a fingerprint" where the checksum is
        flags = _bits([flags, checksum])
    captured, has_fingerprint, has_checksum, sealed, repaired = (bool(flags >> bit & 1) for bit in range(5))
    fingerprint, whole, (switches, resize) = tuple(row[12:36]) if has_fingerprint else None, row[36:42], row[42:44]
    statistics = struct.unpack("<6d", struct.pack("<6q", *row[44:]))
    settings: dict[str, Any] = dict(zip(_WHOLE_SETTINGS, whole, strict=True))
    settings |= {name: bool(switches >> bit & 1) for bit, name in enumerate(_FLAG_SETTINGS)}
    settings["background"] = tuple(255 - (switches >> shift & 255) for shift in (24, 16, 8))
    settings |= {"resize": dict(enumerate(RESIZES)).get(resize, resize), "mean": statistics[:3], "std": statistics[3:]}
    source = source.to_bytes(8, signed=True).hex() if has_source else None
    seal = checksum.to_bytes(8, signed=True).hex() if has_checksum else None, sealed, repaired
    grid = Grid(height, width, tokens, tiles)
    return ImageRecord(index, source, grid, ImageSettings(**settings), fingerprint, captured, *seal)


def _bits(flags: Iterable[object]) -> int:
    return sum(bool(flag) << bit for bit, flag in enumerate(flags))
