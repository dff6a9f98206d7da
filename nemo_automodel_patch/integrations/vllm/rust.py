"""Refuses media that come through vLLM's Rust front end, where none of our checks of a request can run.

Text needs none of them. An `LLM` or an `AsyncLLM` keeps its Python front end whatever the setting, and marks its media.
"""

import importlib
from types import ModuleType
from typing import Any

from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...errors import UnsupportedUpstreamError
from .engine import MODEL, REFUSES, input_processor_class, serves, vllm_class

_MARK = ":checked"


def install(module: ModuleType, edits: Edits) -> None:
    variables = importlib.import_module("vllm.envs")
    class_of = vllm_class("model_executor.model_loader", "get_model_cls")

    def mark(call: Call) -> Any:
        request = call()
        if variables.VLLM_USE_RUST_FRONTEND and serves(call["self"].renderer, module):
            for feature in request.mm_features or ():
                feature.identifier += _MARK
        return request

    def admit(call: Call) -> Any:
        if not variables.VLLM_USE_RUST_FRONTEND:
            return call()
        is_unchecked = any(_MARK not in feature.identifier for feature in call["request"].mm_features or ())
        if is_unchecked and issubclass(class_of(call["self"].vllm_config.model_config), getattr(module, MODEL)):
            # The core fails this one request, and goes on.
            raise UnsupportedUpstreamError(
                f"{REFUSES}its media came through vLLM's Rust front end, where they cannot be checked.\n"
                "Fix: start the server with VLLM_USE_RUST_FRONTEND=0."
            )
        return call()

    wrap(edits, input_processor_class(), "process_inputs", mark, "self", report=mark)
    wrap(edits, vllm_class("v1.engine.core", "EngineCore"), "preprocess_add_request", admit, "self request", admit)
