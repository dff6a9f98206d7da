"""Every stored form of a record: JSON, and rows of 50 int64 numbers. The oldest version that suffices is written.

1. Images, without `checksum`, `sealed`, `repaired` and the settings' `background`.
2. Images.
3. Entries of any kind, grouped by kind. Their order across kinds is not known.
4. Entries of any kind, in the prompt's order.

In rows, an image is one row of version 1 or 2, and any other entry a line of JSON in rows of version 3 or 4. The
first number of a row is its version, so rows of all versions can be concatenated.
"""

import dataclasses
import functools
import inspect
import json
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..core.causes import malformed
from ..media.entry import Entry
from ..media.image.modality import ImageRecord
from ..media.image.settings import Grid, ImageSettings
from ..media.measure import CHANNELS, SUMS
from ..media.registry import MODALITIES, modality_of
from ..media.settings import RESIZES

IMAGE_VERSION, GROUPED_VERSION, VERSION = 2, 3, 4
COLUMNS = 50

_WHOLE_SETTINGS = ("max_model_len", "min_num_patches", "max_num_patches", "patch_size", "tile_size", "max_tiles")
_FLAG_SETTINGS = ("dynamic", "thumbnail", "color_key")


def to_json(entries: Sequence[Entry], ordered: bool) -> str:
    """The entries as JSON. `ordered` says whether they stand in the prompt's order across kinds."""
    images = [_fields(entry) for entry in entries if isinstance(entry, ImageRecord)]
    if len(images) == len(entries):
        return _compact({"version": IMAGE_VERSION, "images": images})
    if ordered:
        return _compact({"version": VERSION, "entries": list(map(_tagged, entries))})
    groups = {f"{each.kind}s": [_tagged(entry) for entry in entries if entry.kind == each.kind] for each in MODALITIES}
    return _compact(
        {"version": GROUPED_VERSION, "images": images} | {k: v for k, v in groups.items() if v and k != "images"}
    )


def from_json(text: str | bytes) -> tuple[list[Entry], bool]:
    """The entries in JSON of any version, and whether they are ordered. Raises `ValueError` for anything else."""
    try:
        content = json.loads(text)
        version = content["version"]
        if version not in range(1, VERSION + 1):
            raise ValueError(f"its format version is {version!r}; this release reads 1 to {VERSION}")
        if version == VERSION:
            return list(map(_entry, content["entries"])), True
        images = [{"kind": "image", **fields} for fields in content.pop("images")]
        others = [fields for each in MODALITIES for fields in content.get(f"{each.kind}s", ())]
        return list(map(_entry, images + others)), not others
    except (KeyError, TypeError, ValueError) as error:
        why = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read the image record: {why}") from None


def to_rows(entry: Entry, ordered: bool) -> list[list[int]]:
    """One entry's rows of `COLUMNS` numbers."""
    if isinstance(entry, ImageRecord):
        return [_image_row(entry)]
    line = f"{_compact(_tagged(entry))}\n".encode()
    line += bytes(-len(line) % (8 * (COLUMNS - 1)))
    return [[VERSION if ordered else GROUPED_VERSION, *words] for words in struct.iter_unpack(f"<{COLUMNS - 1}q", line)]


def from_rows(rows: np.ndarray) -> tuple[list[Entry], bool]:
    """The entries in [rows, `COLUMNS`] of any versions, and whether they are ordered. May raise `AlignmentError`."""
    if rows.ndim == 2 and rows.size and (unknown := set(rows[:, 0].tolist()) - set(range(1, VERSION + 1))):
        malformed(
            f"The image record has format version {min(unknown)}, and this release reads 1 to {VERSION}. "
            "Install the same release of nemo-automodel-patch on both sides."
        )
    if rows.ndim != 2 or rows.shape[1] != COLUMNS:
        malformed(f"An image record must be shaped [images, {COLUMNS}], not {list(rows.shape)}.")
    entries, line = [], b""
    try:
        for row in rows.astype("<i8"):
            if row[0] <= IMAGE_VERSION:
                entries.append(_decoded(tuple(row.tolist())))
            elif (line := line + row[1:].tobytes().rstrip(b"\0")).endswith(b"\n"):
                entries.append(_decoded(line))
                line = b""
        if line:
            raise ValueError("its last entry is incomplete")
    except (KeyError, TypeError, ValueError) as error:
        malformed(f"The image record is damaged: {error}.")
    return entries, GROUPED_VERSION not in rows[:, 0]


@functools.lru_cache(maxsize=2**13)
def _decoded(stored: tuple[int, ...] | bytes) -> Entry:
    """An image's row or another entry's line. A step shows a process each one many times, and it is decoded once."""
    return _entry(json.loads(stored)) if isinstance(stored, bytes) else _image_in_row(stored)


def _compact(content: object) -> str:
    return json.dumps(content, separators=(",", ":"))


def _fields(entry: Entry) -> dict[str, Any]:
    """The entry as plain data, in the order of its constructor's arguments."""
    values = {name: getattr(entry, name) for name in _arguments(type(entry))}
    values["settings"] = {each.name: getattr(entry.settings, each.name) for each in dataclasses.fields(entry.settings)}
    values["settings"].pop("one_grid", None)  # an entry has its grid
    return values | ({"grid": entry.grid._asdict()} if isinstance(entry, ImageRecord) else {})


_arguments: Callable[[type], Iterable[str]] = functools.cache(lambda cls: inspect.signature(cls).parameters)


def _tagged(entry: Entry) -> dict[str, Any]:
    return {"kind": entry.kind, **_fields(entry)}


def _entry(tagged: dict[str, Any]) -> Entry:
    """The inverse of `_tagged`. Raises `KeyError`, `TypeError` or `ValueError` for other data."""
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in dict(tagged).items()}
    modality = modality_of(fields.pop("kind"))
    fields["settings"] = modality.settings_type(**fields["settings"])
    fields |= {name: fields.get(name) is True for name in ("captured", "sealed", "repaired")}
    if modality.entry_type is ImageRecord:
        fields["grid"] = Grid(**fields["grid"])
    return modality.entry_type(**fields)


def _image_row(image: ImageRecord) -> list[int]:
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


def _image_in_row(row: Sequence[Any]) -> ImageRecord:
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
