"""Finds a model's family among those of the table of patches."""

from typing import Any

from ..activation.control import families


def family_of_model(model: Any) -> Any:
    """The family of a model whose `forward` is strict, or None."""
    classes = {cls.__name__ for cls in type(model).__mro__}
    return next((each.of_model(model) for each in families().values() if classes & set(each.model_classes)), None)
