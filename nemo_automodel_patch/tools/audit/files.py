"""Finds or fetches a row's media files, and decodes an image to learn what each side will make of it."""

import contextlib
import errno
import os
import time
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from ... import web
from ...core.images import Size
from ...errors import redacted
from ...media.files import is_inline, is_remote, locate
from ...media.image import sources
from ...media.image.settings import WHITE
from . import pixels
from .columns import Source

MAX_DOWNLOAD = 2**30  # bytes
TIMEOUT = 30  # seconds that a server may stay silent
MAX_PIXELS = 178_956_970  # the generator's default limit, at which Pillow refuses to open an image
_SLOWEST = 2**14  # bytes a second

Image.preinit()  # the common formats are then tried first


class BadFile(ValueError):
    """A file that cannot be used, with the finding's `code`. Any other `ValueError` means "unreadable"."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class Files(NamedTuple):
    """Where a dataset's media are. `roots` are the folders that a relative path may start from, in order."""

    roots: tuple[Path, ...]
    offline: bool = False

    def locate(self, source: Source) -> Source:
        """Makes a path absolute, and returns any other source as it is. Raises if there is no such file."""
        if isinstance(source, bytes) or is_inline(source) or is_remote(source):
            return source
        name = str(locate(source, Path(), "a file")) if source[:5].lower() == "file:" else source
        name = os.path.expanduser(os.fsdecode(name.encode(errors="surrogateescape")))  # UTF-8, whatever the locale
        for root in self.roots:
            path = os.path.join(root, name)
            if os.path.isfile(path):
                return path
            if os.path.exists(path):  # opening a FIFO would wait for a writer
                raise ValueError("it is not a regular file, but a folder, a pipe or a device")
        # The two spellings look alike, and the trainer would not find the file either.
        spellings = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
        if any(os.path.exists(os.path.join(root, each)) for root in self.roots for each in spellings):
            raise ValueError("the file's name spells its accents in another Unicode form (NFC or NFD)")
        raise FileNotFoundError("no such file" if os.path.isabs(name) else f"no such file under {self.roots[0]}")

    def has(self, source: Source) -> bool:
        try:
            return bool(self.locate(source))
        except (OSError, ValueError):
            return False

    def content(self, source: Source) -> Source:
        """Like `locate`, but downloads a URL. The code "remote" means that its file may still be sound."""
        if isinstance(source, bytes) or not is_remote(source):
            return self.locate(source)
        if self.offline:
            raise BadFile("remote", "it is a remote URL, and --offline fetches nothing")
        if not source.lower().startswith("http"):
            raise BadFile("remote", "only http and https URLs are fetched")
        try:
            with web.request(source, TIMEOUT) as response:
                if not response.ok:
                    failure = ValueError if response.status_code in (404, 410) else OSError
                    raise failure(f"the server answered {response.status_code} {response.reason}")
                return _received(response.raw)
        except OSError as error:
            raise BadFile("remote", f"it could not be fetched: {error}") from None


def _received(response: Any) -> bytes:
    """Returns a response's body. Raises `OSError` if it is too long, or its server never falls silent but trickles."""
    content, start = bytearray(), time.monotonic()
    while more := response.read1(2**20, decode_content=True):
        content += more
        if len(content) > MAX_DOWNLOAD:
            raise OSError(f"it has more than {MAX_DOWNLOAD:,} bytes")
        if time.monotonic() - start > TIMEOUT + len(content) / _SLOWEST:
            raise TimeoutError(f"it sent only {len(content):,} bytes in {time.monotonic() - start:.0f} s")
    return bytes(content)


def label(source: Source) -> str:
    """Returns a short name for a source, to show in a finding."""
    if isinstance(source, bytes):
        return f"{len(source):,} embedded bytes"
    if is_inline(source):
        return "a data URL"
    name = redacted(source)
    return name if len(name) <= 200 else f"{name[:100]}...{name[-97:]}"


class ImageHeader(NamedTuple):
    stored_size: Size
    orientation: int  # as the generator applies it: 1 is upright, and 5 to 8 exchange height and width
    transparent: bool  # whether laying it over the background changes a pixel
    damaged_exif: bool  # whether the generator's attempt to turn it fails, which the generator ignores
    lost: pixels.Loss | None

    @property
    def size(self) -> Size:
        """The (height, width) after the EXIF orientation is applied, as the generator sees it."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


def read_header(source: Source, files: Files, background: tuple[int, ...] | None = WHITE) -> ImageHeader:
    """Decodes and describes an image, or raises `ValueError`. Without a `background`, transparency is dropped."""
    with opened_image(source, files) as image:
        width, height = image.size
        # A JPEG that is decoded at an eighth of its size still has every byte read and checked.
        is_reduced = image.draft(None, (1, 1))
        image.load()  # a PNG may keep its EXIF after the pixels, and a TIFF turns itself as it loads
        size = (height, width) if is_reduced else (image.height, image.width)
        orientation = _orientation(image)
        transparent, lost = pixels.conversion(image, background)
        return ImageHeader(size, orientation or 1, transparent, orientation is None, lost)


@contextlib.contextmanager
def opened_image(source: Source, files: Files) -> Iterator[Image.Image]:
    """Yields the undecoded image. Any error that a bad file causes within the block becomes a `ValueError`."""
    with as_bad_file(), warnings.catch_warnings(action="ignore"):
        try:
            with sources.opened(files.content(source)) as image:
                yield image
        except Image.DecompressionBombError:
            raise BadFile("oversized", f"it has more than {MAX_PIXELS:,} pixels, which the generator refuses") from None


@contextlib.contextmanager
def as_bad_file() -> Iterator[None]:
    """Turns a decoder's error of any type into a `ValueError`, unless memory or the decoder itself is missing."""
    try:
        yield
    except (MemoryError, ImportError, ValueError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOMEM or "out of memory" in str(error):
            raise MemoryError from error
        raise ValueError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error


def _orientation(image: Image.Image) -> int | None:
    """Returns the EXIF orientation, or None if `ImageOps.exif_transpose` fails to read or rewrite the block."""
    try:
        if "exif" in image.info:
            Image.Exif().load(image.info["exif"])  # a JPEG has read it once already, and hides that it failed
        orientation = image.getexif().get(sources.ORIENTATION, 1)
        if orientation not in range(2, 9):
            return 1
        ImageOps.exif_transpose(image)
        return int(orientation)
    except MemoryError:
        raise
    except Exception:  # the generator, too, catches every error here
        return None
