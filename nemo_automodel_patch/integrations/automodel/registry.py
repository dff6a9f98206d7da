"""Lets AutoModel's loaders find the composite model. Every job imports the registry, so the model loads on use."""

import logging
from types import ModuleType
from typing import Any

from ... import settings
from ...activation.edits import Edits, NotNeeded
from ...errors import UnsupportedUpstreamError, unbuildable

_CLASS = "NemotronHOmniForCausalLM"

logger = logging.getLogger("nemo_automodel_patch")


def install(module: ModuleType, edits: Edits) -> None:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    from ...model.config import NANO, SUPER, NanoOmniConfig, NemotronHOmniConfig

    mapping: Any = getattr(getattr(module, "ModelRegistry", None), "model_arch_name_to_cls", None)
    # `ModelRegistry.register` would need the class itself, and importing it takes seconds.
    if not all(isinstance(getattr(mapping, table, None), dict) for table in ("_auto_map", "_loaded")):
        raise UnsupportedUpstreamError("its `ModelRegistry` has no lazy table of architectures")
    configs = {SUPER: NemotronHOmniConfig, NANO: NanoOmniConfig}
    if not settings.prefer_composite():
        if SUPER in mapping.keys():  # noqa: SIM118 (`in` alone would import the model)
            raise NotNeeded(f"AutoModel has its own class for {SUPER}; {settings.COMPOSITE}=1 chooses ours")
        del configs[NANO]

    for architecture, config in configs.items():
        edits.set_item(mapping._auto_map, architecture, (__name__, _CLASS))
        mapping._loaded.pop(architecture, None)
        edits.on_undo(lambda name=architecture: mapping._loaded.pop(name, None))  # type: ignore[misc]
        # transformers' own config must stay, for its own class. Ours can start from it.
        if config.model_type not in CONFIG_MAPPING:
            edits.set_item(CONFIG_MAPPING._extra_content, config.model_type, config)


def __getattr__(name: str) -> type:
    """The registry would swallow a failed import and fall back to the checkpoint's code, which we do not protect."""
    if name != _CLASS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ...model.composite import NemotronHOmniForCausalLM
    except Exception as error:
        message = f"nemo-automodel-patch cannot build {_CLASS}: {type(error).__name__}: {error}"
        logger.exception(message)
        return unbuildable(_CLASS, UnsupportedUpstreamError(message))
    return NemotronHOmniForCausalLM
