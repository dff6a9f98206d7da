"""What the front end asks vLLM's workers about their encoder: whether it has changed, and what it makes of a probe.

The questions are methods of the worker class, because vLLM sends a function only if insecure pickling is switched on.
"""

import dataclasses
from types import ModuleType
from typing import Any

import torch
from einops import rearrange

from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...record.image_settings import ImageSettings
from ...rollout.pixels import normalise
from ...rollout.probe import probe_picture
from .engine import input_processor_class, serves, vllm_class
from .weights import LEDGER

_CHANGED, _ENCODE = "nemo_automodel_patch_encoder_changed", "nemo_automodel_patch_encode_probe"
_VERSION = "_nemo_automodel_patch_encoder_version"  # on the input processor


def install(module: ModuleType, edits: Edits) -> None:
    def may_refit(call: Call) -> bool:
        return call["method"] not in (_CHANGED, _ENCODE) and serves(call["self"].renderer, module)

    def rpc(call: Call) -> Any:
        result, engine = call(), call["self"]
        if may_refit(call) and _is_idle_after_change(engine, engine.collective_rpc(_CHANGED)):
            engine.reset_encoder_cache()
        return result

    async def rpc_async(call: Call) -> Any:
        result, engine = await call(), call["self"]
        if may_refit(call) and _is_idle_after_change(engine, await engine.collective_rpc(_CHANGED)):
            await engine.reset_encoder_cache()
        return result

    worker = vllm_class("v1.worker.worker_base", "WorkerBase")
    edits.set(worker, _CHANGED, _take_changed)
    edits.set(worker, _ENCODE, _encode_probe)
    # Every trainer's refit reaches the workers through one of these two.
    wrap(edits, vllm_class("v1.engine.llm_engine", "LLMEngine"), "collective_rpc", rpc, "self method")
    wrap(edits, vllm_class("v1.engine.async_llm", "AsyncLLM"), "collective_rpc", rpc_async, "self method")
    wrap(edits, input_processor_class(), "process_inputs", _name_by_version, "self")


def probe_features(llm: Any, settings: ImageSettings) -> Any:
    """For each of the engine's ranks, the bytes of the probe's features in float32. Await it for an `AsyncLLM`."""
    return llm.collective_rpc(_ENCODE, args=(dataclasses.asdict(settings),))


def _is_idle_after_change(engine: Any, changed: list[bool]) -> bool:
    """A reset would take their features from running requests. So later requests also name their media anew."""
    if any(changed):
        setattr(engine.input_processor, _VERSION, getattr(engine.input_processor, _VERSION, 0) + 1)
    return any(changed) and not engine.output_processor.has_unfinished_requests()


def _name_by_version(call: Call) -> Any:
    """The encoder's cache and the prefix cache go by `identifier`. The cache of pixels goes by `mm_hash`, and stays."""
    request, version = call(), getattr(call["self"], _VERSION, 0)
    for feature in request.mm_features or () if version else ():
        feature.identifier = f"{feature.identifier}:encoder-{version}"
    return request


def _take_changed(worker: Any) -> bool:
    ledger = getattr(worker.get_model(), LEDGER, None)
    if ledger is None:
        return False
    changed, ledger.changed = ledger.changed, False
    return changed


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
