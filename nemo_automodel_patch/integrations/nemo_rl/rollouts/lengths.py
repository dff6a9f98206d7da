"""Keeps the prompts that NeMo-RL's data processor would lose: mixed sizes, sound, or images that vLLM must shrink."""

import copy
import functools
import importlib
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from .... import reporting, settings
from ....activation.edits import Edits
from ....activation.wrapping import Call
from ....core import causes
from ....core.runs import find_runs
from ....errors import AlignmentError
from ....media.image import sources
from ....media.image.geometry import plan
from ....media.image.settings import Grid
from ....media.pixels import padded
from ..job import Job, Vision
from ..processors import wrap_processor
from ..transport import TOO_LONG, add_note, keeps_images_apart
from . import pictures

_LIMIT = "_nemo_automodel_patch_limit"
_SHRUNK = "_nemo_automodel_patch_shrunk"  # on one sample's copy of the processor: how many images must shrink
_NO_CONTEXT = 2**30


def shrunk(ids: Sequence[int], images: Sequence[Any], vision: Vision, context: int) -> tuple[list[int], list[Grid]]:
    """The ids and the grids of a prompt that fits `context` once vLLM shrinks its images. Else two empty lists."""
    runs = find_runs(ids, vision.tokens, has_media=True)
    try:
        sizes = [_upright_size(image) for image in images]
        grids, whole = (plan(sizes, replace(vision.settings, max_model_len=each)) for each in (context, _NO_CONTEXT))
    except sources.UNREADABLE:  # an image given as an array, or a request that vLLM refuses
        return [], []
    if grids == whole or len(runs) != len(grids):
        return [], []
    ids = list(ids)
    for run, grid in zip(runs[::-1], grids[::-1], strict=True):
        ids[run.start : run.start + run.length] = [vision.tokens.placeholder] * grid.tokens
    return (ids, grids) if len(ids) < context else ([], [])


def _upright_size(source: Any) -> tuple[int, int]:
    with sources.opened(source) as image:
        return sources.upright_size(image)


def install(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        job = Job.current()
        if not job.route.strict and job.route.generator == "vllm":
            return pictures.process(call, job.family) if job.family else call()
        if job.protected_family(call["processor"]) is None:
            return call()
        call["processor"] = processor = copy.copy(call["processor"])
        processor.__class__ = _accommodating(processor.__class__)
        setattr(processor, _LIMIT, call["max_seq_length"])
        rate = getattr(processor, "audio_sampling_rate", None)
        if rate and job.route.takes_sound and not (settings.reporting() or hasattr(processor, "feature_extractor")):
            # The released processor has none, and NeMo-RL asks it only for the rate. The rollout adds vLLM's clips.
            processor.feature_extractor = SimpleNamespace(sampling_rate=rate, model_input_names=[])
        datum = call()
        if (rescued := getattr(processor, _SHRUNK, 0)) and settings.reporting():
            add_note(datum["message_log"][-1], would_repair=[TOO_LONG] * rescued)
        elif rescued:  # the rollout's repair clears this, so these pixels can never train
            unrepaired = AlignmentError(
                "Its pixels only stand in for vLLM's, which never came.", [], causes.NOT_REPORTED
            )
            add_note(datum["message_log"][-1], unrepaired)
        return datum

    wrap_processor(edits, module, "vlm_hf_data_processor", process, "processor max_seq_length")


@functools.cache
def _accommodating(cls: Any) -> type:
    """Subclasses a processor to pad and shrink images. It keeps the name, by which NeMo-RL recognises it."""

    def call(self: Any, *args: Any, images: Any = None, **options: Any) -> Any:
        process, sizes = functools.partial(cls.__call__, self, *args), []
        made = process(images=images, **options) if settings.reporting() else _processed(process, images, options)
        with reporting.guard("vlm_hf_data_processor"):
            sizes = _sizes_that_fit(made["input_ids"][0].tolist(), images, getattr(self, _LIMIT)) if images else []
            setattr(self, _SHRUNK, len(sizes))
        if not sizes or settings.reporting():
            return made
        # Only the sizes matter. vLLM still gets the originals, and the rollout replaces these pixels by its own.
        return _processed(process, [image.resize(size) for image, size in zip(images, sizes, strict=True)], options)

    return type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})


def _sizes_that_fit(ids: list[int], images: Any, limit: int | None) -> list[tuple[int, int]]:
    """Each image's (width, height) in vLLM, if the prompt is too long and fits with those. Otherwise an empty list."""
    job, limit = Job.current(), limit or _NO_CONTEXT
    if job.vision is None or not job.route.context or len(ids) < min(limit, job.route.context):
        return []
    ids, grids = shrunk(ids, images, job.vision, job.route.context)
    return [grid.entry_size(job.vision.settings)[::-1] for grid in grids] if len(ids) < limit else []


def _processed(process: Any, images: Any, options: dict[str, Any]) -> Any:
    """Calls a processor, and gives images of mixed sizes, which it cannot stack, the form that NeMo-RL takes."""
    if not images or len(images) == 1 or options.get("return_tensors") != "pt":
        return process(images=images, **options)
    made = dict(process(images=images, **options | {"return_tensors": None}))
    pixels = made.pop("pixel_values")
    if isinstance(pixels, list):
        entries = list(map(torch.as_tensor, pixels))
        made.setdefault("imgs_sizes", [entry.shape[1:] for entry in entries])
        apart = keeps_images_apart(importlib.import_module("nemo_rl.data.multimodal_utils").PackedTensor)
        mixed = len({entry.shape for entry in entries}) > 1
        pixels = [entry[None] for entry in entries] if apart and mixed else padded(entries)  # cropped by `imgs_sizes`
    made = {name: torch.as_tensor(np.asarray(each) if isinstance(each, list) else each) for name, each in made.items()}
    return made | {"pixel_values": pixels if isinstance(pixels, list) else torch.as_tensor(pixels)}
