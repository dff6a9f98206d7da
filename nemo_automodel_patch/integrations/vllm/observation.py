"""Finds out how a vLLM processes images, by showing it some."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.images import Size
from ...errors import UnsupportedUpstreamError
from ...record.batch import views
from ...record.image_settings import MERGE, RESIZES, ImageSettings, config_settings
from ...record.record import ImageRecord, Record
from ...record.sound_settings import SoundSettings
from ...record.video_settings import VideoSettings
from ...rollout.geometry import plan, shared_budget
from ...rollout.pixels import same_pixels
from ...rollout.probe import pattern
from ...rollout.reproduction import reproduce
from ...rollout.sources import ORIENTATION
from ...rollout.verification import VERIFY_SLACK
from . import front_ends
from .front_ends import FrontEnd, Rendered, as_rounded, data_url
from .items import PIXELS, read_pixels
from .observe_video_and_sound import observe_sound, observe_video
from .video_and_sound import sound_settings, video_settings

_SIZE = 90, 130  # of the probes for pixels: no whole number of patches, so that they are resized
_CELL = MERGE**2  # the areas that an image can keep are multiples of this
_MOST_PATCHES = 2**15  # of a probe
_TEXT_PATCHES = 256 * _CELL  # room for a server's chat template


def observe(llm: Any, *, expected: Any = None, api_key: str | None = None, modality: str = "image") -> Any:
    """The settings with which this vLLM processes files and URLs of one modality. Nothing is generated.

    Args:
        llm: an `LLM`, an `AsyncLLM`, or the address of a server that has `/v1/chat/completions/render`.
        expected: settings that supply what no probe can find out, and the first guess at the rest. The default is an
            engine's own config, or for a server the released checkpoints' settings.
        api_key: the server's, if it asks for one.
        modality: "image", "video" or "sound", for `ImageSettings`, `VideoSettings` or `SoundSettings`.

    Raises:
        UnsupportedUpstreamError: `reproduce` cannot make what this vLLM made of a probe, or it prunes video.
        OSError, ValueError: the server cannot be reached, or vLLM refuses a probe.
    """
    if modality not in _MODALITIES:
        raise ValueError(f"modality must be 'image', 'video' or 'sound', not {modality!r}")
    settings_class, configured, confirm = _MODALITIES[modality]
    if not isinstance(expected, settings_class | None):
        raise ValueError(f"for {modality}, `expected` must be {settings_class.__name__}, not {type(expected).__name__}")
    if isinstance(llm, str):
        return confirm(front_ends.of_server(llm, api_key), expected or settings_class())
    return confirm(front_ends.of_engine(llm), expected or configured(llm.model_config))


def _image_settings(model_config: Any) -> ImageSettings:
    return config_settings(model_config.hf_config.to_dict())


def _observe_images(front: FrontEnd, stated: ImageSettings) -> ImageSettings:
    stated = replace(stated, max_model_len=front.max_model_len)
    probes = _Probes(front.render)
    exif = Image.Exif()
    exif[ORIENTATION] = 6  # a quarter turn
    photo = probes.show(Image.fromarray(pattern(*_SIZE[::-1])), upright=_SIZE, exif=exif)

    settings = (_limits if photo.dynamic else _tiling)(probes, photo, stated)
    for seen in probes.shown:
        if (predicted := _predicted(seen, settings)) != (seen.tiles, *seen.size):
            shapes = (seen.source, (seen.tiles, *seen.size), predicted)
            _refuse("it made {1} (tiles, height, width) of {0} pixels, where `plan` gives {2}".format(*shapes))
    settings = _choose(photo, "a rotated photo", (replace(settings, resize=each) for each in RESIZES))
    return _transparency(probes, settings)


_MODALITIES: dict[str, tuple[type, Callable[[Any], Any], Callable[[FrontEnd, Any], Any]]] = {
    "image": (ImageSettings, _image_settings, _observe_images),
    "video": (VideoSettings, video_settings, observe_video),
    "sound": (SoundSettings, sound_settings, observe_sound),
}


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
            _refuse(f"its front end makes no pixels, only {', '.join(fields)}; turn `device_resize` off")
        dynamic = "imgs_sizes" in fields
        height, width = map(int, fields["imgs_sizes"] if dynamic else fields[PIXELS].shape[-2:])
        tiles = 1 if dynamic else len(fields[PIXELS])
        source = upright or (image.height, image.width)
        self.shown.append(_Seen(file.getvalue(), source, fields, dynamic, tiles, (height, width), tokens))
        return self.shown[-1]

    def blank(self, height: int, width: int) -> _Seen:
        return self.show(Image.new("1", (width, height)))


def _limits(probes: _Probes, first: _Seen, stated: ImageSettings) -> ImageSettings:
    """A strip of whole tokens keeps its size exactly if its area is within the limits."""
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
    """The largest area from `low` to `high` that `holds`. A right guess takes two probes, and the steps up to it."""
    guess, high = guess // _CELL * _CELL, high // _CELL * _CELL
    while low < high:
        middle = (low + high + _CELL) // (2 * _CELL) * _CELL
        area = guess if low < guess <= high else low + _CELL if low == guess else middle
        area = min(area, 3 * low or area)  # vLLM fails on a strip that must shrink to a quarter
        low, high = (area, high) if holds(area) else (low, area - _CELL)
    return low


def _tiling(probes: _Probes, first: _Seen, stated: ImageSettings) -> ImageSettings:
    """An image twice as wide as high takes two tiles, and a far wider one as many as it may have."""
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
        made = reproduce(
            [seen.file], [seen.tokens], settings, Record([ImageRecord(0, None, grid, settings, None, False)])
        )
        theirs, (ours,) = _pixels(seen, settings), views(made.pixel_values, made.record)
        if same_pixels(theirs, ours, VERIFY_SLACK):
            return settings
        gaps.append(float((theirs.float() - ours).abs().mean()) * 255 * min(settings.std))
    _refuse(
        f"it gave {what} the right size, but pixels that are {min(gaps):.2g} grey levels off on average. "
        f"It decodes or resizes in another way, or its mean and std are not {settings.mean} and {settings.std}"
    )


def _refuse(why: str) -> NoReturn:
    raise UnsupportedUpstreamError(f"nemo-automodel-patch cannot reproduce this vLLM's images: {why}.")
