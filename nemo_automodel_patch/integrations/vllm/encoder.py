"""Asks vLLM's workers whether their encoders have changed, whether they are whole, and what they make of a probe.

The questions are methods of the worker class, because vLLM sends a function only if insecure pickling is switched on.
"""

import dataclasses
from functools import partial
from types import ModuleType
from typing import Any

import torch
from einops import rearrange

from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...errors import CheckpointError
from ...media.image.settings import ImageSettings
from ...media.pixels import normalise
from ...rollout.probe import probe_picture
from . import rust
from .engine import input_processor_class, refuse, serves, vllm_class
from .ledger import LEDGER

_REPORT, _ENCODE = "nemo_automodel_patch_report_encoders", "nemo_automodel_patch_encode_probe"
_KNOWN = "_nemo_automodel_patch_encoders"  # on the input processor

# One worker's: whether cached features are outdated, `Ledger.faults`, and `Ledger.take_error()`.
Report = tuple[bool, dict[str, str], str | None]


@dataclasses.dataclass
class _Known:
    """What a front end knows of its engine's encoders."""

    version: int = 0  # counts their changes
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    admitted: set[str] = dataclasses.field(default_factory=set)  # the modalities that requests have had
    current: bool = False

    def learn(self, engine: Any, reports: list[Report]) -> tuple[bool, str]:
        """Returns whether the engine's cache of features is to be reset now, and the error of a refit that has ended.

        A reset would take their features from running requests, so later requests also name their media anew.
        """
        outdated, faults, errors = zip(*reports, strict=True)
        self.version += any(outdated)
        self.faults = {modality: why for worker in faults for modality, why in worker.items()}
        self.current = True
        reasons = [error for error in errors if error is not None]
        is_busy = engine.output_processor.has_unfinished_requests()
        if reasons and is_busy:  # it is too late to refuse the requests that have waited through this refit
            reasons += [why for modality, why in self.faults.items() if modality in self.admitted]
        return any(outdated) and not is_busy, next(filter(None, reasons), "")


def install(module: ModuleType, edits: Edits) -> None:
    def may_refit(call: Call) -> bool:
        return call["method"] not in (_REPORT, _ENCODE) and serves(call["self"].renderer, module)

    def must_ask(engine: Any) -> bool:
        # A model in this very process can be refitted without any call through the engine.
        is_local = hasattr(getattr(engine, "model_executor", None), "driver_worker")
        return serves(engine.renderer, module) and (is_local or not _known(engine.input_processor).current)

    def ask_first(call: Call) -> Any:
        if must_ask(call["self"]):
            _ask(call["self"])
        return call()

    async def ask_first_async(call: Call) -> Any:
        if must_ask(call["self"]):
            await _ask_async(call["self"])
        return await call()

    # After a call that fails, asking could hang and hide its error. The next call or request asks first.
    def rpc(call: Call) -> Any:
        if not may_refit(call):
            return call()
        try:
            result = ask_first(call)
        finally:
            _known(call["self"].input_processor).current = False
        if error := _ask(call["self"]):
            raise CheckpointError(error)
        return result

    async def rpc_async(call: Call) -> Any:
        if not may_refit(call):
            return await call()
        try:
            result = await ask_first_async(call)
        finally:
            _known(call["self"].input_processor).current = False
        if error := await _ask_async(call["self"]):
            raise CheckpointError(error)
        return result

    def wake_up(call: Call) -> Any:
        _known(call["self"].input_processor).current = False
        return call()

    watched: set[type] = set()

    def report(worker: Any, after_call: bool) -> Report:
        if type(worker) not in watched:  # only now is it known which of vLLM's classes are in use
            watched.add(type(worker))
            _watch_direct_writes(worker, edits)
        if (ledger := getattr(worker.get_model(), LEDGER, None)) is None:
            return False, {}, None
        ledger.refresh(after_call=after_call)
        outdated, ledger.outdated = ledger.outdated, False
        return outdated, ledger.faults, ledger.take_error()

    worker = vllm_class("v1.worker.worker_base", "WorkerBase")
    edits.set(worker, _REPORT, report)
    edits.set(worker, _ENCODE, _encode_probe)
    engine = vllm_class("v1.engine.llm_engine", "LLMEngine")
    async_engine = vllm_class("v1.engine.async_llm", "AsyncLLM")
    wrap(edits, engine, "collective_rpc", rpc, "self method")
    wrap(edits, engine, "add_request", ask_first, "self")
    wrap(edits, engine, "wake_up", wake_up, "self")
    wrap(edits, async_engine, "collective_rpc", rpc_async, "self method")
    wrap(edits, async_engine, "add_request", ask_first_async, "self")
    wrap(edits, async_engine, "wake_up", wake_up, "self")
    wrap(edits, input_processor_class(), "process_inputs", _admit, "self")
    rust.install(module, edits)


def probe_features(llm: Any, settings: ImageSettings) -> Any:
    """For each of the engine's ranks, the bytes of the probe's features in float32. Await it for an `AsyncLLM`."""
    return llm.collective_rpc(_ENCODE, args=(dataclasses.asdict(settings),))


def _known(input_processor: Any) -> _Known:
    return vars(input_processor).setdefault(_KNOWN, _Known())


def _ask(engine: Any) -> str:
    """Brings what is known up to date, and returns the error of a refit that has ended since the last time."""
    known = _known(engine.input_processor)
    must_reset, error = known.learn(engine, engine.collective_rpc(_REPORT, args=(not known.current,)))
    if must_reset:
        engine.reset_encoder_cache()
    return error


async def _ask_async(engine: Any) -> str:
    known = _known(engine.input_processor)
    must_reset, error = known.learn(engine, await engine.collective_rpc(_REPORT, args=(not known.current,)))
    if must_reset:
        await engine.reset_encoder_cache()
    return error


def _admit(call: Call) -> Any:
    """Refuses media whose encoder is not whole, and names the rest by the encoders' version for vLLM's caches."""
    request, known = call(), _known(call["self"])
    for feature in request.mm_features or ():
        if feature.modality in known.faults:
            refuse(request, call["self"].renderer, known.faults[feature.modality])
        known.admitted.add(feature.modality)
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
