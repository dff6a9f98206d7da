"""Asks vLLM's workers whether their encoders have changed, whether they are whole, and what they make of a probe.

The questions are methods of the worker class, because vLLM sends a function only if insecure pickling is switched on.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from einops import rearrange

from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...media.image.settings import ImageSettings
from ...media.pixels import normalise
from ...rollout.probe import probe_picture
from . import taps
from .engine import input_processor_class, refuse, serves, vllm_class
from .weights import LEDGER

_REPORT, _ENCODE = "nemo_automodel_patch_report_encoders", "nemo_automodel_patch_encode_probe"
START_TAPS, FINISH_TAPS = "nemo_automodel_patch_start_taps", "nemo_automodel_patch_finish_taps"
_KNOWN = "_nemo_automodel_patch_encoders"  # on the input processor

Report = tuple[bool, dict[str, str]]  # one worker's: whether cached features are outdated, and `Ledger.faults`


@dataclasses.dataclass
class _Known:
    """What a front end knows of its engine's encoders."""

    version: int = 0  # counts their changes
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    current: bool = False

    def learn(self, engine: Any, reports: list[Report]) -> bool:
        """Takes in the workers' reports. Returns whether the engine's cache of features is to be reset now.

        A reset would take their features from running requests, so later requests also name their media anew.
        """
        outdated = any(report[0] for report in reports)
        self.version += outdated
        self.faults = {modality: why for report in reports for modality, why in report[1].items()}
        self.current = True
        return outdated and not engine.output_processor.has_unfinished_requests()


def install(module: ModuleType, edits: Edits) -> None:
    def may_refit(call: Call) -> bool:
        return call["method"] not in (_REPORT, _ENCODE, START_TAPS, FINISH_TAPS) and serves(
            call["self"].renderer, module
        )

    def must_ask(engine: Any) -> bool:
        # A model in this very process can be refitted without any call through the engine.
        is_local = hasattr(getattr(engine, "model_executor", None), "driver_worker")
        return serves(engine.renderer, module) and (is_local or not _known(engine.input_processor).current)

    def rpc(call: Call) -> Any:
        if not may_refit(call):
            return call()
        with _outdated_on_failure(call["self"]):
            result = call()
        _ask(call["self"])
        return result

    async def rpc_async(call: Call) -> Any:
        if not may_refit(call):
            return await call()
        with _outdated_on_failure(call["self"]):
            result = await call()
        await _ask_async(call["self"])
        return result

    def add_request(call: Call) -> Any:
        if must_ask(call["self"]):
            _ask(call["self"])
        return call()

    async def add_request_async(call: Call) -> Any:
        if must_ask(call["self"]):
            await _ask_async(call["self"])
        return await call()

    watched: set[type] = set()

    def report(worker: Any) -> Report:
        if type(worker) not in watched:  # only now is it known which of vLLM's classes are in use
            watched.add(type(worker))
            _watch_direct_writes(worker, edits)
        ledger = getattr(worker.get_model(), LEDGER, None)
        return (False, {}) if ledger is None else ledger.report()

    worker = vllm_class("v1.worker.worker_base", "WorkerBase")
    edits.set(worker, _REPORT, report)
    edits.set(worker, _ENCODE, _encode_probe)
    edits.set(worker, START_TAPS, taps.start)
    edits.set(worker, FINISH_TAPS, taps.finish)
    engine = vllm_class("v1.engine.llm_engine", "LLMEngine")
    async_engine = vllm_class("v1.engine.async_llm", "AsyncLLM")
    wrap(edits, engine, "collective_rpc", rpc, "self method")
    wrap(edits, engine, "add_request", add_request, "self")
    wrap(edits, async_engine, "collective_rpc", rpc_async, "self method")
    wrap(edits, async_engine, "add_request", add_request_async, "self")
    wrap(edits, input_processor_class(), "process_inputs", _admit, "self")


def probe_features(llm: Any, settings: ImageSettings) -> Any:
    """For each of the engine's ranks, the bytes of the probe's features in float32. Await it for an `AsyncLLM`."""
    return llm.collective_rpc(_ENCODE, args=(dataclasses.asdict(settings),))


def _known(input_processor: Any) -> _Known:
    return vars(input_processor).setdefault(_KNOWN, _Known())


def _ask(engine: Any) -> None:
    if _known(engine.input_processor).learn(engine, engine.collective_rpc(_REPORT)):
        engine.reset_encoder_cache()


async def _ask_async(engine: Any) -> None:
    if _known(engine.input_processor).learn(engine, await engine.collective_rpc(_REPORT)):
        await engine.reset_encoder_cache()


@contextmanager
def _outdated_on_failure(engine: Any) -> Iterator[None]:
    """Has the next request ask the workers if a call fails. Asking at once could hang, and hide that call's error."""
    try:
        yield
    except BaseException:
        _known(engine.input_processor).current = False
        raise


def _admit(call: Call) -> Any:
    """Refuses media whose encoder is not whole, and names the rest by the encoders' version for vLLM's caches."""
    request, known = call(), _known(call["self"])
    for feature in request.mm_features or ():
        if feature.modality in known.faults:
            refuse(request, call["self"].renderer, known.faults[feature.modality])
        if known.version:
            feature.identifier += f":encoder-{known.version}"
    return request


def _watch_direct_writes(worker: Any, edits: Edits) -> None:
    """Tells the ledger of the two refits that need not pass through the model's `load_weights`."""

    def ended(call: Call, *, features_dropped: bool) -> Any:
        result = call()
        if ledger := getattr(call["self"].get_model(), LEDGER, None):
            ledger.outdated |= features_dropped
            ledger.end_refit()
        return result

    # In `reload_weights` the runner drops its cached features, while the scheduler goes on counting on them.
    for owner, name in ((worker.model_runner, "reload_weights"), (worker, "finish_weight_update")):
        if hasattr(owner, name):
            wrap(edits, type(owner), name, partial(ended, features_dropped=name == "reload_weights"), "self")


@torch.inference_mode()
def _encode_probe(worker: Any, fields: dict[str, Any]) -> bytes:
    model, settings = worker.get_model(), ImageSettings(**fields)
    weight = model.mlp1[1].weight
    pixels = rearrange(torch.from_numpy(probe_picture(settings)), "h w c -> 1 c h w").contiguous()
    if getattr(model, "input_norm", None) is None:  # otherwise the model takes bytes, and normalises them itself
        pixels = normalise(pixels.float(), settings).to(weight.dtype)
    pixels, side = pixels.to(weight.device), settings.patch_size
    if settings.dynamic:
        patches = rearrange(pixels, "1 c (h y) (w x) -> 1 (h w) (c y x)", y=side, x=side)
        features = model.extract_feature_dynamic(patches, [tuple(pixels.shape[2:])])
    else:
        features = model.extract_feature(pixels)
    return features.float().cpu().numpy().tobytes()
