"""Opens source images, and makes them upright and opaque as the generator does. Nothing is ever downloaded."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..files import locate
from .settings import WHITE, ImageSettings

Source = Image.Image | bytes | str | os.PathLike[str]  # a string is a path, or a data: or file: URL

ORIENTATION = 0x0112  # the EXIF tag
# Pillow's readers raise all of these on damaged files.
UNREADABLE = (OSError, SyntaxError, ValueError, RuntimeError, EOFError, Image.DecompressionBombError)


@contextlib.contextmanager
def opened(source: Source, folder: Path = Path()) -> Iterator[Image.Image]:
    """Opens a source as a PIL image, reading only its header. Relative paths start from `folder`."""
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


def load(index: int, source: Source, settings: ImageSettings) -> np.ndarray:
    """Decodes image `index` as the generator does, to uint8 [height, width, 3]. Raises `ValueError` if it cannot."""
    try:
        with opened(source) as image:
            return np.array(opaque(upright(image), settings.color_key, settings.background))
    except UNREADABLE as error:
        raise ValueError(f"image {index} cannot be read: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    """The image, turned as its EXIF orientation says."""
    image.load()  # a PNG may keep its EXIF after the pixels, and a TIFF turns itself as it loads
    with contextlib.suppress(Exception):  # the generator, too, takes any damaged EXIF as none
        if image.getexif().get(ORIENTATION, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def has_transparency(image: Image.Image, color_key: bool) -> bool:
    """Whether the image may have clear pixels. An RGB file's transparent colour counts with `color_key`."""
    if image.mode == "RGB" and not color_key:
        return False
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def opaque(image: Image.Image, color_key: bool, background: tuple[int, ...] = WHITE) -> Image.Image:
    """The image in RGB, with whatever is transparent laid over the background."""
    if not has_transparency(image, color_key):
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    flat = Image.new("RGB", layer.size, background)
    flat.paste(layer, mask=layer.getchannel("A"))
    return flat


def as_vllm_takes(image: Image.Image) -> Image.Image:
    """The upright, opaque picture: the image itself if there is nothing to do, or else one without metadata."""
    picture = opaque(upright(image), color_key=False)
    if picture is image and "transparency" not in image.info:
        return image
    return Image.fromarray(np.asarray(picture))


def shows_as_stored(picture: Image.Image, image: Image.Image) -> bool:
    """Whether the generator's `picture` of an image is what a loader gets that ignores EXIF and transparency."""
    return picture is image or (picture.size == image.size and picture.tobytes() == image.convert("RGB").tobytes())


def digest(picture: np.ndarray) -> str:
    """16 hexadecimal digits of a hash of the decoded pixels, so that the file's format and metadata do not matter."""
    hashed = hashlib.sha256("{}x{}".format(*picture.shape).encode())
    hashed.update(np.ascontiguousarray(picture).data)
    return hashed.hexdigest()[:16]
