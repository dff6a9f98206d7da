"""The `Modality` of images. An image's parts are its tiles; at dynamic resolution it has one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import causes
from ...core.fit import Item, Media, fit, group_tiles
from ...core.images import Images, Size, grid_items
from ...core.runs import Run
from ...errors import Cause, count
from ..entry import Entry
from ..measure import CHANNELS, SUMS, Measurement, allowance, magnitude
from ..modality import Loaded, Modality, Split, Tensors
from ..pixels import as_tensor, bicubic, normalise
from ..settings import MERGE
from . import geometry, sources
from .settings import Grid, ImageSettings


@dataclass(frozen=True, slots=True, init=False)
class ImageRecord(Entry):
    """One processed image. `index` is its place among its request's images, and `Entry` describes the other fields."""

    kind = "image"

    index: int
    grid: Grid
    settings: ImageSettings

    def __init__(
        self,
        index: int,
        source: str | None,
        grid: Grid,
        settings: ImageSettings,
        fingerprint: tuple[int, ...] | None,
        captured: bool,
        checksum: str | None = None,
        sealed: bool = False,
        repaired: bool = False,
    ) -> None:
        if not all(isinstance(number, int) and abs(number) < 2**62 for number in (index, *grid)) or min(grid) < 1:
            raise ValueError(f"an index is a whole number, and a grid holds positive ones: {index!r}, {grid}")
        if settings.one_grid:  # it only says how to find a grid, and no stored form has it
            settings = replace(settings, one_grid=False)
        for name, value in (("index", index), ("grid", grid), ("settings", settings)):
            object.__setattr__(self, name, value)
        seal: dict[str, Any] = {"checksum": checksum, "sealed": sealed, "repaired": repaired}
        Entry.__init__(self, source=source, fingerprint=fingerprint, captured=captured, **seal)

    @property
    def size(self) -> Size:
        """The (height, width) in pixels of each of its tiles in `pixel_values`."""
        return self.grid.entry_size(self.settings)

    @property
    def shape(self) -> tuple[int, Size]:
        return self.grid.tiles, self.size

    @property
    def token_counts(self) -> tuple[int, ...]:
        return (self.grid.tokens,)

    def items(self) -> list[Item]:
        return [Item(self.grid.tokens, self.size, tuple(range(self.grid.tiles)))]


def unrecorded(size: Sequence[int], tiles: int = 1) -> ImageRecord:
    """An entry for an image of which only the (height, width) and the number of tiles are known."""
    grid = Grid(size[0], size[1], size[0] * size[1] // MERGE**2, tiles)
    return ImageRecord(0, None, grid, ImageSettings(patch_size=1), None, False)


class ImageModality(Modality):
    kind = unit = "image"
    settings_type, entry_type = ImageSettings, ImageRecord
    argument, layout_argument = "pixel_values", "imgs_sizes"
    resizable = always_recorded = True
    swapped, substituted, miscounted = causes.SWAPPED, causes.SUBSTITUTED, causes.IMAGE_COUNT
    values_name, absence = "pixels", "there are no `{}` of images"

    def plan(self, sizes: Iterable[Sequence[int]], settings: ImageSettings, text_tokens: int) -> list[Grid]:
        return geometry.plan(sizes, settings, text_tokens)

    def load(self, index: int, source: Any, settings: Any, recorded: ImageRecord | None, tokens: int) -> Loaded:
        picture = sources.load(index, source, settings)
        digest, size = sources.digest(picture), (picture.shape[0], picture.shape[1])
        if recorded is not None:
            return Loaded(picture, [ImageRecord(recorded.index, digest, recorded.grid, settings, None, False)])
        grids = geometry.candidates(size, tokens, settings)
        # An image that no grid fits is reported at its largest.
        largest = max((grid.tokens for grid in grids or geometry.reachable(size, settings)), default=None)
        shapes = " or ".join(f"{grid.height}x{grid.width}" for grid in grids)
        doubt = f"{size[0]}x{size[1]} pixels in {tokens} placeholders may have been {shapes} patches"
        options = [ImageRecord(index, digest, grid, settings, None, False) for grid in grids]
        return Loaded(picture, options, [Item(largest, size)], doubt)

    def draw(self, data: np.ndarray, entry: ImageRecord, out: Tensor) -> None:
        grid, settings = entry.grid, entry.settings
        source, side = as_tensor(data, settings), settings.tile_size
        tiles = bicubic(source, (grid.height * settings.patch_size, grid.width * settings.patch_size))
        if not settings.dynamic:
            tiles = tiles[0].unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).flatten(0, 1)
            if grid.tiles > len(tiles):  # the thumbnail
                tiles = torch.cat([tiles, bicubic(source, (side, side))])
        normalise(tiles, settings, out=out)

    def split(self, own: Tensors, runs: Sequence[Run], settings: ImageSettings, recorded: Sequence[Any]) -> Split:
        images, cell, tiles = Images.read(own.values, own.layout), MERGE * settings.patch_size, own.num_patches
        crops = images.crops()
        if tiles is None and recorded and not settings.dynamic:
            tiles = [image.grid.tiles for image in recorded]
        if tiles is None:
            per_tile = max((settings.tile_size // cell) ** 2, 1)
            tiles = [1] * len(crops) if settings.dynamic else [-(-run.length // per_tile) for run in runs]
        items = group_tiles(grid_items(images.sizes, cell), tiles, causes.GROUPING)
        return Split(items, [[crops[entry] for entry in item.entries] for item in items])

    def difference(self, entry: ImageRecord, found: Measurement) -> tuple[Cause, str]:
        if entry.grid.tiles != found.parts:
            return causes.GROUPING, f"{count(found.parts, 'tile')}, but the generator had {entry.grid.tiles}"
        if entry.size != found.size:
            cause = causes.TRANSPOSED if entry.size == found.size[::-1] else causes.RESIZED
            return cause, "{}x{} pixels, but the generator had {}x{}".format(*found.size, *entry.size)
        gap = entry.gap(found)
        if not gap:
            return causes.SUBSTITUTED, "the size is right, but some pixels have changed since they were sealed"
        if gap > 2**20:
            return causes.SUBSTITUTED, "its pixels are not finite"
        rescaled = _rescaling_error(entry.fingerprint or (), found) < min(gap / 4, allowance(found.fingerprint))
        cause = causes.NORMALISATION if rescaled else causes.SUBSTITUTED
        return cause, f"the size is right, but the pixels differ by about {gap:.2g}"

    def pair(
        self, runs: Sequence[Run], media: Media, recorded: Sequence[Any], counts: Any, documents: Mapping[Run, int]
    ) -> list[Item]:
        items = media.items
        if recorded and media.data is not None and all(item.joinable for item in items):
            items = group_tiles(items, [image.grid.tiles for image in recorded])
        items = fit(runs, items, cause=media.cause)
        if counts is not None and media.data is not None:
            fit(runs, [Item(features) for features in counts.reshape(-1).tolist()], cause=causes.MISCOUNTED)
        return items

    def measurements(self, media: Media, items: Sequence[Item], rows: Mapping[str, np.ndarray]) -> list[Measurement]:
        places = media.data.places  # set where frames of video lie among the images
        return super().measurements(media, items, rows if places is None else {self.kind: rows[self.kind][places]})

    def counted(self, media: Media, items: Sequence[Item]) -> list[Entry]:
        return [unrecorded(item.size or (), len(item.entries)) for item in items]


def _rescaling_error(recorded: Sequence[int], found: Measurement) -> float:
    """The difference between two fingerprints that remains once each channel may be scaled and shifted."""
    flat = Measurement.of(torch.ones(found.parts, CHANNELS, *found.size)).fingerprint
    left = []
    for before, after, ones in np.reshape([recorded, found.fingerprint, flat], (3, CHANNELS, SUMS)).swapaxes(0, 1):
        basis = np.stack([before, ones], axis=1).astype(np.float64)  # a fingerprint is linear in the pixels
        scale, _, rank, _ = np.linalg.lstsq(basis, after, rcond=1e-3)
        if rank < 2 or scale[0] < 0.05:  # any blank picture is a rescaling of any other
            return np.inf
        left.append(after - basis @ scale)
    return magnitude(np.concatenate(left))
