"""Makes an RL learner see the same media as the generator did, or stop and say why.

Every interpreter in the environment imports this file at start-up, so it imports nothing itself.
"""

__version__ = "0.4.0"

_HOMES = {
    "AlignmentError": "errors",
    "NemotronHOmniForCausalLM": "model.composite",
    "apply": "activation.control",
    "enable_fsdp_vision": "fsdp.opt_in",
    "revert": "activation.control",
    "status": "activation.control",
}
__all__ = ["AlignmentError", "NemotronHOmniForCausalLM", "apply", "enable_fsdp_vision", "revert", "status"]

TYPE_CHECKING = False  # Importing `typing` would spend the whole start-up budget.
if TYPE_CHECKING:
    from .activation.control import apply, revert, status
    from .errors import AlignmentError
    from .fsdp.opt_in import enable_fsdp_vision
    from .model.composite import NemotronHOmniForCausalLM


def __getattr__(name: str) -> object:
    if name not in (*_HOMES, "checkpoint", "rollout"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
