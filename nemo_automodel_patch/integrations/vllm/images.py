"""Images in vLLM: reads a processed one from the fields that go to the engine, and finds the settings with probes."""

import functools
import importlib
import io
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.images import Size
from ...media.image import sources
from ...media.image.geometry import dynamic_grid, plan, shared_budget
from ...media.image.modality import ImageRecord
from ...media.image.settings import WHITE, Grid, ImageSettings, config_settings
from ...media.measure import Measurement
from ...media.pixels import normalise
from ...media.settings import MERGE, RESIZES
from ...record.record import Record
from ...rollout.probe import pattern
from ...rollout.reproduction import reproduce
from ...rollout.verification import VERIFY_SLACK, same_values
from .engine import PIXELS, RAW_PIXELS
from .front_ends import FrontEnd, Reader, Rendered, as_rounded, cannot_reproduce, data_url
from .grids import gives_one_grid

_SIZE = 90, 130  # of the probes for pixels: no whole number of patches, so that they are resized
_CELL = MERGE**2  # the areas that an image can keep are multiples of this
_MOST_PATCHES = 2**15  # of a probe
_TEXT_PATCHES = 256 * _CELL  # room for a server's chat template


def read_item(
    index: int, fields: Mapping[str, Any], settings: ImageSettings, picture: np.ndarray | None
) -> tuple[ImageRecord, Tensor | None]:
    """Returns an image's entry and its normalised [tiles, 3, height, width], if any. `picture` is its source."""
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
    settings = replace(settings, resize="uint8" if in_bytes else "float32")
    source = None if picture is None else sources.digest(picture)
    if tiles is None:
        return ImageRecord(index, source, grid, settings, None, True), None
    tiles = read_pixels(fields, grid, settings).float()
    found = Measurement.of(tiles)
    return ImageRecord(index, source, grid, settings, found.fingerprint, True, found.checksum), tiles


def read_pixels(fields: Mapping[str, Any], grid: Grid, settings: ImageSettings) -> Tensor:
    """An image's normalised [tiles, 3, height, width]. Pixels that vLLM has normalised itself keep their dtype."""
    tiles, patch = fields[PIXELS], settings.patch_size
    if settings.dynamic and tiles.dim() == 2:  # one row for each patch
        tiles = tiles.reshape(grid.height, grid.width, 3, patch, patch).permute(2, 0, 3, 1, 4)
    tiles = tiles.reshape(grid.tiles, 3, *grid.entry_size(settings))
    return normalise(tiles, settings) if tiles.dtype == torch.uint8 else tiles


def _capture(index: int, fields: Mapping[str, Any], inputs: Any, info: Any) -> ImageRecord:
    given = inputs.mm_data_items["image"]
    source, picture = given[index], None
    if isinstance(source, Image.Image):  # vLLM has already turned it upright and made it opaque
        picture = np.asarray(source if source.mode == "RGB" else source.convert("RGB"))
    processor = info.get_hf_processor(**inputs.hf_processor_mm_kwargs)
    config = processor.config
    limits = config.vision_config.args if processor.dynamic_tiler else {}
    settings = ImageSettings(
        max_model_len=info.ctx.model_config.max_model_len,
        patch_size=config.patch_size,
        dynamic=processor.dynamic_tiler is not None,
        tile_size=processor.image_size,
        max_tiles=processor.max_num_tiles,
        thumbnail=bool(processor.use_thumbnail),
        color_key=_honours_color_key(),
        background=_background(given.data[index], info),
        mean=config.norm_mean,
        std=config.norm_std,
        **{name: limits[name] for name in ("min_num_patches", "max_num_patches") if name in limits},
    )
    return read_item(index, fields, settings, picture)[0]


def _background(given: Any, info: Any) -> tuple[int, ...]:
    """The colour behind transparent pixels. vLLM uses the configured one only for files that it loads itself."""
    if not hasattr(given, "original_bytes"):
        return WHITE
    options = getattr(given, "io_config", None) or info.ctx.get_mm_config().media_io_kwargs.get("image", {})
    return options.get("rgba_background_color", WHITE)


@functools.cache
def _honours_color_key() -> bool:
    clear = Image.new("RGB", (1, 1))
    clear.info["transparency"] = (0, 0, 0)
    converted = importlib.import_module("vllm.multimodal.image").convert_image_mode(clear, "RGB")
    return converted.getpixel((0, 0)) != (0, 0, 0)


def _configured(model_config: Any) -> ImageSettings:
    return config_settings(model_config.hf_config.to_dict())


def _observe(front: FrontEnd, stated: ImageSettings) -> ImageSettings:
    stated = replace(stated, max_model_len=front.max_model_len)
    probes = _Probes(front.render)
    exif = Image.Exif()
    exif[sources.ORIENTATION] = 6  # a quarter turn
    photo = probes.show(Image.fromarray(pattern(*_SIZE[::-1])), upright=_SIZE, exif=exif)

    settings = (_limits if photo.dynamic else _tiling)(probes, photo, stated)
    for seen in probes.shown:
        if (predicted := _predicted(seen, settings)) != (seen.tiles, *seen.size):
            shapes = (seen.source, (seen.tiles, *seen.size), predicted)
            cannot_reproduce(
                "images", "it made {1} (tiles, height, width) of {0} pixels, where `plan` gives {2}".format(*shapes)
            )
    settings = _choose(photo, "a rotated photo", (replace(settings, resize=each) for each in RESIZES))
    settings = _transparency(probes, settings)
    if front.tiler is None:  # to make a server shrink an image, a probe would have to fill its whole context
        return replace(settings, one_grid=front.one_grid)
    return replace(settings, one_grid=gives_one_grid(front.tiler, settings))


class _Seen(NamedTuple):
    """One probe, and what vLLM made of it."""

    file: bytes
    source: Size
    fields: Mapping[str, Any]
    dynamic: bool
    tiles: int
    size: Size  # of each tile
    tokens: int

    @property
    def patch_size(self) -> int:
        return math.isqrt(self.tiles * math.prod(self.size) // self.tokens) // MERGE


class _Probes:
    def __init__(self, render: Callable[[str, str], Rendered]) -> None:
        self._render, self.shown = render, list[_Seen]()

    def show(self, image: Image.Image, upright: Size | None = None, **options: Any) -> _Seen:
        image.save(file := io.BytesIO(), "PNG", compress_level=1, **options)
        fields, _, tokens = self._render("image", data_url("image/png", file.getvalue()))
        if PIXELS not in fields:
            cannot_reproduce(
                "images", f"its front end makes no pixels, only {', '.join(fields)}; turn `device_resize` off"
            )
        dynamic = "imgs_sizes" in fields
        height, width = map(int, fields["imgs_sizes"] if dynamic else fields[PIXELS].shape[-2:])
        tiles = 1 if dynamic else len(fields[PIXELS])
        source = upright or (image.height, image.width)
        self.shown.append(_Seen(file.getvalue(), source, fields, dynamic, tiles, (height, width), tokens))
        return self.shown[-1]

    def blank(self, height: int, width: int) -> _Seen:
        return self.show(Image.new("1", (width, height)))


def _limits(probes: _Probes, first: _Seen, stated: ImageSettings) -> ImageSettings:
    """Finds the limits on an image's patches, by probing which areas of a thin strip vLLM leaves unresized."""
    stated = replace(stated, dynamic=True, patch_size=first.patch_size)

    def keeps(area: int) -> bool:
        seen = probes.blank(MERGE * stated.patch_size, area // MERGE * stated.patch_size)
        return seen.size == seen.source

    budget = shared_budget(0, stated)
    reach = min(max(budget - _TEXT_PATCHES, budget // 2), _MOST_PATCHES)
    # The first probe is below any real minimum, so it grew to just above it.
    least = _last(lambda area: not keeps(area), stated.min_num_patches - 1, 0, first.tokens * _CELL) + _CELL
    most = _last(keeps, min(stated.max_num_patches or reach, reach), least, reach)
    if most > reach - _CELL:  # beyond what a probe can show
        most = stated.max_num_patches if stated.max_num_patches >= most else 0
    # Probes tell the limits to within a token. Where the stated ones explain every probe, those are exact.
    if all(_predicted(seen, stated) == (1, *seen.size) for seen in probes.shown):
        return stated
    return replace(stated, min_num_patches=least, max_num_patches=most)


def _last(holds: Callable[[int], bool], guess: int, low: int, high: int) -> int:
    """Bisects for the largest area from `low` to `high` that `holds`, trying `guess` first."""
    guess, high = guess // _CELL * _CELL, high // _CELL * _CELL
    while low < high:
        middle = (low + high + _CELL) // (2 * _CELL) * _CELL
        area = guess if low < guess <= high else low + _CELL if low == guess else middle
        area = min(area, 3 * low or area)  # vLLM fails on a strip that must shrink to a quarter
        low, high = (area, high) if holds(area) else (low, area - _CELL)
    return low


def _tiling(probes: _Probes, first: _Seen, stated: ImageSettings) -> ImageSettings:
    """Finds the tile settings. A 1:2 image takes two tiles and any thumbnail, and a far wider one the most allowed."""
    thumbnail = probes.blank(8, 16).tiles == 3
    most = probes.blank(4, 1024).tiles - thumbnail
    tiled = replace(stated, dynamic=False, patch_size=first.patch_size, tile_size=first.size[0])
    return replace(tiled, max_tiles=most, thumbnail=thumbnail)


def _predicted(seen: _Seen, settings: ImageSettings) -> tuple[int, ...]:
    try:
        (grid,) = plan([seen.source], settings)
    except ValueError:
        return ()
    return grid.tiles, *grid.entry_size(settings)


def _transparency(probes: _Probes, settings: ImageSettings) -> ImageSettings:
    """Finds the background colour, and whether an RGB file's transparent colour counts."""
    picture = pattern(*_SIZE)
    alpha = np.linspace(-128, 255, _SIZE[1]).clip(0).astype(np.uint8)  # clear on the left, and then a ramp
    logo = probes.show(Image.fromarray(np.dstack([picture, np.tile(alpha, (_SIZE[0], 1))])))
    corner = _pixels(logo, settings)[0, :, 0, 0].float() * torch.tensor(settings.std) + torch.tensor(settings.mean)
    # In bfloat16 two bright levels can share a value. The ramp tells them apart.
    levels = [[min(max(round(255 * value) + step, 0), 255) for step in (0, 1, -1)] for value in corner.tolist()]
    colours = dict.fromkeys(itertools.product(*levels))
    settings = _choose(logo, "a transparent image", (replace(settings, background=each) for each in colours))

    key = tuple((level + 128) % 256 for level in settings.background)
    picture[:, : _SIZE[1] // 2] = key
    keyed = probes.show(Image.fromarray(picture), transparency=key)
    return _choose(keyed, "a PNG with a colour key", (replace(settings, color_key=each) for each in (False, True)))


def _pixels(seen: _Seen, settings: ImageSettings) -> Tensor:
    return as_rounded(read_pixels(seen.fields, plan([seen.source], settings)[0], settings))


def _choose(seen: _Seen, what: str, options: Iterable[ImageSettings]) -> ImageSettings:
    """The first of `options` with which `reproduce` makes the pixels that vLLM made."""
    gaps = []
    for settings in options:
        (grid,) = plan([seen.source], settings)
        record = Record([ImageRecord(0, None, grid, settings, None, False)])
        theirs, ours = _pixels(seen, settings), reproduce([seen.file], [seen.tokens], settings, record).pixel_values
        if same_values(theirs, ours, VERIFY_SLACK):
            return settings
        gaps.append(float((theirs.float() - ours).abs().mean()) * 255 * min(settings.std))
    cannot_reproduce(
        "images",
        f"it gave {what} the right size, but pixels that are {min(gaps):.2g} grey levels off on average. "
        f"It decodes or resizes in another way, or its mean and std are not {settings.mean} and {settings.std}",
    )


READER = Reader("image", (PIXELS, RAW_PIXELS), _configured, _observe, _capture)
