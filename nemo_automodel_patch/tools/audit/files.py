"""Finds or fetches a row's media files, and reads an image's size, orientation and transparency from its header."""

import contextlib
import errno
import functools
import os
import struct
import time
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageChops

from ... import web
from ...core.images import Size
from ...errors import redacted
from ...media.files import is_inline, is_remote
from ...media.image import sources
from ...media.image.settings import WHITE
from .columns import Source

MAX_DOWNLOAD = 2**30  # bytes
TIMEOUT = 30  # seconds that a server may stay silent
MAX_PIXELS = 178_956_970  # the generator's default limit, and Pillow's
_SLOWEST = 2**14  # bytes a second
_FIRST_BYTES = 2**18  # of a URL; nearly every JPEG's header ends within them

Colour = tuple[int, ...]


class NotFetched(ValueError):
    """A URL could not be downloaded."""


class Files(NamedTuple):
    """Where a dataset's media are. `roots` are the folders that a relative path may start from, in order."""

    roots: tuple[Path, ...]
    offline: bool = False

    def locate(self, source: Source) -> Source:
        """Makes a path absolute, and returns any other source as it is. Raises if there is no such file."""
        if isinstance(source, bytes) or is_inline(source) or is_remote(source):
            return source
        if source[:5].lower() == "file:":
            return source
        name = os.path.expanduser(os.fsdecode(source.encode(errors="surrogateescape")))  # UTF-8, whatever the locale
        for root in self.roots:
            path = os.path.join(root, name)
            if os.path.exists(path):
                return path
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

    def content(self, source: Source, first: int | None = None) -> Source:
        """Like `locate`, but downloads a URL, or only its `first` bytes. Raises `NotFetched` if that fails."""
        if isinstance(source, bytes) or not is_remote(source):
            return self.locate(source)
        if self.offline:
            raise NotFetched("it is a remote URL, and --offline fetches nothing")
        if not source.lower().startswith("http"):
            raise NotFetched("only http and https URLs are fetched")
        try:
            with web.request(source, TIMEOUT) as response:
                if not response.ok:
                    raise OSError(f"the server answered {response.status_code} {response.reason}")
                content = _received(response.raw, first or MAX_DOWNLOAD + 1)
        except OSError as error:
            raise NotFetched(f"it could not be fetched: {error}") from None
        if len(content) > MAX_DOWNLOAD:
            raise NotFetched(f"it has more than {MAX_DOWNLOAD:,} bytes")
        return content


def _received(response: Any, most: int) -> bytes:
    """Up to `most` bytes of a response. Raises `TimeoutError` for a server that never falls silent, but trickles."""
    content, start = bytearray(), time.monotonic()
    while len(content) < most and (more := response.read1(min(most - len(content), 2**20), decode_content=True)):
        content += more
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
    damaged_exif: bool = False  # whether the generator's attempt to turn it fails, which the generator ignores

    @property
    def size(self) -> Size:
        """The (height, width) after the EXIF orientation is applied, as the generator sees it."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


class Oversized(ValueError):
    """An image has more pixels than the generator accepts."""


def read_header(source: Source, files: Files, background: Colour | None = WHITE) -> ImageHeader:
    """Reads one image's header. Without a `background`, transparency is not looked for.

    Raises:
        ValueError: it cannot be read. `Oversized` and `NotFetched` are two of the reasons.
    """
    is_embedded = isinstance(source, bytes) or is_inline(source)
    return (_read if is_embedded else _read_named)(source, files, background)


def decode(source: Source, files: Files, background: Colour) -> bool:
    """Decodes a whole image, and returns whether all that it shows is in its transparency. Raises as `read_header`."""
    with opened_image(source, files) as image:
        image.load()
        if not sources.has_transparency(image, color_key=True):
            return False
        return bool(image.convert("RGB").getcolors(1) and not sources.opaque(image, True, background).getcolors(1))


@contextlib.contextmanager
def opened_image(source: Source, files: Files) -> Iterator[Image.Image]:
    """Yields the undecoded image. Any error that a bad file causes within the block becomes a `ValueError`."""
    with as_bad_file(), warnings.catch_warnings(action="ignore"):
        try:
            with sources.opened(files.content(source)) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            raise Oversized(f"it has more than {MAX_PIXELS:,} pixels, which the generator refuses") from None


def finding_code(error: ValueError) -> str:
    """Returns the finding's code for a file that could not be read."""
    if isinstance(error, Oversized):
        return "oversized"
    return "remote" if isinstance(error, NotFetched) else "unreadable"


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


def _read(source: Source, files: Files, background: Colour | None) -> ImageHeader:
    if isinstance(source, str) and is_remote(source):
        start = files.content(source, _FIRST_BYTES)
        if len(start) < _FIRST_BYTES:
            return _read(start, files, background)
        if start[:2] == b"\xff\xd8":  # other formats may keep their metadata at the end
            with contextlib.suppress(ValueError):
                return _read(start, files, background)
    with opened_image(source, files) as image:
        if _metadata_follows_pixels(image) or (image.format == "TIFF" and _orientation(image) != 1):
            image.load()  # a TIFF turns itself as it loads, for the learner too
        orientation = _orientation(image)
        transparent = background is not None and _shows_through(image, background)
        return ImageHeader((image.height, image.width), orientation or 1, transparent, damaged_exif=orientation is None)


_read_named = functools.lru_cache(maxsize=4096)(_read)  # a dump names each image once for every rollout


def _orientation(image: Image.Image) -> int | None:
    """Returns the EXIF orientation, or None if `ImageOps.exif_transpose` would fail to read or rewrite the block."""
    try:
        if "exif" in image.info:
            Image.Exif().load(image.info["exif"])  # a JPEG has read it once already, and hides that it failed
        # A PNG's own method decodes the whole image first.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        orientation = exif.get(sources.ORIENTATION, 1)
        if orientation not in range(2, 9):
            return 1
        if "exif" in image.info or "Raw profile type exif" in image.info:
            del exif[sources.ORIENTATION]
            exif.tobytes()
        return int(orientation)
    except MemoryError:
        raise
    except Exception:  # the generator, too, catches every error here
        return None


def _metadata_follows_pixels(image: Any) -> bool:
    """True if a PNG has EXIF or XMP chunks after its pixels, or is cut short. Either way it must be decoded."""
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


def _shows_through(image: Image.Image, background: Colour) -> bool:
    if not sources.has_transparency(image, color_key=True):
        return False
    if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255:  # most screenshots and renders
        return False
    return ImageChops.difference(sources.opaque(image, True, background), image.convert("RGB")).getbbox() is not None
