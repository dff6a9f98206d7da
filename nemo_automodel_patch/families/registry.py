"""The list of all families, and the ways to find one in it."""

from collections.abc import Mapping
from typing import Any

from .family import Family
from .gemma import Gemma3, Gemma4
from .kimi_vl import KimiK25, KimiVL
from .llama_nemotron_vl import LlamaNemotronVL
from .mistral import Mistral
from .nemotron_omni import NemotronOmni
from .qwen_vl import Qwen2VL, QwenVL

FAMILIES: list[type[Family]] = [
    NemotronOmni,
    QwenVL,
    Qwen2VL,
    Gemma3,
    Gemma4,
    Mistral,
    KimiVL,
    KimiK25,
    LlamaNemotronVL,
]


def family_named(class_name: str, config: Mapping[str, Any]) -> type[Family] | None:
    """The family of a model's or a processor's class name, or of a checkpoint's `config`. None if there is none."""
    return next((family for family in FAMILIES if family.is_named(class_name, config)), None)


def family_of_class(name: str) -> type[Family]:
    """The family of a model class that the table of patches names."""
    return next(family for family in FAMILIES if family.is_named(name, {}))


def family_of_model(model: Any) -> Any:
    """The strict family of a model, with that model's tokens and geometry. None for any other model."""
    classes = {cls.__name__ for cls in type(model).__mro__}
    return next((family.of_model(model) for family in FAMILIES if classes & set(family.model_classes)), None)
