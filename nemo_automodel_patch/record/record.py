"""The record of a request's media, which travels beside their tensors from the generator to `forward`."""

import dataclasses
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import torch
from torch import Tensor

from ..core.causes import malformed
from ..core.images import Size
from .image_settings import MERGE, RESIZES, Grid, ImageSettings
from .level import Level
from .measure import CHANNELS, SUMS
from .video_and_sound import SoundRecord, VideoRecord, check_evidence, from_fields, to_fields

# Version 1 lacks `checksum`, `sealed`, `repaired` and the settings' `background`. Version 3 adds video and sound.
IMAGE_VERSION, VERSION = 2, 3
COLUMNS = 50  # in every version, so that their rows can be concatenated
_TEXT_BYTES = 8 * (COLUMNS - 1)  # a video or a sound is a line of JSON, in as many rows of version 3 as it takes

_WHOLE_SETTINGS = ("max_model_len", "min_num_patches", "max_num_patches", "patch_size", "tile_size", "max_tiles")
_FLAG_SETTINGS = ("dynamic", "thumbnail", "color_key")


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
        check_evidence(self)
        numbers = (self.index, *self.grid, *(self.fingerprint or ()))
        if not all(isinstance(number, int) and abs(number) < 2**62 for number in numbers) or min(self.grid) < 1:
            raise ValueError(f"an index, a grid and a fingerprint hold whole numbers, a grid positive ones: {numbers}")

    @property
    def size(self) -> Size:
        """The (height, width) in pixels of each of its entries in `pixel_values`."""
        return self.grid.entry_size(self.settings)

    @property
    def level(self) -> Level:
        """What pixels with this record's checksum have earned."""
        return Level.earned(self.captured, self.source, self.fingerprint, self.checksum)


def unrecorded(size: Sequence[int], tiles: int = 1) -> ImageRecord:
    """Holds the place of an image of which only the size is known, among images that have records."""
    grid = Grid(size[0], size[1], size[0] * size[1] // MERGE**2, tiles)
    return ImageRecord(0, None, grid, ImageSettings(patch_size=1), None, False)


class Record(Sequence[ImageRecord]):
    """A sequence of images, with `videos` and `sounds` beside it, each in the order of their placeholders.

    Add records up for a row or a batch. A slice, such as for one turn, holds images alone.
    """

    def __init__(
        self, images: Iterable[ImageRecord] = (), videos: Iterable[VideoRecord] = (), sounds: Iterable[SoundRecord] = ()
    ) -> None:
        self.images, self.videos, self.sounds = tuple(images), tuple(videos), tuple(sounds)

    def __len__(self) -> int:
        return len(self.images)

    @overload
    def __getitem__(self, index: int) -> ImageRecord: ...
    @overload
    def __getitem__(self, index: slice) -> "Record": ...
    def __getitem__(self, index: int | slice) -> "ImageRecord | Record":
        return Record(self.images[index]) if isinstance(index, slice) else self.images[index]

    def __add__(self, other: "Record") -> "Record":
        return Record(self.images + other.images, self.videos + other.videos, self.sounds + other.sounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and vars(self) == vars(other)

    def __repr__(self) -> str:
        more = f", {list(self.videos)}, {list(self.sounds)}" if self.videos or self.sounds else ""
        return f"Record({list(self.images)}{more})"

    @property
    def token_counts(self) -> list[int]:
        """The length of each image's run of placeholders."""
        return [image.grid.tokens for image in self]

    def to_json(self) -> str:
        images = [dataclasses.asdict(image) | {"grid": image.grid._asdict()} for image in self]
        more = {name: list(map(to_fields, getattr(self, name))) for name in ("videos", "sounds") if getattr(self, name)}
        return _compact({"version": VERSION if more else IMAGE_VERSION, "images": images, **more})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        """Reads what `to_json` of this or an earlier release wrote. Raises `ValueError` for anything else."""
        try:
            content = json.loads(text)
            if content["version"] not in range(1, VERSION + 1):
                raise ValueError(f"its format version is {content['version']!r}; this release reads 1 to {VERSION}")
            more = [*content.get("videos", ()), *content.get("sounds", ())]
            return _joined(map(_from_fields, content["images"]), more)
        except (KeyError, TypeError, ValueError) as error:
            why = f"it lacks the field {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read the image record: {why}") from None

    def to_tensor(self) -> Tensor:
        """int64 [rows, 50] on the CPU, which `forward` takes as `image_record`. Tensors can be concatenated freely."""
        rows = [*map(_to_row, self), *(row for entry in self.videos + self.sounds for row in _text_rows(entry))]
        return torch.tensor(rows, dtype=torch.int64, device="cpu").reshape(-1, COLUMNS)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Record":
        """Reads what `to_tensor` of this or an earlier release wrote. Raises `ValueError` for anything else."""
        if tensor.dtype != torch.int64:
            raise ValueError(f"an image record is int64, and this one was cast to {tensor.dtype}")
        return from_rows(tensor.cpu().numpy())


def from_rows(rows: Any) -> Record:
    """The record in the host's copy of its tensor. Raises `AlignmentError` if that is damaged."""
    if rows.ndim == 2 and rows.size and (unknown := set(rows[:, 0].tolist()) - set(range(1, VERSION + 1))):
        malformed(
            f"The image record has format version {min(unknown)}, and this release reads 1 to {VERSION}. "
            "Install the same release of nemo-automodel-patch on both sides."
        )
    if rows.ndim != 2 or rows.shape[1] != COLUMNS:
        malformed(f"An image record must be shaped [images, {COLUMNS}], not {list(rows.shape)}.")
    try:
        is_text = rows[:, 0] == VERSION
        lines = rows[is_text, 1:].astype("<i8").tobytes().replace(b"\0", b"").splitlines()
        return _joined(map(_from_row, rows[~is_text].tolist()), list(map(json.loads, lines)))
    except (KeyError, TypeError, ValueError) as error:
        malformed(f"The image record is damaged: {error}.")


def _joined(images: Iterable[ImageRecord], more: list[dict[str, Any]]) -> Record:
    entries = list(map(from_fields, more))
    videos = [entry for entry in entries if isinstance(entry, VideoRecord)]
    return Record(images, videos, [entry for entry in entries if isinstance(entry, SoundRecord)])


def _compact(content: object) -> str:
    return json.dumps(content, separators=(",", ":"))


def _text_rows(entry: VideoRecord | SoundRecord) -> list[list[int]]:
    line = f"{_compact(to_fields(entry))}\n".encode()
    line += bytes(-len(line) % _TEXT_BYTES)
    return [[VERSION, *words] for words in struct.iter_unpack(f"<{COLUMNS - 1}q", line)]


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
        *(IMAGE_VERSION, image.index, *image.size, grid.tiles, grid.tokens, grid.height, grid.width),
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
