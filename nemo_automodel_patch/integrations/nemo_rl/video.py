"""Makes a Gym video's frames as vLLM does. NeMo-RL sizes them by the recipe, and vLLM by the checkpoint.

A video is made where it is loaded, which is once for each prompt. Its decoded frames can be many times larger than
its pixels, so they do not travel. After the rollout, vLLM's timestamps show whether it took the same frames.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import pairwise
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ... import settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...core import causes
from ...core.fit import Item, fit
from ...core.runs import Run, Tokens, find_runs
from ...errors import AlignmentError, Misfit
from ...media.video.geometry import VideoSettings
from ...record.record import Record
from ...rollout.materialize import Request, materialize
from .batches import PROMPT_SOURCES, json_tensor, pack
from .job import Job
from .sources import VERSION, Sources

_SIZING = ("temporal_patch_size", "target_num_patches", "maintain_aspect_ratio")
_RESIZE = "_resize_and_normalize_nemotron_video_frame"
_ids_only = ContextVar("ids_only", default=False)


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, module, "process_nemotron_video_frames", _process, " ".join(["messages", *_SIZING]), report=_process)
    if hasattr(module, _RESIZE):  # without it, NeMo-RL's own frames are made and thrown away
        wrap(edits, module, _RESIZE, lambda call: torch.empty(0) if _ids_only.get() else call())


def extract(call: Call) -> dict[str, object]:
    """Wraps `extract_multimodal_model_inputs`, which would leave out what `_process` has added."""
    if PROMPT_SOURCES not in call["processed"]:
        return call()
    return call() | {PROMPT_SOURCES: pack(call["processed"][PROMPT_SOURCES])}


def _process(call: Call) -> dict[str, Tensor]:
    wanted = Job.current().video
    if wanted is None:
        return call()
    stock = _without_pixels(call)
    parts = [part for message in call["messages"] for part in message.get("content") or ()]
    frames = [part for part in parts if isinstance(part, Mapping) and part.get("_is_video_frame")]
    metadata = {"fps": frames[0]["_video_fps"], "frames_indices": [part["_video_frame_index"] for part in frames]}
    images = [part["image"] if part["image"].mode == "RGB" else part["image"].convert("RGB") for part in frames]
    (made,) = materialize([Request([(images, metadata)], None, wanted)])
    if isinstance(made, AlignmentError):
        raise made
    pixels, entry = torch.as_tensor(made[0].values), made[0].entry

    # NeMo-RL's arithmetic is vLLM's in float32, so equal sizes mean equal bits.
    sizes = torch.tensor([entry.shape[1]] * len(pixels)).to(stock["imgs_sizes"])
    same_sizes = torch.equal(sizes, stock["imgs_sizes"]) and call["temporal_patch_size"] == wanted.tubelet
    entry = replace(entry, repaired=not (same_sizes and wanted.resize == "float32"))
    if not settings.reporting():
        if not same_sizes:  # again for the ids, whose length decides whether NeMo-RL masks the sample
            call.update(zip(_SIZING, _sizing(wanted), strict=True))
            stock = _without_pixels(call)
        stock |= {"pixel_values": pixels, "imgs_sizes": sizes, "num_frames": torch.tensor([len(pixels)]).int()}
    sources = Sources(version=VERSION, record=Record.of([entry]).to_json(), video_ids=stock["input_ids"][0].tolist())
    return stock | {PROMPT_SOURCES: json_tensor(sources)}


def _without_pixels(call: Call) -> dict[str, Tensor]:
    token = _ids_only.set(True)
    try:
        return call()
    finally:
        _ids_only.reset(token)


def _sizing(video: VideoSettings) -> tuple[int, int, bool]:
    if video.target_patches:
        return video.tubelet, video.target_patches, video.keep_aspect
    return video.tubelet, (video.tile_size // video.patch_size) ** 2, False


def compare_prompts(own: np.ndarray, engine: np.ndarray, tokens: Tokens) -> None:
    """Raises `AlignmentError` unless the rollout's ids have the runs and the timestamps of the learner's `own`."""
    own_runs, runs = find_runs(own, tokens, has_media=True), find_runs(engine, tokens, has_media=True)
    fit(runs, [Item(run.length) for run in own_runs], "tubelet")
    misfits = []
    for index, (ours, theirs) in enumerate(zip(_timestamps(own, own_runs), _timestamps(engine, runs), strict=True), 1):
        if ours != theirs:
            misfits.append(Misfit("tubelet", index, detail="vLLM wrote other timestamps before it"))
    if misfits:
        raise AlignmentError("vLLM took other frames from the video.", misfits, causes.OTHER_FRAMES)


def _timestamps(ids: np.ndarray, runs: Sequence[Run]) -> list[list[int]]:
    """Returns the ids between the runs. Those before the first are left out: they may be tokenised with the text."""
    return [ids[first.start + first.length : second.start].tolist() for first, second in pairwise(runs)]
