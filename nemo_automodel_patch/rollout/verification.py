"""Says how far the pixels that a learner already has are known to be the generator's."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from torch import Tensor

from ..errors import AlignmentError, Misfit, count
from ..insertion import media
from ..insertion.record import GROUPING, RESIZED, SUBSTITUTED, Picture, cause, compare, fingerprints, joined, unlike
from . import reproduction, sources
from .geometry import Size
from .record import ImageRecord, Level, Record, pictures
from .settings import MERGE, ImageSettings
from .sources import Source

PROCESSED_DIFFERENTLY = cause(
    "processed-differently",
    "the source is the generator's, but the pixels were made with other transparency, rotation or resizing.",
    "make the learner's pixels with `rollout.reproduce`",
)


def verify(
    pixel_values: media.Pixels,
    imgs_sizes: Tensor | Sequence[Sequence[int]] | None,
    token_counts: Iterable[int],
    settings: ImageSettings,
    *,
    images: Iterable[Source] | None = None,
    record: Record | None = None,
    num_patches: Iterable[int] | None = None,
) -> list[Level]:
    """Each image's level, or an `AlignmentError` that names what differs.

    The token counts alone earn `Level.COUNT`. With the source `images`, the pixels must agree with a reproduction
    and earn `Level.GEOMETRY`, unless several grids fit. Only a `record` captured in the generator earns
    `Level.PIXELS`. `num_patches` says how many tiles each image has, where the settings have tiles.
    """
    counts = reproduction.whole_numbers("token_counts", token_counts)
    found = _measure(pixel_values, imgs_sizes, _tiles(counts, settings, record, num_patches))
    reproduction.check_number(len(found), counts, record)
    loaded = None if images is None else reproduction.load_all(images, counts, settings, record)

    if record is not None:
        _against_record(found, loaded, record)
        reproduction.check_counts(counts, record)
        return [image.level for image in record]
    _check_features(found, counts, settings)
    return [Level.COUNT] * len(found) if loaded is None else _against_sources(found, loaded, counts, settings)


def _against_record(found: Sequence[Picture], loaded: Sequence[np.ndarray] | None, record: Record) -> None:
    if loaded is not None:
        reproduction.check_sources([sources.digest(picture) for picture in loaded], record)
    try:
        compare(pictures(record), found)
    except AlignmentError as error:
        if error.code == SUBSTITUTED.code and loaded is not None and all(image.source for image in record):
            raise unlike(error.misfits, len(found), PROCESSED_DIFFERENTLY) from None
        raise


def _against_sources(
    found: Sequence[Picture], loaded: Sequence[np.ndarray], counts: Sequence[int], settings: ImageSettings
) -> list[Level]:
    options = reproduction.possible_grids(loaded, counts, settings)
    planned = []
    for index, (picture, grids) in enumerate(zip(found, options, strict=True)):
        # Among several grids the learner's own gets the benefit of the doubt, and the image a lower level.
        grid = next((grid for grid in grids if grid.entry_size(settings) == picture.size), grids[0])
        planned.append(ImageRecord(index, None, grid, settings, None, False))
    compare(pictures(reproduction.render(loaded, [None] * len(loaded), Record(planned)).record), found)
    return [Level.GEOMETRY if len(grids) == 1 else Level.COUNT for grids in options]


def _tiles(
    counts: Sequence[int], settings: ImageSettings, record: Record | None, num_patches: Iterable[int] | None
) -> list[int] | None:
    """How many entries each image has; None if each has one."""
    if num_patches is not None:
        return reproduction.whole_numbers("num_patches", num_patches)
    if record is not None:
        return None if all(image.settings.dynamic for image in record) else [image.grid.tiles for image in record]
    if settings.dynamic:
        return None
    return [-(-tokens // _features((settings.tile_size,) * 2, settings)) for tokens in counts]


def _measure(
    pixel_values: media.Pixels, imgs_sizes: Tensor | Sequence[Sequence[int]] | None, tiles: list[int] | None
) -> list[Picture]:
    given = None if imgs_sizes is None else media.integers("imgs_sizes", imgs_sizes).long()
    if given is not None and given.numel() and (given.dim() != 2 or given.shape[1] != 2):
        media.malformed(f"`imgs_sizes` must be shaped [images, 2], not {list(given.shape)}.")
    sizes = media.read_images(pixel_values, None if given is None else list(map(tuple, given.tolist()))).sizes
    tiles = [1] * len(sizes) if tiles is None else tiles
    groups = list(pairwise(accumulate(tiles, initial=0)))
    if sum(tiles) != len(sizes) or any(len(set(sizes[first:stop])) != 1 for first, stop in groups):
        summary = f"The learner's {count(len(sizes), 'tile')} cannot be grouped into images of {tiles} equal tiles."
        raise AlignmentError(summary, cause=GROUPING)
    sums = fingerprints(pixel_values, given).cpu().numpy()
    return [Picture(sizes[first], stop - first, joined(sums[first:stop])) for first, stop in groups]


def _check_features(found: Sequence[Picture], counts: Sequence[int], settings: ImageSettings) -> None:
    misfits = [
        Misfit(item=index, placeholders=tokens, features=features, size=picture.size, tiles=picture.tiles)
        for index, (picture, tokens) in enumerate(zip(found, counts, strict=True))
        if (features := picture.tiles * _features(picture.size, settings)) != tokens
    ]
    if misfits:
        raise unlike(misfits, len(found), RESIZED)


def _features(size: Size, settings: ImageSettings) -> int:
    step = MERGE * settings.patch_size
    return (size[0] // step) * (size[1] // step)
