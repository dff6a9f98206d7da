"""All that the package needs to know about one family of models.

A `Family` has its media inserted by us. A `CheckedFamily` keeps its own insertion, and is only checked before it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from .. import settings
from ..core.fit import Item, Media, fit
from ..core.runs import Run, Tokens, find_runs


class UnknownForm(Exception):
    """A config or a batch of a `CheckedFamily` that we cannot read. The job is warned, and runs unchecked."""


class BaseFamily(ABC):
    """How to recognise a family's models and count their features. An instance holds one model's geometry.

    Attributes:
        pattern: a regular expression that its model type, architectures or processor's class name match.
        media_arguments: the arguments of `forward` that carry media, with the pixels first.
        small_arguments: those of them that hold a few integers, which `items` gets on the host.
        tokens: the placeholder and its frame, for each kind of item.
    """

    pattern: ClassVar[str]
    media_arguments: ClassVar[tuple[str, ...]]
    small_arguments: ClassVar[tuple[str, ...]] = ()
    tokens: Mapping[str, Tokens]

    @abstractmethod
    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        """The batch's items by kind, from the `given` media arguments. Never reads a tensor's values."""

    @classmethod
    def is_named(cls, processor_class: str, config: Mapping[str, Any]) -> bool:
        """Whether a processor's class name, or its checkpoint's `config`, is this family's."""
        names = f"{processor_class} {config.get('model_type')} {config.get('architectures')}"
        return re.search(cls.pattern, names, re.IGNORECASE) is not None

    @classmethod
    def of_processor(cls, processor: Any, config: Mapping[str, Any]) -> Self | None:
        """The family from a processor and its checkpoint's `config`, or None if they are another model's."""
        return None


class Family(BaseFamily):
    """A family under strict insertion: its media never reach the model's own. Name it in `activation/table.py`.

    Attributes:
        model_classes: the names of its model classes. The first is the one that is patched.
        tower: the model's attribute for its vision tower, if the feature cache may stand in for it.
    """

    model_classes: ClassVar[tuple[str, ...]]
    tower: ClassVar[str | None] = None

    @abstractmethod
    def encode(self, model: Any, media: Media, embeds: Any) -> list[Any]:
        """The features of all of `media`'s entries in order, as tensors of [..., hidden], for the text's `embeds`."""

    @classmethod
    def of_model(cls, model: Any) -> Self:
        """The family with this model's token ids and geometry."""
        return cls()

    @classmethod
    def changes(cls, module: ModuleType) -> list[str]:
        """How this release of the model's module differs from those that `encode` was written for."""
        return []

    def embedding(self, model: Any) -> Any:
        """The module whose output the features are put into."""
        return model.get_input_embeddings()

    def global_masks(self, arguments: Mapping[str, Any]) -> dict[int, Any]:
        """By placeholder id, the model's own masks of the whole batch, where context parallelism shards the ids."""
        return {}


class CheckedFamily(BaseFamily):
    """A family whose images are checked, and then inserted by the model itself.

    `items` returns no `Media` for a batch without pixels, and raises `UnknownForm` for a form that it cannot count.

    Attributes:
        name: what the setting that turns families off calls it. It is its file's name, with hyphens.
        example: for `doctor`, what the config class needs beside its defaults, and one image's arguments.
        fills_by_type: whether the model finds its slots by `mm_token_type_ids`, where it has them, and not by the ids.
    """

    name: ClassVar[str]
    example: ClassVar[tuple[dict[str, Any], dict[str, Any]]]
    fills_by_type: bool = False

    @classmethod
    @abstractmethod
    def of_config(cls, config: Any) -> Self:
        """The family of a config, or of the mapping in a config.json. Raises `UnknownForm` if a value is missing."""

    @classmethod
    def of_model(cls, model: Any) -> Self:
        """The same from a model."""
        return cls.of_config(getattr(model, "config", None))

    @classmethod
    def of_processor(cls, processor: Any, config: Mapping[str, Any]) -> Self | None:
        """The config alone decides, so a job without one, or with one that we cannot read, is not ours."""
        if cls.name in settings.families_off() or not cls.is_named(type(processor).__name__, config):
            return None
        try:
            return cls.of_config(config)
        except UnknownForm:
            return None

    def runs(self, ids: np.ndarray, slots: np.ndarray | None = None) -> list[Run]:
        """One run for each image in `ids`, [rows, length]. `slots` is as `valid` is for `find_runs`."""
        return find_runs(ids, self.tokens["image"], has_media=True, valid=slots)

    def fit(self, runs: Sequence[Run], items: Sequence[Item]) -> None:
        """Raises `AlignmentError` if the model's own insertion is certain to misplace an image."""
        if not hold_whole_items(runs, [item.features or 0 for item in items]):
            fit(runs, items)


def hold_whole_items(runs: Sequence[Run], features: Sequence[int]) -> bool:
    """Whether the runs take all the `features`, and split no item. A template may put neighbours into one run."""
    ends = set(accumulate(run.length for run in runs))
    return sum(features) == max(ends, default=0) and ends <= set(accumulate(features))


def value_at(config: Any, path: str) -> Any:
    """A config's value at a `path` such as "vision_config.patch_size", or None."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
    return config


def number(config: Any, *paths: str) -> int:
    """The whole number at the first of `paths` that has one."""
    for path in paths:
        if isinstance(value := value_at(config, path), int):
            return value
    raise UnknownForm(f"its config has no `{paths[0]}`")


def shaped(arguments: Mapping[str, Any], name: str, *shape: int | None) -> Any:
    """The argument `name`, if it is an array or a tensor of `shape`, where None stands for any length."""
    value = arguments.get(name)
    if value is None:
        raise UnknownForm(f"its pixels came without `{name}`")
    found = getattr(value, "shape", None)
    if found is None:
        raise UnknownForm(f"`{name}` is a {type(value).__name__}")
    if len(found) != len(shape) or any(wanted not in (None, each) for wanted, each in zip(shape, found, strict=True)):
        raise UnknownForm(f"`{name}` is not shaped [{', '.join(str(each or 'n') for each in shape)}]")
    return value
