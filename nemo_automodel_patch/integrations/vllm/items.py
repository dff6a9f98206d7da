"""Reads one processed image from the fields that vLLM sends to its engine."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...record.image_settings import Grid, ImageSettings
from ...record.measure import Measurement
from ...record.record import ImageRecord
from ...rollout import sources
from ...rollout.geometry import dynamic_grid, plan
from ...rollout.pixels import normalise

PIXELS = "pixel_values_flat"
RAW_PIXELS = "pixel_values_raw"  # with `device_resize`, the pixels are made on the GPU, out of our sight


def read_item(
    index: int, fields: Mapping[str, Any], settings: ImageSettings, picture: np.ndarray | None
) -> tuple[ImageRecord, Tensor | None]:
    """The item's record, and its normalised [tiles, 3, height, width] if it holds them. `picture` is its source."""
    tiles = fields.get(PIXELS)
    if settings.dynamic:
        patch = settings.patch_size
        height, width = map(int, fields["imgs_sizes"])
        grid = dynamic_grid(height // patch, width // patch)
    elif picture is None:
        raise ValueError(f"image {index} is tiled, and how its tiles are arranged can only be told from its source")
    else:
        (grid,) = plan([picture.shape[:2]], settings)
        if len(fields[PIXELS]) != grid.tiles:
            raise ValueError(f"image {index} has {len(fields[PIXELS])} tiles, but the settings give it {grid.tiles}")

    in_bytes = tiles is None or tiles.dtype == torch.uint8
    settings = dataclasses.replace(settings, resize="uint8" if in_bytes else "float32")
    source = None if picture is None else sources.digest(picture)
    if tiles is None:
        return ImageRecord(index, source, grid, settings, None, True), None
    tiles = read_pixels(fields, grid, settings).float()
    found = Measurement.of(tiles)
    return ImageRecord(index, source, grid, settings, found.fingerprint, True, found.checksum), tiles


def read_pixels(fields: Mapping[str, Any], grid: Grid, settings: ImageSettings) -> Tensor:
    """[tiles, 3, height, width], normalised. Pixels that vLLM has normalised itself keep their dtype."""
    tiles, patch = fields[PIXELS], settings.patch_size
    if settings.dynamic and tiles.dim() == 2:  # one row for each patch
        tiles = tiles.reshape(grid.height, grid.width, 3, patch, patch).permute(2, 0, 3, 1, 4)
    tiles = tiles.reshape(grid.tiles, 3, *grid.entry_size(settings))
    return normalise(tiles, settings) if tiles.dtype == torch.uint8 else tiles
