"""All that strict insertion needs to know about one family of models."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ..core.fit import Media
from ..core.runs import Tokens


class Family(ABC):
    """Subclass this, and name the subclass in `activation/table.py`. An instance holds one model's geometry.

    Attributes:
        pattern: a regular expression that its model type, architectures or processor's class name match.
        model_classes: the names of its model classes. The first is the one that is patched.
        media_arguments: the arguments of `forward` that carry media. They never reach the model's own insertion.
        small_arguments: those of them that hold a few integers, which `items` gets on the host.
        tower: the model's attribute for its vision tower, if the feature cache may stand in for it.
        tokens: the placeholder and its frame, for each kind of item.
    """

    pattern: ClassVar[str]
    model_classes: ClassVar[tuple[str, ...]]
    media_arguments: ClassVar[tuple[str, ...]]
    small_arguments: ClassVar[tuple[str, ...]] = ()
    tower: ClassVar[str | None] = None
    tokens: Mapping[str, Tokens]

    @abstractmethod
    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        """The batch's items by kind, from the `given` media arguments. Never reads a tensor's values."""

    @abstractmethod
    def encode(self, model: Any, media: Media, embeds: Any) -> list[Any]:
        """The features of all of `media`'s entries in order, as tensors of [..., hidden], for the text's `embeds`."""

    @classmethod
    def is_named(cls, processor_class: str, config: Mapping[str, Any]) -> bool:
        """Whether a processor's class name, or its checkpoint's `config`, is this family's."""
        names = f"{processor_class} {config.get('model_type')} {config.get('architectures')}"
        return re.search(cls.pattern, names, re.IGNORECASE) is not None

    @classmethod
    def of_model(cls, model: Any) -> Self:
        """The family with this model's token ids and geometry."""
        return cls()

    @classmethod
    def of_processor(cls, processor: Any, config: Mapping[str, Any]) -> Self | None:
        """The same from a processor and its checkpoint's `config`, or None if they are another model's."""
        return None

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
