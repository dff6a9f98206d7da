"""Makes vLLM give one grid for each size and token count, so that a learner can tell an image's grid from its ids.

Left alone, vLLM shrinks a nearly square image to 62x64 patches in one request and to 64x62 in another. Both are 992
tokens. Every way into an engine sizes images in its tiler's `compute_params`, before any cache holds them.
"""

import math
import sys
from dataclasses import replace
from types import ModuleType
from typing import Protocol

from PIL import Image

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...media.image.geometry import RESERVED_TOKENS, one_grid, plan
from ...media.image.settings import ImageSettings
from ...media.settings import MERGE
from .engine import MODULE, ONE_GRID, serves, tiler_of


class _Sized(Protocol):
    """The tiler's choice for one image."""

    media: Image.Image  # upright
    num_embeddings: int
    patch_size: tuple[int, int]  # despite its name, the grid's width and height


class Tiler(Protocol):
    """What we use of vLLM's `DynamicResolutionImageTiler`."""

    _patch_size: int
    _min_num_patches: int
    _max_num_patches: float  # infinite if there is no limit

    def compute_params(self, images: list[Image.Image], tokens: int, /) -> list[_Sized]: ...


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, required(module, "DynamicResolutionImageTiler"), "compute_params", _compute_params, "self")


def install_statement(module: ModuleType, edits: Edits) -> None:
    """Makes a server's list of models say whether its tiler is seen to give one grid."""

    async def show(call: Call) -> object:
        models, renderer = await call(), call["self"].renderer
        omni = sys.modules.get(MODULE)
        if omni is not None and serves(renderer, omni) and (tiler := tiler_of(renderer)) is not None:
            setattr(models.data[0], ONE_GRID, gives_one_grid(tiler, _with_limits_of(tiler, ImageSettings())))
        return models

    wrap(edits, required(module, "OpenAIServingModels"), "show_available_models", show, "self")


def _compute_params(call: Call) -> list[_Sized]:
    chosen: list[_Sized] = call()
    settings = _with_limits_of(call["self"], ImageSettings())
    for image in chosen:
        grid = one_grid((image.media.height, image.media.width), image.num_embeddings, settings)
        if grid is not None:
            image.patch_size = grid.width, grid.height
    return chosen


def _with_limits_of(tiler: Tiler, settings: ImageSettings) -> ImageSettings:
    most = 0 if tiler._max_num_patches == math.inf else int(tiler._max_num_patches)
    return replace(settings, patch_size=tiler._patch_size, min_num_patches=tiler._min_num_patches, max_num_patches=most)


def gives_one_grid(tiler: Tiler, settings: ImageSettings) -> bool:
    """Whether an engine's tiler is seen to choose as `one_grid` does with these settings. No pixels are made.

    It shrinks one square step by step. On the way the square passes an odd side, where stock vLLM has two grids.
    """
    if _with_limits_of(tiler, settings) != settings:
        return False
    side = math.isqrt(settings.min_num_patches) + 6  # in patches
    square = Image.new("1", (side * settings.patch_size,) * 2)
    moved = False
    for tokens in range(settings.min_num_patches // MERGE**2, side**2 // MERGE**2):
        short = replace(settings, max_model_len=tokens + RESERVED_TOKENS)
        try:
            (stock,) = plan([square.size], replace(short, one_grid=False))
        except ValueError:  # vLLM refuses this one
            continue
        (seen,) = tiler.compute_params([square], tokens)
        wanted = one_grid(square.size, stock.tokens, settings)
        if wanted is None or seen.patch_size != (wanted.width, wanted.height):
            return False
        moved |= wanted != stock
    return moved
