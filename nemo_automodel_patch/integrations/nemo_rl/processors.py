"""Wraps NeMo-RL's data processors, which recipes find by name in a registry."""

from types import ModuleType

from ...activation.edits import Edits
from ...activation.wrapping import Handler, required, wrap


def wrap_processor(edits: Edits, module: ModuleType, name: str, handler: Handler, needs: str = "") -> None:
    """Wraps a data processor in both modes, both in its module and in NeMo-RL's registry."""
    original = required(module, name)
    wrap(edits, module, name, handler, needs, report=handler)
    registry = getattr(module, "PROCESSOR_REGISTRY", {})
    for key in [key for key, function in registry.items() if function is original]:
        edits.set_item(registry, key, getattr(module, name))
