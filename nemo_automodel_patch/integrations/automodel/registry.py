"""Decides what AutoModel's loaders build for an Omni checkpoint. Every job imports this, so it stays light."""

import contextlib
import logging
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from ... import settings
from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call, wrap
from ...errors import UnsupportedUpstreamError, log, refusal, warn_once
from ...families.nemotron_omni import MODULE, NANO, SUPER, NemotronOmni

_OWN_CLASS, _COMPOSITE = NemotronOmni.model_classes


def install_guard(registry: ModuleType, edits: Edits) -> None:
    """Stops an AutoModel that builds these checkpoints from a class that strict insertion never sees."""
    _stand_aside_in_report_mode()
    for architecture in (NANO, SUPER):
        home = tuple(registry.MODEL_ARCH_MAPPING.get(architecture, (MODULE, _OWN_CLASS))[:2])
        if home != (MODULE, _OWN_CLASS):
            error = refusal(architecture, f"AutoModel now builds it from {'.'.join(home)}")
            edits.set_item(registry.ModelRegistry.model_arch_name_to_cls._extra, architecture, _unbuildable(error))


def install_composite(registry: ModuleType, edits: Edits) -> None:
    """Registers the composite for Super, and for Nano too if the setting prefers it, without importing it."""
    _stand_aside_in_report_mode()
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING, AutoConfig

    from ...model.config import NanoOmniConfig, NemotronHOmniConfig

    mapping: Any = getattr(getattr(registry, "ModelRegistry", None), "model_arch_name_to_cls", None)
    # `ModelRegistry.register` would need the class itself, and importing it takes seconds.
    if not all(isinstance(getattr(mapping, table, None), dict) for table in ("_auto_map", "_loaded")):
        raise UnsupportedUpstreamError("its `ModelRegistry` has no lazy table of architectures")
    configs = {SUPER: NemotronHOmniConfig, NANO: NanoOmniConfig}
    if not settings.prefer_composite():
        if SUPER in mapping.keys():  # noqa: SIM118 (`in` alone would import the model)
            raise NotNeeded(f"AutoModel has its own class for {SUPER}; {settings.COMPOSITE}=1 chooses ours")
        del configs[NANO]

    # transformers' own config must stay, for its own class. Ours can start from it.
    added = {config.model_type: config for config in configs.values() if config.model_type not in CONFIG_MAPPING}
    if added:
        wrap(edits, AutoConfig, "from_pretrained", partial(_own_config_first, added, CONFIG_MAPPING._extra_content))
    wrap(edits, type(registry.ModelRegistry), "resolve_custom_model_cls", _composite_or_own_code, "config")
    for model_type, config in added.items():
        edits.set_item(CONFIG_MAPPING._extra_content, model_type, config)
    for architecture in configs:
        edits.set_item(mapping._auto_map, architecture, (__name__, _COMPOSITE))
        mapping._loaded.pop(architecture, None)
        edits.on_undo(lambda name=architecture: mapping._loaded.pop(name, None))  # type: ignore[misc]


def _stand_aside_in_report_mode() -> None:
    if settings.reporting():
        raise NotNeeded("in report mode, AutoModel builds what it builds on stock")


def _own_config_first(ours: dict[str, Any], registered: dict[str, Any], call: Call) -> Any:
    """Loads a trusted checkpoint's own config class first. transformers would prefer the one that we registered."""
    if not call.get("trust_remote_code"):
        return call()
    hidden = {name: registered.pop(name) for name, config in ours.items() if registered.get(name) is config}
    try:
        with contextlib.suppress(ImportError, OSError, ValueError):  # it has no code that loads; ours may still do
            return call()
    finally:
        registered.update(hidden)
    return call()


def _composite_or_own_code(call: Call) -> Any:
    """Returns None, which selects a trusted checkpoint's own code, if the composite cannot build that checkpoint."""
    from ...model.config import obstacle

    cls, config = call(), call["config"]
    if getattr(cls, "__name__", None) != _COMPOSITE or not type(config).__module__.startswith("transformers_modules"):
        return cls
    why = getattr(cls, "error", None) or obstacle(config)
    if why:
        warn_once(f"The checkpoint's own code runs, and its images are NOT checked. The composite cannot: {why}")
    return None if why else cls


def __getattr__(name: str) -> type:
    """Imports the composite on demand. If that fails, returns a class that raises: AutoModel would hide the error."""
    if name != _COMPOSITE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ...model.composite import NemotronHOmniForCausalLM
    except Exception as error:
        message = f"nemo-automodel-patch cannot build {_COMPOSITE}: {type(error).__name__}: {error}"
        log(message, logging.ERROR, error)
        return _unbuildable(UnsupportedUpstreamError(message), _COMPOSITE)
    return NemotronHOmniForCausalLM


def _unbuildable(error: Exception, name: str = "Unprotected") -> type:
    """Stands in for a model class, and raises `error` when it is built."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise error

    return type(name, (), dict.fromkeys(["__init__", "from_config", "from_pretrained"], refuse) | {"error": error})
