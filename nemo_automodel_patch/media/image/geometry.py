"""Computes the sizes that the generator gives to images, from plain numbers.

Floating-point expressions keep the generator's order of operations: a last-bit difference can move a floor.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from ...core.images import Size
from ..settings import MERGE
from .settings import Grid, ImageSettings

RESERVED_TOKENS = 4  # of the context, which the generator never gives to images
ROUNDS = 10
_UNLIMITED = 2**40


def plan(sizes_hw: Iterable[Sequence[int]], settings: ImageSettings, text_tokens: int = 0) -> list[Grid]:
    """The grid that the generator gives each image of a request that misses its cache.

    Args:
        sizes_hw: each image's upright (height, width) in pixels.
        text_tokens: how much of the context the generator holds back for the text.

    Raises:
        ValueError: the generator refuses this request.
    """
    sizes = [_size(index, size) for index, size in enumerate(sizes_hw)]
    if not settings.dynamic:
        return [_tiled(size, settings) for size in sizes]

    least = settings.min_num_patches
    shared = shared_budget(len(sizes), settings, text_tokens)
    budgets = [_clamped(shared, settings)] * len(sizes)
    for _ in range(ROUNDS):
        grids = [_fitted(size, budget, settings) for size, budget in zip(sizes, budgets, strict=True)]
        areas = [grid.height * grid.width for grid in grids]
        if (total := sum(areas)) <= shared:
            if settings.one_grid:
                return [one_grid(size, grid.tokens, settings) or grid for size, grid in zip(sizes, grids, strict=True)]
            return grids
        shares = [max(least, int(area * (shared / total))) for area in areas]
        budgets = shares if any(map(operator.lt, shares, budgets)) else [least] * len(sizes)
    raise ValueError(f"these images need at least {total} patches, and the generator's context leaves them {shared}")


def plan_unshared(sizes_hw: Sequence[Size], settings: ImageSettings) -> list[Grid]:
    """The grids that the checkpoint's own processor chooses. It gives every image the whole budget."""
    if not settings.dynamic:
        return plan(sizes_hw, settings)
    budget = _clamped(shared_budget(len(sizes_hw), settings), settings)
    return [_fitted(size, budget, settings) for size in sizes_hw]


def shared_budget(images: int, settings: ImageSettings, text_tokens: int = 0) -> int:
    """How many patches a request's images may have together."""
    return max(MERGE**2 * (settings.max_model_len - text_tokens - RESERVED_TOKENS), images * settings.min_num_patches)


def candidates(size: Size, tokens: int, settings: ImageSettings) -> list[Grid]:
    """Every grid of `tokens` tokens that the generator could have given this image, in any request.

    Neither the context nor the other images narrow it down, because the size may come from the generator's cache.
    With `settings.one_grid` there is at most one.
    """
    if not settings.one_grid:
        return reachable(size, settings, tokens, tokens)
    grid = one_grid(size, tokens, settings)
    return [] if grid is None else [grid]


def one_grid(size: Size, tokens: int, settings: ImageSettings) -> Grid | None:
    """The grid that a patched generator gives an upright image in `tokens` tokens, or None if no request does that.

    An image that no context has shrunk keeps its grid. Otherwise the closest in shape wins, and then the wider.

    The generator and the learner both call this, so they must agree on what it reads: `dynamic`, `patch_size`,
    `min_num_patches` and `max_num_patches` (for tiles, the tile settings). It does not depend on `max_model_len`.
    """
    if settings.dynamic:
        budget = _clamped(_UNLIMITED, settings)
        sides = _fit(_scaled(size, budget, settings.patch_size), budget, settings.min_num_patches)
        if sides is not None and dynamic_grid(*sides).tokens == tokens > 0:
            return dynamic_grid(*sides)

    def distortion(grid: Grid) -> tuple[Fraction, int]:
        stretch = Fraction(grid.height * size[1], grid.width * size[0])  # exact, so every machine breaks ties alike
        return max(stretch, 1 / stretch), grid.height

    return min(reachable(size, settings, tokens, tokens), key=distortion, default=None)


def reachable(size: Size, settings: ImageSettings, fewest: int = 1, most: int = _UNLIMITED) -> list[Grid]:
    """Every grid of `fewest` to `most` tokens that the generator gives this image under some budget of patches."""
    grids = _by_budget(size, settings, fewest, most) if settings.dynamic else [_tiled(size, settings)]
    return sorted({grid for grid in grids if max(fewest, 1) <= grid.tokens <= most})


def _by_budget(size: Size, settings: ImageSettings, fewest: int, most: int) -> Iterator[Grid]:
    """Bisects the budgets. Each choice is monotonic in the budget, given the choices before it, so where two
    budgets lead to the same choices, so does every budget between them."""
    least = settings.min_num_patches

    def choices(budget: int) -> tuple[Size, bool, Size | None]:
        scaled = _scaled(size, budget, settings.patch_size)
        return scaled, budget > least, _fit(scaled, budget, least)

    top = _clamped(_UNLIMITED, settings)
    spans = [(least, choices(least), top, choices(top))]
    while spans:
        low, at_low, high, at_high = spans.pop()
        # Making a side even moves it by one patch at most, and only an image below the minimum grows further.
        too_large = math.prod(max(side - 1, 0) for side in at_low[0]) > most * MERGE**2
        too_small = math.prod(at_low[0]) >= least and math.prod(side + 1 for side in at_high[0]) < fewest * MERGE**2
        if too_large or too_small:
            continue
        if high - low > 1 and at_low != at_high:
            at_middle = choices(middle := (low + high) // 2)
            spans += [(low, at_low, middle, at_middle), (middle, at_middle, high, at_high)]
        else:
            yield from (dynamic_grid(*sides) for sides in (at_low[2], at_high[2]) if sides)


def dynamic_grid(height: int, width: int) -> Grid:
    return Grid(height, width, height * width // MERGE**2)


def _clamped(budget: int, settings: ImageSettings) -> int:
    return max(min(budget, settings.max_num_patches or budget), settings.min_num_patches)


def _fitted(size: Size, budget: int, settings: ImageSettings) -> Grid:
    sides = _fit(_scaled(size, budget, settings.patch_size), budget, settings.min_num_patches)
    if sides is None:
        raise ValueError("an image of {}x{} pixels is too thin for the generator to resize".format(*size))
    return dynamic_grid(*sides)


def _scaled(size: Size, budget: int, patch: int) -> Size:
    height, width = round(size[0] / patch + 0.5), round(size[1] / patch + 0.5)
    scale = min(math.sqrt(budget / (height * width)), 1.0)
    return math.floor(scale * height), math.floor(scale * width)


def _fit(scaled: Size, budget: int, least: int) -> Size | None:
    height, width = scaled
    if budget > least > height * width:
        if not height * width:
            return None
        growth = math.sqrt(least / (height * width))
        height, width = math.ceil(growth * height), math.ceil(growth * width)
    height = _even(height, width, budget)
    return height, _even(width, height, budget)


def _even(side: int, other: int, budget: int) -> int:
    if side % MERGE == 0:
        return side
    return side + 1 if (side + 1) * other <= budget else max(MERGE, side - 1)


def _tiled(size: Size, settings: ImageSettings) -> Grid:
    """The layout of tiles closest to the image in shape. A tie goes to the larger, if the image covers half of it."""
    height, width = size
    closest, rows, columns = math.inf, 1, 1
    for across, down in _mosaics(settings.max_tiles):
        distance = abs(width / height - across / down)
        if distance < closest or (distance == closest and 2 * height * width > settings.tile_size**2 * across * down):
            closest, rows, columns = distance, down, across
    side = settings.tile_size // settings.patch_size
    tiles = rows * columns + (settings.thumbnail and rows * columns > 1)
    return Grid(rows * side, columns * side, tiles * (side // MERGE) ** 2, tiles)


@functools.cache
def _mosaics(most: int) -> list[tuple[int, int]]:
    """Every layout (across, down), by area. Equal areas stay in a set's order, as in the generator, to break ties."""
    shapes: set[tuple[int, int]] = set()
    for longest in range(1, most + 1):
        sides = range(1, longest + 1)
        shapes.update((across, down) for across in sides for down in sides if across * down <= most)
    return sorted(shapes, key=math.prod)


def _size(index: int, size: Sequence[int]) -> Size:
    try:
        height, width = map(operator.index, size)
    except (TypeError, ValueError):
        height = width = 0
    if min(height, width) < 1:
        raise ValueError(f"image {index}: a size is two positive whole numbers, height then width, not {size!r}")
    return height, width
