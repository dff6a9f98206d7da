"""The grid that each side gives an image, for each family of models, from a checkpoint's JSON files alone."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..core.images import Size
from ..core.runs import Tokens
from ..families.family import UnknownForm, number
from ..families.gemma4 import Gemma4
from ..families.nemotron_omni import NemotronOmni
from ..families.qwen_vl import QwenVL
from ..record.image_settings import MERGE, Grid, ImageSettings, learner_settings, read_json
from ..rollout import geometry

FRAME = 2  # tokens around each image's run


class Model(ABC):
    """Both sides' geometry. Each method raises `ValueError` for images that its side refuses."""

    repaired: ClassVar[bool] = False  # whether this package can remake the generator's images for the learner
    tokens: Tokens

    @abstractmethod
    def generator(self, sizes: Sequence[Size]) -> list[Grid]:
        """The grids of one request's images."""

    @abstractmethod
    def learner(self, sizes: Sequence[Size]) -> list[Grid]:
        """The grids that the checkpoint's own processor gives them."""

    def candidates(self, size: Size, tokens: int) -> list[Grid]:
        """Every grid of `tokens` tokens that the generator could have given this image."""
        return [grid for grid in self.generator([size]) if grid.tokens == tokens]

    def context(self, sizes: Sequence[Size]) -> int | None:
        """A `max_model_len` from which on both sides agree, if the present one is why they do not."""
        return None

    def normalises_alike(self) -> bool:
        return True


def of_checkpoint(folder: Path, max_model_len: int, processor_kwargs: Mapping[str, Any]) -> Model:
    """The model in `folder`, under vLLM's `max_model_len` and `mm_processor_kwargs`.

    Raises:
        OSError, ValueError: its files are missing, invalid, or those of a model that we do not know.
    """
    config = read_json(folder / "config.json")
    processor = read_json(folder / "processor_config.json").get("image_processor")
    processor = processor or read_json(folder / "preprocessor_config.json")
    overrides = {**processor_kwargs, **(processor_kwargs.get("images_kwargs") or {})}
    model_type = str(config.get("model_type"))
    try:
        if QwenVL.is_named("", config) or model_type == "qwen2_vl":
            return _qwen(config, processor, overrides)
        if Gemma4.is_named("", config):
            return _gemma4(config, processor, overrides)
        if model_type == "gemma3":
            return _gemma3(config, {**processor, **overrides})
    except UnknownForm as error:
        raise ValueError(f"{folder} cannot be audited: {error}") from None
    try:
        generator = ImageSettings.from_checkpoint(folder, max_model_len=max_model_len)
    except ValueError:
        if "model_type" not in config or NemotronOmni.is_named("", config):
            raise
        known = "Nemotron Omni, Qwen's VL and Omni models, Qwen3.5, Gemma 3 and Gemma 4"
        raise ValueError(f"{folder} is a model of type {model_type!r}; the audit knows {known}") from None
    return Omni(NemotronOmni.of_config(config).tokens["image"], generator, learner_settings(folder))


def room(grids: Sequence[Grid]) -> int:
    """A context that holds these images in their frames."""
    return sum(grid.tokens + FRAME for grid in grids) + geometry.RESERVED_TOKENS


@dataclass(frozen=True)
class Omni(Model):
    """vLLM shares its context among a request's images, and the processor does not."""

    repaired = True
    tokens: Tokens
    generator_settings: ImageSettings
    learner_settings: ImageSettings

    def generator(self, sizes: Sequence[Size]) -> list[Grid]:
        return geometry.plan(sizes, self.generator_settings)

    def learner(self, sizes: Sequence[Size]) -> list[Grid]:
        return geometry.plan_unshared(sizes, self.learner_settings)

    def candidates(self, size: Size, tokens: int) -> list[Grid]:
        return _candidates(size, tokens, self.generator_settings)

    def context(self, sizes: Sequence[Size]) -> int | None:
        wanted, settings = self.learner(sizes), self.generator_settings
        if self.generator(sizes) == wanted:  # a dump's counts came from the generator's cache
            return None
        # From the second length on, no single image is limited by the context.
        length = max(room(wanted), settings.max_num_patches // MERGE**2 + geometry.RESERVED_TOKENS + 1)
        return length if geometry.plan(sizes, dataclasses.replace(settings, max_model_len=length)) == wanted else None

    def normalises_alike(self) -> bool:
        ours, theirs = (each.mean + each.std for each in (self.generator_settings, self.learner_settings))
        return all(abs(one - other) <= 1e-4 for one, other in zip(ours, theirs, strict=True))


_candidates = functools.lru_cache(maxsize=4096)(geometry.candidates)


class PixelRange(NamedTuple):
    """Qwen's rule: sides go to the nearest multiple of a token, unless the area then leaves its limits."""

    patch: int
    merge: int
    least: int
    most: int

    def grid(self, size: Size) -> Grid:
        if max(size) / min(size) > 200:
            raise ValueError("an image of {}x{} pixels is over 200 times as long as it is wide".format(*size))
        cell, area = self.patch * self.merge, math.prod(size)
        cells = [round(side / cell) for side in size]
        if math.prod(cells) * cell**2 > self.most:
            cells = [max(1, math.floor(side / math.sqrt(area / self.most) / cell)) for side in size]
        elif math.prod(cells) * cell**2 < self.least:
            cells = [math.ceil(side * math.sqrt(self.least / area) / cell) for side in size]
        return Grid(cells[0] * self.merge, cells[1] * self.merge, math.prod(cells))


class TokenBudget(NamedTuple):
    """Gemma 4's rule: every image is scaled, up or down, to the most whole tokens that its budget holds."""

    patch: int
    pooling: int
    budget: int

    def grid(self, size: Size) -> Grid:
        cell = self.patch * self.pooling
        scale = math.sqrt(self.budget * cell**2 / math.prod(size))
        rows, columns = (math.floor(scale * side / cell) for side in size)
        if not rows or not columns:
            length = min(max(size) // min(size), self.budget)
            rows, columns = (length, 1) if rows else (1, length)
        return Grid(rows * self.pooling, columns * self.pooling, rows * columns)


class Square(NamedTuple):
    """Gemma 3's rule: every image becomes the same square."""

    side: int  # in patches
    tokens: int

    def grid(self, size: Size) -> Grid:
        return Grid(self.side, self.side, self.tokens)


@dataclass(frozen=True)
class OneByOne(Model):
    """vLLM runs the checkpoint's processor on each image alone. Only its own arguments can make the sides differ."""

    tokens: Tokens
    generator_rule: PixelRange | TokenBudget | Square
    learner_rule: PixelRange | TokenBudget | Square

    def generator(self, sizes: Sequence[Size]) -> list[Grid]:
        return list(map(self.generator_rule.grid, sizes))

    def learner(self, sizes: Sequence[Size]) -> list[Grid]:
        return list(map(self.learner_rule.grid, sizes))


def _qwen(config: Mapping[str, Any], processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> Model:
    family = QwenVL.of_config(config)
    defaults = {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 1280}  # transformers' own
    if not processor:
        raise UnknownForm("it has no preprocessor_config.json, which holds the limits of an image's size")

    def rule(*sections: Mapping[str, Any]) -> PixelRange:
        limits = [
            _first(sections, name, f"size.{name}", f"size.{edge}_edge") or defaults[name]
            for name, edge in (("min_pixels", "shortest"), ("max_pixels", "longest"))
        ]
        return PixelRange(family.patch, family.merge, *limits)

    return OneByOne(family.tokens["image"], rule(overrides, processor), rule(processor))


def _gemma4(config: Mapping[str, Any], processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> Model:
    family = Gemma4.of_config(config)

    def rule(*sections: Mapping[str, Any]) -> TokenBudget:
        return TokenBudget(family.patch, family.pooling, _first(sections, "max_soft_tokens") or 280)

    return OneByOne(family.tokens["image"], rule(overrides, processor), rule(processor))


def _gemma3(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Model:
    if processor.get("do_pan_and_scan"):
        raise UnknownForm("`do_pan_and_scan` adds crops, which are not counted")
    tokens = Tokens(*(number(config, f"{name}_token_index", f"{name}_token_id") for name in ("image", "boi", "eoi")))
    side = number(config, "vision_config.image_size") // number(config, "vision_config.patch_size")
    rule = Square(side, number(config, "mm_tokens_per_image"))
    return OneByOne(tokens, rule, rule)


def _first(sections: Sequence[Mapping[str, Any]], *paths: str) -> int | None:
    for section in sections:
        try:
            return number(section, *paths)
        except UnknownForm:
            continue
    return None
