"""Seeded source images of the kinds that users bring."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

# (height, width) of common screens, cameras and documents.
COMMON_SIZES = [
    (224, 224), (336, 336), (448, 448), (512, 512), (768, 768), (1024, 1024), (2048, 2048), (240, 320), (480, 640),
    (640, 480), (600, 800), (768, 1024), (720, 1280), (768, 1366), (1080, 1920), (1920, 1080), (1440, 2560),
    (2160, 3840), (1200, 1600), (1536, 2048), (3024, 4032), (4032, 3024), (2532, 1170), (2200, 1700), (3508, 2480),
]  # fmt: skip


def photo(height, width, seed=0):
    """Smooth colour with grain."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 240, (6, 8, 3), dtype=np.uint8)).resize((width, height), Image.BILINEAR)
    return Image.fromarray(np.asarray(smooth) + random.integers(0, 16, (height, width, 3), dtype=np.uint8))


def page(height, width, words="The quick brown fox"):
    """Black text on white, whose sharp edges make a bicubic resize overshoot."""
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    for top in range(30, height, 14):
        draw.text((10, top), "jumps over the lazy dog " * 8, fill="black")
    draw.text((10, 10), words, fill="black")
    return image


def screen(words):
    """A 1080p screenshot."""
    return page(1080, 1920, words)


def phone_photo(seed=0):
    """A JPEG stored 640 wide and 480 high, to be shown turned by a quarter."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(photo(480, 640, seed), "JPEG", exif=exif)


def logo():
    """A PNG whose clear pixels are black."""
    image = Image.new("RGBA", (512, 512))
    ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill=(200, 30, 30, 255), outline=(0, 0, 200, 128), width=20)
    return encoded(image)


def awkward_files():
    """Files by name, in every mode and orientation that the generator treats specially."""
    small = photo(90, 130)
    files = {"phone.jpg": phone_photo(), "logo.png": logo(), "page.png": encoded(page(300, 500))}
    for orientation, kind in zip(range(2, 9), ("JPEG", "PNG", "WEBP", "TIFF", "PNG", "WEBP", "TIFF"), strict=True):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files[f"turned-{orientation}.{kind.lower()}"] = encoded(small, kind, exif=exif)
    gray = small.convert("L")
    return files | {
        "gray.jpg": encoded(gray, "JPEG"),
        "cmyk.jpg": encoded(small.convert("CMYK"), "JPEG"),
        "bilevel.bmp": encoded(small.convert("1"), "BMP"),
        "deep.png": encoded(Image.fromarray(np.asarray(gray).astype(np.uint16) * 3)),
        "gray-alpha.png": encoded(Image.merge("LA", (gray, gray))),
        "palette.gif": encoded(small.quantize(8), "GIF", transparency=2),
        "color-key.png": encoded(page(90, 130), transparency=(0, 0, 0)),
    }


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(content, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def url(height, width, seed=0):
    return data_url(encoded(photo(height, width, seed), "BMP"), "bmp")
