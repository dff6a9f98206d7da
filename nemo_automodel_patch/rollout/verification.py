"""Judges the pixels that a learner already has: `verify` says how far they are proven, and `reconcile` mends them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core import causes
from ..core.fit import Item, fit, fit_number, group_tiles
from ..core.images import Images, grid_items
from ..core.runs import Run, runs_of
from ..errors import AlignmentError
from ..readback import integers
from ..record.batch import views
from ..record.compare import agrees, compare, wrong_media
from ..record.image_settings import MERGE, ImageSettings
from ..record.measure import Measurement
from ..record.record import Level, Record
from .pixels import same_pixels
from .reproduction import Request, fit_record, whole_numbers
from .sources import Source

# How far a normalised value may lie from a reproduction's. One grey level is 0.014.
REPAIR_SLACK = 1e-4  # the order of float32 operations. Beyond it the image is replaced, which does no harm.
VERIFY_SLACK = 1e-3  # another resize kernel. Beyond it is an error.


def verify(
    pixel_values: Tensor | Sequence[Tensor],
    imgs_sizes: Tensor | Sequence[Sequence[int]] | None,
    token_counts: Iterable[int],
    settings: ImageSettings,
    *,
    images: Iterable[Source] | None = None,
    record: Record | None = None,
    num_patches: Iterable[int] | None = None,
) -> list[Level]:
    """The public `verify`, for images."""
    runs = runs_of(whole_numbers("token_counts", token_counts))
    sizes = None if imgs_sizes is None else integers("imgs_sizes", imgs_sizes).long().cpu().numpy()
    if num_patches is None and record and not all(image.settings.dynamic for image in record):
        num_patches = [image.grid.tiles for image in record]
    own = Images.read(pixel_values, sizes)
    items, tiles = _split(own, runs, record[0].settings if record else settings, num_patches)
    fit_number(runs, len(items))
    if images is None and record is None:
        fit(runs, items, cause=causes.RESIZED)
        return [Level.COUNT] * len(items)

    found = list(map(Measurement.of, tiles))
    if images is None and record is not None:
        exact = compare(record, found)
        fit_record(runs, record)
        return [image.level if exact[n] else min(image.level, Level.GEOMETRY) for n, image in enumerate(record)]
    made = Request(() if images is None else images, runs, settings, record).render(found)
    judged = []
    for index, (image, wanted) in enumerate(zip(made.record, views(made.pixel_values, made.record), strict=True)):
        pixels = torch.stack(tiles[index])
        pixels = pixels if pixels.dtype == torch.float16 else pixels.bfloat16()  # as they may have been on the way
        if record and record[index].fingerprint is None:  # the generator resized on its GPU, in a way that we cannot
            judged.append(record[index])
        else:  # a seal that is kept fails the comparison, which then names the cause
            exact_copy = record and found[index].checksum and found[index].checksum == record[index].checksum
            near = exact_copy or image.level is Level.COUNT or same_pixels(pixels, wanted, VERIFY_SLACK)
            judged.append(replace(image, sealed=not near))
    try:
        compare(Record(judged), [each._replace(checksum=each.checksum or "") for each in found])
    except AlignmentError as error:
        if error.code == causes.SUBSTITUTED.code and record and all(image.source for image in record):
            raise wrong_media(error.misfits, len(found), causes.PROCESSED_DIFFERENTLY) from None
        raise
    return made.levels


def reconcile(
    runs: Sequence[Run],
    images: Sequence[Source],
    own: Images,
    settings: ImageSettings,
    record: Record | None = None,
    ask: Callable[[list[str], list[int]], Record | None] | None = None,
) -> tuple[list[list[Tensor]], Record]:
    """The tiles that the learner must train on, image by image, and the record that seals them.

    `own` is what the learner's processor made of `images`. What is right already stays, bit for bit. Where there
    is no `record` and several grids fit a run, `ask` is given the source digests and the runs' lengths, to find one.
    Raises `AlignmentError` where the generator's pixels cannot be rebuilt exactly.
    """
    items, tiles = [Item(None)] * len(images), [list[Tensor]()] * len(images)
    with contextlib.suppress(AlignmentError):  # pixels that cannot be told apart by image are all made anew
        split = _split(own, runs, record[0].settings if record else settings)
        if len(split[0]) == len(images):
            items, tiles = split
    fit(runs, [item._replace(resizable=True) for item in items], cause=causes.IMAGE_COUNT)

    request = Request(images, runs, settings, record)
    if ask is not None and request.doubtful_sources:
        record = ask(request.doubtful_sources, [run.length for run in runs])
        request = Request(images, runs, settings, record) if record else request
    found = [Measurement.of(each) for each in tiles if each]
    made = request.render(found)
    # Among several grids, the learner's own gets the benefit of the doubt if its pixels are that grid's.
    request.refuse_ambiguity([n for n, each in enumerate(found) if agrees(replace(made.record[n], sealed=False), each)])
    sealed = []
    for index, (image, wanted) in enumerate(zip(made.record, views(made.pixel_values, made.record), strict=True)):
        if found and found[index].checksum and same_pixels(torch.stack(tiles[index]), wanted, REPAIR_SLACK):
            sealed.append(replace(image, checksum=found[index].checksum))
        else:
            tiles[index] = list(wanted)
            sealed.append(replace(image, repaired=True))
    return tiles, Record(sealed)


def _split(
    own: Images, runs: Sequence[Run], settings: ImageSettings, tiles: Iterable[int] | None = None
) -> tuple[list[Item], list[list[Tensor]]]:
    """Each image's item and unpadded tiles. Unless `tiles` gives their numbers, the settings and the runs do."""
    cell, crops = MERGE * settings.patch_size, own.crops()
    if tiles is None:
        per_tile = max((settings.tile_size // cell) ** 2, 1)
        tiles = [1] * len(crops) if settings.dynamic else [-(-run.length // per_tile) for run in runs]
    items = group_tiles(grid_items(own.sizes, cell), whole_numbers("num_patches", tiles), causes.GROUPING)
    return items, [[crops[entry] for entry in item.entries] for item in items]
