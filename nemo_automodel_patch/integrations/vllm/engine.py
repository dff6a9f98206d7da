"""The names of vLLM's classes and fields that the patches rely on, and how to refuse one request."""

import importlib
from types import ModuleType
from typing import Any, NoReturn

from ... import settings
from ...activation.wrapping import required
from ...errors import AlignmentError

MODULE = "vllm.model_executor.models.nano_nemotron_vl"
MODEL, PROCESSOR = "NemotronH_Nano_VL_V2", "NanoNemotronVLMultiModalProcessor"
# The fields that hold a processed item. With `device_resize` an image has only RAW_PIXELS, and is resized on the GPU.
PIXELS, RAW_PIXELS, FRAMES = "pixel_values_flat", "pixel_values_raw", "pixel_values_flat_video"
REFUSES = "nemo-automodel-patch refuses this request: "
MEL, MEL_MASK = "input_audio_features", "feature_attention_mask"
ONE_GRID = "nemo_automodel_patch_one_grid"  # our field in a server's list of models


def vllm_class(module: str, name: str) -> Any:
    return required(importlib.import_module(f"vllm.{module}"), name)


def input_processor_class() -> Any:
    return vllm_class("v1.engine.input_processor", "InputProcessor")


def serves(renderer: Any, module: ModuleType) -> bool:
    """Whether `renderer` belongs to the model that `module` defines. A process may hold engines of several models."""
    return isinstance(getattr(renderer, "mm_processor", None), getattr(module, PROCESSOR))


def tiler_of(renderer: Any) -> Any:
    """What sizes this renderer's images at dynamic resolution, or None."""
    return getattr(renderer.mm_processor.info.get_hf_processor(), "dynamic_tiler", None)


def refuse(request: Any, renderer: Any, why: str) -> NoReturn:
    """Fails one request before it reaches the engine. A server answers 400, and goes on."""
    if settings.reporting():  # this is only counted, and the request goes on with what the caches hold
        raise AlignmentError(f"vLLM's request {request.request_id}: {why}")
    forget(renderer, [feature.mm_hash for feature in request.mm_features if feature.data is not None])
    raise vllm_class("exceptions", "VLLMValidationError")(REFUSES + why)


def forget(renderer: Any, hashes: list[str]) -> None:
    """Drops these items from the front end's cache, so that their next request carries their pixels again."""
    cache = renderer.mm_processor_cache
    if hasattr(renderer, "queue_mm_cache_invalidations"):
        renderer.queue_mm_cache_invalidations(hashes)
    elif type(cache).__name__ == "MultiModalProcessorSenderCache":  # the other kinds keep the pixels
        for name in hashes:
            cache._cache.pop(name, None)
