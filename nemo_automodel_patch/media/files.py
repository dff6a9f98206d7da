"""Finds the bytes of a source that is given as a path, a `data:` or `file:` URL, or bytes. Nothing is downloaded."""

import base64
import binascii
import errno
import importlib
import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from PIL import Image

from ..errors import redacted


def listed(sources: Iterable[Any]) -> list[Any]:
    """The sources as a list. Raises `ValueError` if a single source was passed in place of a list."""
    if isinstance(sources, Image.Image | bytes | str | os.PathLike):
        raise ValueError("images must be a list, even of one image, video or sound")
    return list(sources)


def is_inline(source: str) -> bool:
    return source[:5].lower() == "data:"


def is_remote(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://", "s3://", "gs://", "ftp://"))


def binary(source: Any, folder: Path, decoded: str) -> BinaryIO:
    """Opens a source as a binary file, so that no decoder takes its name for a pattern or an address."""
    place = locate(source, folder, decoded)
    return place if isinstance(place, io.BytesIO) else place.open("rb")


def require_extra(module: str, extra: str) -> Any:
    """Imports an optional decoder. Raises `ImportError`, which says to install `extra`, if it is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ImportError(f"this needs the module {module}: install {extra}") from None


def locate(source: bytes | str | os.PathLike[str], folder: Path, decoded: str) -> io.BytesIO | Path:
    """A source's path, or its bytes. Raises `ValueError` for anything else, and names `decoded` as an option."""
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
    path = folder / os.path.expanduser(source)
    # A URL of another scheme is taken for a path, and the error from opening that would quote it whole.
    if (shown := redacted(str(path))) != str(path) and not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown)
    return path


def _data(url: str) -> bytes:
    header, _, payload = url.partition(",")
    content = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    if not header.lower().endswith(";base64"):
        return content
    try:
        return base64.b64decode(content + b"==")  # surplus padding is ignored, and missing padding is common
    except binascii.Error as error:
        raise ValueError(f"its data URL is not valid base64: {error}") from None
