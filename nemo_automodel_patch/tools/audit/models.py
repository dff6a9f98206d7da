"""The grid that each side gives an image, for each family of models, from a checkpoint's JSON files alone."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

from ...core.images import Size
from ...core.runs import Tokens
from ...families.family import Family, ResizeRule, UnknownForm
from ...families.registry import FAMILIES, family_named
from ...media.image import geometry
from ...media.image.settings import Grid, ImageSettings, learner_settings
from ...media.settings import MERGE, read_json

FRAME = 2  # tokens around each image's run


@dataclass(frozen=True)
class Model:
    """How the generator and the learner size one model's images. This class suits a model that sizes each alone.

    Attributes:
        generator, learner: from the sizes of one request's images to their grids on that side. Each raises
            `ValueError` if its side refuses them.
    """

    repaired: ClassVar[bool] = False  # whether this package can remake the generator's images for the learner
    tokens: Tokens
    generator: Callable[[Sequence[Size]], list[Grid]]
    learner: Callable[[Sequence[Size]], list[Grid]]

    def candidates(self, size: Size, tokens: int) -> list[Grid]:
        """Every grid of `tokens` tokens that the generator could have given this image."""
        return [grid for grid in self.generator([size]) if grid.tokens == tokens]

    def context(self, sizes: Sequence[Size]) -> int | None:
        """A `max_model_len` at which both sides would agree, or None if a longer context would not help."""
        return None

    def normalises_alike(self) -> bool:
        """Whether both sides scale pixels with the same mean and standard deviation."""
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
    sized_alone = [each for each in FAMILIES if each.resize_rule is not Family.resize_rule]
    strict, named = next(each for each in FAMILIES if each.strict), family_named("", config)
    if named in sized_alone:
        try:
            family = named.of_config(config)
            rules = family.resize_rule(processor, overrides), family.resize_rule(processor, {})
        except UnknownForm as error:
            raise ValueError(f"{folder} cannot be audited: {error}") from None
        return Model(family.tokens["image"], *(partial(_one_by_one, rule) for rule in rules))
    try:  # a checkpoint of any name will do, if it has these settings
        generator = ImageSettings.from_checkpoint(folder, max_model_len=max_model_len)
    except ValueError:
        if "model_type" not in config or named is strict:
            raise
        known = ", ".join(dict.fromkeys(one.family for each in (strict, *sized_alone) for one in each.released))
        raise ValueError(f"{folder} is a model of type {config['model_type']!r}; the audit knows {known}") from None
    learner = learner_settings(folder)
    plans = partial(geometry.plan, settings=generator), partial(geometry.plan_unshared, settings=learner)
    return SharedContext(strict.of_config(config).tokens["image"], *plans, generator, learner)


def room(grids: Sequence[Grid]) -> int:
    """The shortest `max_model_len` that holds these images with their framing tokens."""
    return sum(grid.tokens + FRAME for grid in grids) + geometry.RESERVED_TOKENS


@dataclass(frozen=True)
class SharedContext(Model):
    """A model for which vLLM shares its context among a request's images, while the processor sizes each alone."""

    repaired = True
    generator_settings: ImageSettings
    learner_settings: ImageSettings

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


_candidates = lru_cache(maxsize=4096)(geometry.candidates)


def _one_by_one(rule: ResizeRule, sizes: Sequence[Size]) -> list[Grid]:
    return [Grid(*rule(size)) for size in sizes]
