"""All that the package needs to know about one family of models.

A `Family` has its media inserted by us. A `CheckedFamily` keeps its own insertion, and is only checked before it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ..core.fit import Media
from ..core.runs import Tokens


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
        name: how `status()` and the setting that turns families off call it.
    """

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        """The family with the token ids and geometry of a config.json. Raises `UnknownForm` if it lacks one."""

    @classmethod
    def of_processor(cls, processor: Any, config: Mapping[str, Any]) -> Self | None:
        """The config alone decides, so a job without one, or with one that we cannot read, is not ours."""
        if not cls.is_named(type(processor).__name__, config):
            return None
        try:
            return cls.of_config(config)
        except UnknownForm:
            return None


def number(config: Mapping[str, Any], *paths: str) -> int:
    """The whole number at the first of `paths` that has one, such as "vision_config.patch_size"."""
    for path in paths:
        value: Any = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, int):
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
