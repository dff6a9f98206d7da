"""Resizes a request's images once, before generation, to sizes that no processor will change."""

import math
from collections.abc import Iterable, Sequence

from PIL import Image

from ..core.images import Size
from ..errors import count
from ..media.files import listed
from ..media.image import sources
from ..media.image.geometry import RESERVED_TOKENS, dynamic_grid, plan
from ..media.image.settings import Grid, ImageSettings
from ..media.image.sources import Source
from ..media.settings import MERGE


def pin(images: Iterable[Source], settings: ImageSettings, text_tokens: int = 0) -> list[Image.Image]:
    """Returns upright, opaque RGB images at sizes that neither the generator nor the learner's processor changes.

    Args:
        images: all the images of one request.
        text_tokens: how much of the context to keep free, for the prompt and the response.

    Raises:
        ValueError: an image cannot be read, the settings have tiles, or the context is too short.
    """
    if not settings.dynamic:
        raise ValueError("only dynamic resolution can be pinned: tiles do not depend on the context")
    loaded = [sources.load(index, source, settings) for index, source in enumerate(listed(images))]
    grids = stable_grids([(picture.shape[0], picture.shape[1]) for picture in loaded], settings, text_tokens)
    return [
        Image.fromarray(picture).resize(grid.entry_size(settings)[::-1], Image.Resampling.BICUBIC)
        for picture, grid in zip(loaded, grids, strict=True)
    ]


def stable_grids(sizes: Sequence[Size], settings: ImageSettings, text_tokens: int = 0) -> list[Grid]:
    """Grids that no processor changes: each is even and within the limits, and together they fit the context."""
    room = settings.max_model_len - text_tokens - RESERVED_TOKENS
    smallest = [_smallest(size, settings) for size in sizes]
    if (needed := sum(grid.tokens for grid in smallest)) > room and sizes:
        raise ValueError(
            f"{count(len(sizes), 'image')} cannot be pinned in under {needed} tokens, and the context leaves "
            f"{max(room, 0)}; raise max_model_len to {settings.max_model_len + needed - room}"
        )
    # The generator may plan grids below the minimum, which it would enlarge on a second pass. Raising those
    # takes room from the others.
    held_back = 0
    while held_back < room:
        planned = plan(sizes, settings, text_tokens + held_back)
        grids = [
            grid if _within_limits(grid, settings) else floor for grid, floor in zip(planned, smallest, strict=True)
        ]
        if (excess := sum(grid.tokens for grid in grids) - room) <= 0:
            return grids
        held_back += excess
    return smallest


def _within_limits(grid: Grid, settings: ImageSettings) -> bool:
    most = max(settings.max_num_patches or math.inf, settings.min_num_patches)
    return settings.min_num_patches <= grid.height * grid.width <= most


def _smallest(size: Size, settings: ImageSettings) -> Grid:
    """The grid just above the minimum that is closest to the image in shape."""
    least = -(-settings.min_num_patches // MERGE**2)
    shapes = (dynamic_grid(MERGE * rows, MERGE * -(-least // rows)) for rows in range(1, least + 1))
    allowed = [grid for grid in shapes if _within_limits(grid, settings)]
    if not allowed:
        raise ValueError(f"no even grid has {settings.min_num_patches} to {settings.max_num_patches} patches")
    return min(allowed, key=lambda grid: abs(math.log(grid.height * size[1] / (grid.width * size[0]))))
