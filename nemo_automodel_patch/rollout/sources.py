"""Opens source images, and makes them upright and opaque as the generator does. Nothing is ever downloaded."""

import base64
import binascii
import contextlib
import hashlib
import importlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import Image, ImageOps

from ..record.image_settings import WHITE, ImageSettings

Source = Image.Image | bytes | str | os.PathLike[str]  # a string is a path, or a data: or file: URL

ORIENTATION = 0x0112  # the EXIF tag
# Pillow's readers raise all of these on damaged files.
UNREADABLE = (OSError, SyntaxError, ValueError, RuntimeError, EOFError, Image.DecompressionBombError)


@contextlib.contextmanager
def opened(source: Source, folder: Path = Path()) -> Iterator[Image.Image]:
    """The image, with only its header read if it was not open already. Relative paths start from `folder`."""
    if isinstance(source, Image.Image):
        yield source
        return
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # opening EPS runs a program
    try:
        image = Image.open(locate(source, folder, "a PIL image"), formats=formats)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not in an image format that Pillow reads") from None
    with image:
        yield image


def listed(sources: Iterable[Any]) -> list[Any]:
    if isinstance(sources, Image.Image | bytes | str | os.PathLike):
        raise ValueError("images must be a list, even of one image, video or sound")
    return list(sources)


def load(index: int, source: Source, settings: ImageSettings) -> np.ndarray:
    """The picture that the generator resizes: uint8 [height, width, 3]."""
    try:
        with opened(source) as image:
            return np.array(opaque(upright(image), settings.color_key, settings.background))
    except UNREADABLE as error:
        raise ValueError(f"image {index} cannot be read: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    image.load()  # a PNG may keep its EXIF after the pixels, and a TIFF turns itself as it loads
    with contextlib.suppress(Exception):  # the generator, too, takes any damaged EXIF as none
        if image.getexif().get(ORIENTATION, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def has_transparency(image: Image.Image, color_key: bool) -> bool:
    if image.mode == "RGB" and not color_key:
        return False
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def opaque(image: Image.Image, color_key: bool, background: tuple[int, ...] = WHITE) -> Image.Image:
    """RGB, with whatever is transparent laid over the background."""
    if not has_transparency(image, color_key):
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    flat = Image.new("RGB", layer.size, background)
    flat.paste(layer, mask=layer.getchannel("A"))
    return flat


def digest(picture: np.ndarray) -> str:
    """Names a picture by its decoded pixels, so that neither its file format nor its metadata matter."""
    hashed = hashlib.sha256("{}x{}".format(*picture.shape).encode())
    hashed.update(np.ascontiguousarray(picture).data)
    return hashed.hexdigest()[:16]


def is_inline(source: str) -> bool:
    return source[:5].lower() == "data:"


def is_remote(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://", "s3://", "gs://", "ftp://"))


def binary(source: Any, folder: Path, decoded: str) -> BinaryIO:
    """The file, opened, so that no decoder takes its name for a pattern or an address."""
    place = locate(source, folder, decoded)
    return place if isinstance(place, io.BytesIO) else place.open("rb")


def require_extra(module: str, extra: str) -> Any:
    """Imports an optional decoder."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ImportError(f"this needs the module {module}: install {extra}") from None


def locate(source: bytes | str | os.PathLike[str], folder: Path, decoded: str) -> io.BytesIO | Path:
    """Where a file's bytes are. `decoded` names the form that the caller takes besides, for the error."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"it is a {type(source).__name__}; pass {decoded}, a path, a data URL or a file's bytes")
    if isinstance(source, str):
        if is_inline(source):
            return io.BytesIO(_data(source))
        if source[:5].lower() == "file:":
            source = url2pathname(urlsplit(source).path)
        elif is_remote(source):
            raise ValueError("it is a remote URL, and nothing is downloaded")
        if sys.getfilesystemencoding() == "ascii":  # names on disk are UTF-8 even where the locale is not
            source = os.fsdecode(source.encode(errors="surrogateescape"))
    return folder / os.path.expanduser(source)


def _data(url: str) -> bytes:
    header, _, payload = url.partition(",")
    content = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    if not header.lower().endswith(";base64"):
        return content
    try:
        return base64.b64decode(content + b"==")  # surplus padding is ignored, and missing padding is common
    except binascii.Error as error:
        raise ValueError(f"its data URL is not valid base64: {error}") from None
