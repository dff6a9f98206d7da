"""Keeps prompts that NeMo-RL's data processor would lose: images of mixed sizes, or ones that fit only once shrunk."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ....activation.edits import Edits
from ....activation.wrapping import Call
from ....core.runs import find_runs
from ....media.image import sources
from ....media.image.geometry import plan
from ....media.image.settings import Grid
from ....media.pixels import padded
from ..job import Job, Vision
from ..processors import wrap_processor
from . import pictures

_LIMIT = "_nemo_automodel_patch_limit"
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
        return sources.upright(image).size[::-1]


def install(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        job = Job.current()
        if not job.route.strict and job.route.generator == "vllm":
            return pictures.process(call, job.route)
        if job.protected_family(call["processor"]) is not None:
            call["processor"] = processor = copy.copy(call["processor"])
            processor.__class__ = _accommodating(processor.__class__)
            setattr(processor, _LIMIT, call["max_seq_length"])
        return call()

    wrap_processor(edits, module, "vlm_hf_data_processor", process, "processor max_seq_length")


@functools.cache
def _accommodating(cls: Any) -> type:
    """Subclasses a processor to pad and shrink images. It keeps the name, by which NeMo-RL recognises it."""

    def call(self: Any, *args: Any, images: Any = None, **options: Any) -> Any:
        made = _processed(functools.partial(cls.__call__, self, *args), images, options)
        job, limit = Job.current(), getattr(self, _LIMIT)
        if not images or job.vision is None or not job.route.context:
            return made
        own = made["input_ids"][0].tolist()
        if len(own) < min(limit or _NO_CONTEXT, job.route.context):
            return made
        ids, grids = shrunk(own, images, job.vision, job.route.context)
        if not 0 < len(ids) < (limit or _NO_CONTEXT):
            return made  # NeMo-RL masks it
        # Only the sizes matter. vLLM still gets the originals, and the rollout replaces these pixels by its own.
        sizes = [grid.entry_size(job.vision.settings)[::-1] for grid in grids]
        small = [image.resize(size) for image, size in zip(images, sizes, strict=True)]
        return _processed(functools.partial(cls.__call__, self, *args), small, options)

    return type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})


def _processed(process: Any, images: Any, options: dict[str, Any]) -> Any:
    """Calls a processor, and pads images of mixed sizes, which it cannot stack. The model crops by `imgs_sizes`."""
    if not images or len(images) == 1 or options.get("return_tensors") != "pt":
        return process(images=images, **options)
    made = dict(process(images=images, **options | {"return_tensors": None}))
    if isinstance(made["pixel_values"], list):
        entries = list(map(torch.as_tensor, made["pixel_values"]))
        made.setdefault("imgs_sizes", [entry.shape[1:] for entry in entries])
        made["pixel_values"] = padded(entries)
    return {name: torch.as_tensor(np.asarray(each) if isinstance(each, list) else each) for name, each in made.items()}
