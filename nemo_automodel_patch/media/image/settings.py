"""`ImageSettings`, which decide an image's size and pixels, and how to read them from a checkpoint or a processor."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..settings import MERGE, read_json, require_arithmetic, require_whole, three_numbers

WHITE = (255, 255, 255)

# Each setting's spellings in configs and processors.
_SPELLINGS = {
    "max_model_len": ("max_model_len",),
    "min_num_patches": ("min_num_patches",),
    "max_num_patches": ("max_num_patches",),
    "patch_size": ("patch_size",),
    "tile_size": ("force_image_size", "image_size"),
    "max_tiles": ("max_num_tiles",),
    "thumbnail": ("use_thumbnail",),
    "mean": ("norm_mean", "image_mean"),
    "std": ("norm_std", "image_std"),
}


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """How the generator processes images. The defaults are the released checkpoints', as vLLM 0.25.1 runs them.

    Attributes:
        max_model_len: the generator's context, which a request's images share.
        min_num_patches, max_num_patches: the limits of one image; a maximum of 0 is none.
        dynamic: whether each image keeps a grid of its own. Otherwise it is cut into at most `max_tiles` tiles of
            `tile_size` pixels, and several tiles are followed by a `thumbnail`.
        resize: "uint8" rounds and clamps the resized image, as vLLM does by default from 0.34 on.
        color_key: whether an RGB file's transparent colour counts as transparent, as from vLLM 0.33 on.
        background: the colour that shows through whatever is transparent.
        one_grid: whether the generator gives each size and token count one grid, as vLLM does with this package.
            A record has its grids already, so its settings never say so.
    """

    max_model_len: int = 16384
    min_num_patches: int = 1024
    max_num_patches: int = 13312
    patch_size: int = 16
    dynamic: bool = True
    tile_size: int = 512
    max_tiles: int = 12
    thumbnail: bool = True
    resize: Literal["float32", "uint8"] = "float32"
    color_key: bool = False
    background: tuple[int, ...] = WHITE
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    one_grid: bool = False

    def __post_init__(self) -> None:
        require_whole(self, "max_model_len", "min_num_patches", "patch_size", "tile_size", "max_tiles")
        require_whole(self, "max_num_patches", least=0)
        if not self.dynamic and self.tile_size % (MERGE * self.patch_size):
            raise ValueError(f"tile_size must be a multiple of {MERGE * self.patch_size}, not {self.tile_size}")
        require_arithmetic(self)
        levels = three_numbers("background", self.background)
        if not all(level.is_integer() and 0 <= level <= 255 for level in levels):
            raise ValueError(f"background must be three whole numbers from 0 to 255, not {self.background!r}")
        object.__setattr__(self, "background", tuple(map(int, levels)))

    @classmethod
    def from_checkpoint(cls, folder: str | os.PathLike[str], **overrides: Any) -> "ImageSettings":
        """Reads the JSON files of a local checkpoint. The model's config comes first, as it does for the generator.

        `overrides` are fields that replace what was read. Raises `ValueError` for files that give no valid settings.
        """
        model, processor = _checkpoint_sections(Path(folder))
        return _from_sections([section.get for section in model + processor], overrides, f"{folder}")

    @classmethod
    def from_processor(cls, processor: Any, **overrides: Any) -> "ImageSettings":
        """Reads the attributes of a Hugging Face processor, or of its image processor. `overrides` win over them."""
        source = getattr(processor, "image_processor", processor)
        return _from_sections([lambda name: getattr(source, name, None)], overrides, type(source).__name__)


class Grid(NamedTuple):
    """The size of one processed image. `height` and `width` are in patches, and span all tiles but the thumbnail."""

    height: int
    width: int
    tokens: int
    tiles: int = 1

    def entry_size(self, settings: ImageSettings) -> tuple[int, int]:
        """The (height, width) in pixels of each of this image's entries in `pixel_values`."""
        if settings.dynamic:
            return self.height * settings.patch_size, self.width * settings.patch_size
        return settings.tile_size, settings.tile_size


def learner_settings(folder: str | os.PathLike[str]) -> ImageSettings:
    """The settings that a checkpoint's own processor uses. Its files win over the model's config."""
    model, processor = _checkpoint_sections(Path(folder))
    return _from_sections([section.get for section in processor + model], {}, f"{folder}")


def config_settings(config: Mapping[str, Any]) -> ImageSettings:
    """The settings that a model's config states."""
    return _from_sections([section.get for section in _model_sections(config)], {}, "the model's config")


def _from_sections(sections: Sequence[Callable[[str], Any]], overrides: Mapping[str, Any], where: str) -> ImageSettings:
    def find(*names: str) -> Any:
        return next((value for get in sections for name in names if (value := get(name)) is not None), None)

    found = {field: value for field, names in _SPELLINGS.items() if (value := find(*names)) is not None}
    found["dynamic"] = "min_num_patches" in found
    if found["dynamic"]:
        found.pop("tile_size", None)  # unused, and a tower's `image_size` means something else
    elif "thumbnail" not in found and "max_tiles" not in found and not {"dynamic", "min_num_patches"} & set(overrides):
        raise ValueError(f"{where} has neither `min_num_patches` nor `use_thumbnail`: is it a vision model's?")
    if find("downsample_ratio") not in (None, 1 / MERGE):
        raise ValueError(f"{where} has a downsample_ratio of {find('downsample_ratio')}; only 0.5 is supported")
    found["dynamic"] |= "min_num_patches" in overrides
    try:
        return ImageSettings(**found | dict(overrides))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def _checkpoint_sections(folder: Path) -> tuple[list[Mapping[str, Any]], list[Mapping[str, Any]]]:
    config, image_processor, processor = (
        read_json(folder / name) for name in ("config.json", "preprocessor_config.json", "processor_config.json")
    )
    if not (config or image_processor or processor):
        raise FileNotFoundError(f"{folder} is not a local folder with a config.json or a preprocessor_config.json")
    return _model_sections(config), [image_processor, _section(processor, "image_processor")]


def _model_sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    vision = _section(config, "vision_config")
    limits = [
        {name: section.get(name) for name in ("min_num_patches", "max_num_patches")}
        for section in (_section(vision, "args"), vision)
    ]
    return [*limits, config]


def _section(parent: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return section if isinstance(section := parent.get(name), dict) else {}
