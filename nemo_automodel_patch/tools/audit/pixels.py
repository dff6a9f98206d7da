"""Finds what an image loses on its way to 8-bit RGB: a drawing in its alpha channel, or values beyond 255."""

import numpy as np
from PIL import Image, ImageChops

from ...media.image import sources

_PATCH = 16  # pixels
_FLAT, _VISIBLE = 4, 32  # contrasts within a patch, of 255
_ERASED, _PARTLY_ERASED = 2 / 3, 1 / 4  # shares of the patches that show something

Loss = tuple[str, str]  # a finding's code and detail


def conversion(image: Image.Image, background: tuple[int, ...] | None) -> tuple[bool, Loss | None]:
    """Returns whether compositing over `background` changes a pixel, and what is lost. None drops the alpha."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.nan_to_num(np.asarray(image))
        low, high, contrast = values.min(), values.max(), _contrast(values)
        if image.mode == "F" or low < 0 or high > 255:
            cause = f"its values reach from {low:g} to {high:g}, and become whole numbers from 0 to 255 unscaled"
            return False, _loss(contrast > contrast.max() / 8, values.clip(0, 255), cause)
    if image.mode != "P" and not sources.has_transparency(image, color_key=True):
        return False, None
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = layer.getchannel("A")
    if (opacity := np.asarray(alpha)).min() == 255:  # most screenshots and renders
        return False, None
    edges, grey = _contrast(opacity), layer.convert("L")  # in colour, this would take as long as decoding
    drawn = edges >= max(_VISIBLE, edges.max() / 3)  # a soft shadow is no drawing
    if background is None or not sources.has_transparency(image, color_key=True):  # vLLM overlooks a palette's alpha
        return False, _loss(drawn, np.asarray(grey), "its transparency is dropped for both sides")
    seen = Image.new("L", image.size, Image.new("RGB", (1, 1), background).convert("L").getpixel((0, 0)))
    seen.paste(grey, mask=alpha)
    differs = np.asarray(ImageChops.difference(seen, grey)).max() > 1  # more than rounding
    differs = differs or sources.opaque(image, True, background).tobytes() != image.convert("RGB").tobytes()
    return bool(differs), _loss(drawn, np.asarray(seen), "it is drawn in the colour of the background")


def _loss(drawn: np.ndarray, seen: np.ndarray, cause: str) -> Loss | None:
    """Compares the patches in which something is `drawn` with the grey levels that the model is given."""
    kept = _contrast(seen)
    share = np.sum(drawn & (kept < _FLAT)) / max(np.sum(drawn | (kept >= _VISIBLE)), 1)
    code = "erased" if share >= _ERASED else "partly-erased"
    return (code, f"{cause}, so {share:.0%} of what it shows turns blank") if share >= _PARTLY_ERASED else None


def _contrast(values: np.ndarray) -> np.ndarray:
    """Returns the range of the values in each patch."""
    values = np.pad(values, [(0, -side % _PATCH) for side in values.shape], mode="edge")
    strips, starts = values.reshape(-1, _PATCH, values.shape[1]), np.arange(0, values.shape[1], _PATCH)
    return np.maximum.reduceat(strips.max(1), starts, 1) - np.minimum.reduceat(strips.min(1), starts, 1).astype(float)
