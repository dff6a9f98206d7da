"""The names by which our patches find their way around vLLM."""

import importlib
from types import ModuleType
from typing import Any

from ...activation.wrapping import required

MODEL, PROCESSOR = "NemotronH_Nano_VL_V2", "NanoNemotronVLMultiModalProcessor"


def vllm_class(module: str, name: str) -> Any:
    return required(importlib.import_module(f"vllm.{module}"), name)


def input_processor_class() -> Any:
    return vllm_class("v1.engine.input_processor", "InputProcessor")


def serves(renderer: Any, module: ModuleType) -> bool:
    """Whether this front end is for the model that `module` defines. A process may hold engines of several."""
    return isinstance(getattr(renderer, "mm_processor", None), getattr(module, PROCESSOR))
