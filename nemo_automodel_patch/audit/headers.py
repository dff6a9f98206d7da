"""What the audit needs to know of an image, from its header wherever that is enough."""

import contextlib
import functools
import struct
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageChops

from ..core.images import Size
from ..rollout import sources

MAX_PIXELS = 178_956_970  # the generator's default limit, and Pillow's


class Header(NamedTuple):
    stored_size: Size
    orientation: int  # from EXIF: 1 is upright, and 5 to 8 exchange height and width
    transparent: bool  # whether laying it over white changes a pixel

    @property
    def size(self) -> Size:
        """Upright, as the generator sees it."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


class Oversized(ValueError):
    pass


def read(source: str, folder: Path) -> Header:
    """Raises one of `sources.UNREADABLE`."""
    return _read(source, folder) if sources.is_inline(source) else _read_file(source, folder)


@contextlib.contextmanager
def opened(source: str, folder: Path) -> Iterator[Image.Image]:
    """A relative path starts from the dataset's folder or, if nothing is there, from the working one."""
    if not sources.is_inline(source) and not (folder / source).exists() and Path(source).exists():
        folder = Path()
    try:
        with warnings.catch_warnings(action="ignore"), sources.opened(source, folder) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Oversized(f"it has more than {MAX_PIXELS:,} pixels, which the generator refuses") from None
    except FileNotFoundError:
        # The two spellings look alike, and the trainer would not find the file either.
        if any((folder / unicodedata.normalize(form, source)).exists() for form in ("NFC", "NFD")):
            raise ValueError("the file's name spells its accents in another Unicode form (NFC or NFD)") from None
        raise


def _read(source: str, folder: Path) -> Header:
    with opened(source, folder) as image:
        if _metadata_follows_pixels(image) or (image.format == "TIFF" and _orientation(image) != 1):
            image.load()  # a TIFF turns itself as it loads, for the learner too
        transparent = sources.has_transparency(image, color_key=True) and _shows_through(image)
        return Header((image.height, image.width), _orientation(image), transparent)


_read_file = functools.lru_cache(maxsize=4096)(_read)  # a dump names each image once for every rollout


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # as in `sources.upright`
        # A PNG's own method decodes the whole image first.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        if (orientation := exif.get(sources.ORIENTATION, 1)) in range(2, 9):
            return int(orientation)
    return 1


def _metadata_follows_pixels(image: Any) -> bool:
    """Hops over a PNG's chunks. Also true of one that is cut short, so that decoding it tells."""
    if image.format != "PNG":
        return False
    position, past_pixels = 8, False
    while image.fp.seek(position) and len(start := image.fp.read(8)) == 8:
        length, kind = struct.unpack(">I4s", start)
        if kind == b"IEND":
            return False
        if past_pixels and kind in (b"eXIf", b"iTXt", b"tEXt", b"zTXt"):
            label = image.fp.read(32).lower()
            if kind == b"eXIf" or b"exif" in label or b"xmp" in label:
                return True
        past_pixels |= kind == b"IDAT"
        position += length + 12
    return True


def _shows_through(image: Image.Image) -> bool:
    return ImageChops.difference(sources.opaque(image, color_key=True), image.convert("RGB")).getbbox() is not None
