"""`Family`: all that the package knows about one family of models, and helpers for reading its config and batches."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..core.fit import Item, Media, fit
from ..core.runs import Run, Tokens, find_runs

# From an image's (height, width) in pixels to its (patches down, patches across, tokens). Raises `ValueError` for an
# image that the processor refuses.
ResizeRule = Callable[[tuple[int, int]], tuple[int, int, int]]


class UnknownForm(Exception):
    """A config or a batch that a family cannot read. A family that is not strict then warns, and runs unchecked."""


class Placeholder(NamedTuple):
    """A placeholder in a released model's vocabulary, for reading token ids where there is no model to ask."""

    family: str  # as reports name it
    kind: str  # "image", "video" or "sound"
    tokens: Tokens
    vocabulary: int | None = None  # a row with a larger id belongs to another model


class Family:
    """How to recognise a family's models and count their features. An instance holds one model's tokens and geometry.

    Attributes:
        name: what settings and reports call it.
        pattern: a regular expression that matches its model types, model classes and processor classes.
        released: the placeholders of its released models.
        spellings: for a strict family, the text of each kind of item's placeholder, for messages.
        media_arguments: the arguments of `forward` that carry media, with the pixels first.
        small_arguments: those of them that hold a few integers, which `items` gets on the host.
        in_nemo_rl: whether NeMo-RL's batches for it are known, so that the driver checks them.
        strict: whether this package inserts its media, with `encode`, and refuses whatever it cannot verify.
            Otherwise the model inserts them, and only a certain misfit raises.
        model_classes: for a strict family, the names of its model classes.
        architectures: for a strict family, the labels in a config for which AutoModel builds one of those classes.
        adds_frame: whether the generator adds a run's frame when it expands a placeholder. Else the template has it.
        hears: whether the model has a sound encoder.
        tower: for a strict family, the model's attribute for its vision tower, if the feature cache may replace it.
        example: for any other, what `doctor` gives the config class, and one image's arguments for `forward`.
        tokens: the placeholder and its frame, for each kind of item.
        fills_by_type: whether AutoModel's class finds its slots by `mm_token_type_ids`, and not by the ids.
        made_from_types: the argument of `forward` that the model otherwise works out from those types, if any.
        has_axes: whether an image's tokens have positions of height and width.
    """

    name: ClassVar[str]
    pattern: ClassVar[str]
    released: ClassVar[tuple[Placeholder, ...]] = ()
    spellings: ClassVar[Mapping[str, str]] = {}
    media_arguments: ClassVar[tuple[str, ...]]
    small_arguments: ClassVar[tuple[str, ...]] = ()
    in_nemo_rl: ClassVar[bool] = False
    strict: ClassVar[bool] = False
    model_classes: ClassVar[tuple[str, ...]] = ()
    architectures: ClassVar[tuple[str, ...]] = ()
    adds_frame: ClassVar[bool] = True
    tower: ClassVar[str | None] = None
    example: ClassVar[tuple[dict[str, Any], dict[str, Any]]]
    tokens: Mapping[str, Tokens]
    fills_by_type: bool = False
    made_from_types: str = ""
    has_axes: ClassVar[bool] = False
    hears: bool = False

    @classmethod
    def is_named(cls, class_name: str, config: Mapping[str, Any]) -> bool:
        """Whether the name of a model's or a processor's class, or a checkpoint's `config`, is this family's."""
        names = f"{class_name} {config.get('model_type')} {config.get('architectures')}"
        return re.search(cls.pattern, names, re.IGNORECASE) is not None

    @classmethod
    def of_config(cls, config: Any) -> Self:
        """The family with the values of a config object or a config.json. Raises `UnknownForm` if one is missing."""
        return cls()

    @classmethod
    def of_model(cls, model: Any) -> Self:
        """The family with this model's token ids and geometry."""
        return cls.of_config(getattr(model, "config", None))

    @classmethod
    def of_processor(cls, processor: Any, config: Mapping[str, Any]) -> Self | None:
        """The family with this processor's token ids, or None if the processor does not show that it is this one's."""
        return None

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        """The batch's items, as one `Media` for each kind that it has. Never reads a tensor's values.

        Args:
            given: the `media_arguments` that are not empty.
            host: the `small_arguments` among them, as arrays.

        Raises:
            UnknownForm, AlignmentError: the arguments cannot be counted, or contradict each other.
        """
        raise UnknownForm("its batches are not known")

    def images(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Item]:
        """A checked family's `items` as one list. It is empty without pixels, and `items` is then not called."""
        found = self.items(given, host) if self.media_arguments[0] in given else []
        return [item for media in found for item in media.items]

    def runs(self, ids: np.ndarray, slots: np.ndarray | None = None) -> list[Run]:
        """One run for each image in `ids`, [rows, length]. If `slots` is given, it says which placeholders count."""
        return find_runs(ids, self.tokens["image"], has_media=True, valid=slots)

    def fit(self, runs: Sequence[Run], items: Sequence[Item]) -> None:
        """Raises `AlignmentError` if the model's own insertion is certain to misplace an image."""
        if not hold_whole_items(runs, [item.features or 0 for item in items]):
            fit(runs, items)

    def resize_rule(self, processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> ResizeRule:
        """How a `processor` config with these `overrides` sizes one image. Optional. May raise `UnknownForm`."""
        raise NotImplementedError

    @staticmethod
    def sound_padding(processor: Any, samples: int) -> int:
        """How many zeros vLLM appends to a sound of so many `samples` before it gives it to this `processor`."""
        return 0

    def encode(self, model: Any, media: Media, embeds: Any) -> list[Any]:
        """The features of all of `media`'s entries in order, as tensors of [..., hidden], for the text's `embeds`."""
        raise NotImplementedError

    @classmethod
    def changes(cls, module: ModuleType) -> list[str]:
        """How this release of the model's module differs from those that `encode` was written for."""
        return []

    def backbone(self, model: Any) -> Any:
        """The module that holds the language model's `layers`, for router replay."""
        raise NotImplementedError

    def embedding(self, model: Any) -> Any:
        """The module whose output the features are put into."""
        return model.get_input_embeddings()


def whole_images(counts: list[int], sizes: Iterable[Sequence[int]], pixels: Any) -> list[Media]:
    """What `items` returns for images of one entry each, with these feature `counts` and (height, width) `sizes`."""
    items = [Item(counts[index], tuple(size), (index,)) for index, size in enumerate(sizes)]
    return [Media("image", items, counts, pixels)]


def hold_whole_items(runs: Sequence[Run], features: Sequence[int]) -> bool:
    """Whether the runs take all the `features`, and split no item. A template may put neighbours into one run."""
    ends = set(accumulate(run.length for run in runs))
    return sum(features) == max(ends, default=0) and ends <= set(accumulate(features))


def value_at(config: Any, path: str) -> Any:
    """A config's value at a `path` such as "vision_config.patch_size", or None."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
    return config


def number(config: Any, *paths: str, default: int | None = None) -> int:
    """The whole number at the first of `paths` that has one, or else `default`. Raises `UnknownForm` without either."""
    for value in (*(value_at(config, path) for path in paths), default):
        if isinstance(value, int):
            return value
    raise UnknownForm(f"its config has no `{paths[0]}`")


def shaped(arguments: Mapping[str, Any], name: str, *shape: int | None) -> Any:
    """The array or tensor `name`. Raises `UnknownForm` unless it has `shape`, in which None stands for any length."""
    value = arguments.get(name)
    if value is None:
        raise UnknownForm(f"its pixels came without `{name}`")
    found = getattr(value, "shape", None)
    if found is None:
        raise UnknownForm(f"`{name}` is a {type(value).__name__}")
    if len(found) != len(shape) or any(wanted not in (None, each) for wanted, each in zip(shape, found, strict=True)):
        raise UnknownForm(f"`{name}` is not shaped [{', '.join(str(each or 'n') for each in shape)}]")
    return value
