"""The generator's resize and normalisation, operation for operation, so that the result is equal bit for bit."""

import numpy as np
import torch
from torch import Tensor

from ..core.images import Size
from ..record.image_settings import Grid, ImageSettings
from ..record.video_settings import VideoSettings


def resized(picture: np.ndarray, grid: Grid, settings: ImageSettings) -> Tensor:
    """[tiles, 3, height, width] on the scale 0 to 255. In float32 the bicubic overshoot is kept."""
    source = torch.from_numpy(picture)[None].permute(0, 3, 1, 2)
    if settings.resize == "float32":
        source = source.float()
    whole = bicubic(source, (grid.height * settings.patch_size, grid.width * settings.patch_size))
    if settings.dynamic:
        return whole
    side = settings.tile_size
    tiles = whole[0].unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).flatten(0, 1)
    return torch.cat([tiles, bicubic(source, (side, side))]) if grid.tiles > len(tiles) else tiles


def normalise(tiles: Tensor, settings: ImageSettings | VideoSettings, out: Tensor | None = None) -> Tensor:
    """Float32 from what `resized` returns. The generator's two paths round differently, so both are kept."""
    out = torch.empty(tiles.shape, dtype=torch.float32, device=tiles.device) if out is None else out
    mean, std = (out.new_tensor(values).view(3, 1, 1) for values in (settings.mean, settings.std))
    out.copy_(tiles)
    if tiles.dtype == torch.uint8:
        return out.mul_(1 / 255 / std).add_(-mean / std)
    return out.div_(255.0).sub_(mean).div_(std)


def same_pixels(found: Tensor, wanted: Tensor, slack: float) -> bool:
    """Whether every value is float32 `wanted`'s, give or take `slack`, once that is rounded to `found`'s dtype."""
    if found.shape != wanted.shape or not found.is_floating_point():
        return False
    low, high = (wanted - slack).to(found), (wanted + slack).to(found)
    return bool(((low <= found) & (found <= high)).all())


def bicubic(source: Tensor, size: Size) -> Tensor:
    return torch.nn.functional.interpolate(source, size, mode="bicubic", antialias=True)
