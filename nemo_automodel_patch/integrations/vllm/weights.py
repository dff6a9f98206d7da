"""Follows vLLM's loads, refits and sleeps, and tells the model's `Ledger` of each."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from ... import settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import CheckpointError
from .contents import ENCODERS_OF
from .engine import MODEL, vllm_class
from .ledger import LEDGER, Ledger

_LOADERS = "model_executor.model_loader"


def install(module: ModuleType, edits: Edits) -> None:
    model_class = required(module, MODEL)
    current_config = vllm_class("config", "get_current_vllm_config_or_none")
    utils, reload = (importlib.import_module(f"vllm.{_LOADERS}.{name}") for name in ("utils", "reload.layerwise"))
    watched_workers: set[str] = set()

    def ledger_of(model: Any, *, loaded: bool) -> Ledger | None:
        while hasattr(model, "unwrap"):  # with CUDA graphs, a trainer holds vLLM's wrapper of the model
            model = model.unwrap()
        media = model.model_config.multimodal_config if isinstance(model, model_class) else None
        if media is None or not any(map(media.get_limit_per_prompt, ENCODERS_OF)):  # it has no encoders then
            return None
        if LEDGER not in vars(model) or not getattr(model, LEDGER).edits.active:
            setattr(model, LEDGER, Ledger(model, edits, loaded=loaded))
        if (config := current_config()) and config.parallel_config.worker_cls not in watched_workers:
            watched_workers.add(config.parallel_config.worker_cls)
            _watch_sleep(pkgutil.resolve_name(config.parallel_config.worker_cls), edits)
        return getattr(model, LEDGER)

    def load(call: Call) -> Any:
        if (ledger := ledger_of(call["self"], loaded=False)) is None:
            return call()
        with ledger.loading(call["weights"]) as call["weights"]:
            return call()

    def load_dummy(call: Call) -> Any:
        ledger_of(call["model"], loaded=False)
        return call()

    def begin_layerwise(call: Call) -> Any:
        # vLLM would count the tensors of a reload that failed as this one's, and close half-filled layers early.
        if (ledger := ledger_of(call["model"], loaded=True)) and ledger.has_failed:
            ledger.has_failed = False
            for layer in map(reload.get_layerwise_info, call["model"].modules()):
                layer.loaded_weights.clear()
                layer.load_numel = 0
        return call()

    def finish(call: Call) -> Any:
        result = call()
        # A model that has no ledger yet was filled by a loader that goes around `load_weights`.
        if ledger := ledger_of(call["model"], loaded=True):
            ledger.end_refit()
            # In a refit, vLLM and the trainer have more to do, so the front end raises once they have returned.
            is_starting = call["model"].training
            if (is_starting or settings.reporting()) and (error := ledger.take_error()):
                raise CheckpointError(error)
        return result

    def finish_layerwise(call: Call) -> Any:
        result = finish(call)
        # The bias of a layer that was not sent keeps the reload's loader, which ignores every later refit in place.
        if ledger_of(call["model"], loaded=True):
            for parameter in call["model"].parameters():
                if getattr(getattr(parameter, "weight_loader", None), "__name__", "") == "online_process_loader":
                    parameter.weight_loader = parameter.weight_loader.__wrapped__
        return result

    dummy_loader = vllm_class(f"{_LOADERS}.dummy_loader", "DummyModelLoader")
    wrap(edits, model_class, "load_weights", load, "self weights", report=load)
    wrap(edits, dummy_loader, "load_weights", load_dummy, "model", report=load_dummy)
    wrap(edits, reload, "initialize_layerwise_reload", begin_layerwise, "model")
    wrap(edits, reload, "finalize_layerwise_processing", finish_layerwise, "model", report=finish)
    wrap(edits, utils, "process_weights_after_loading", finish, "model", report=finish)


def _watch_sleep(worker_class: type, edits: Edits) -> None:
    def sleep(call: Call) -> Any:
        if ledger := getattr(call["self"].get_model(), LEDGER, None):
            ledger.fall_asleep(discards=call["level"] >= 2)
        return call()

    def wake_up(call: Call) -> Any:
        result = call()
        if "weights" in (call["tags"] or ["weights"]) and (ledger := getattr(call["self"].get_model(), LEDGER, None)):
            ledger.wake_up()
        return result

    wrap(edits, worker_class, "sleep", sleep, "self level", report=sleep)
    wrap(edits, worker_class, "wake_up", wake_up, "self tags", report=wake_up)
