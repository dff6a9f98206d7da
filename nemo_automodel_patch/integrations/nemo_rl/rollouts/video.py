"""Repairs and seals video on the Gym path, where NeMo-RL sizes the learner's frames by the recipe alone.

Before the rollout the learner's frames are made with the engines' settings. After it, the timestamps that vLLM wrote
between the runs must be the learner's own, which shows that it took the same frames.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch

from .... import settings as environment
from ....activation.edits import Edits
from ....activation.wrapping import Call, wrap
from ....core import causes
from ....core.fit import Item, fit
from ....core.runs import Run
from ....errors import AlignmentError, Misfit
from ....media.modality import Tensors
from ....rollout.batches import VideoBatch
from ....rollout.verification import reconcile
from ..job import Job, Vision
from ..transport import NOTES, RECORD, Message, note_of, record_of
from .messages import slot_runs

_PROCESS = "process_nemotron_video_frames"
_SIZING = "temporal_patch_size target_num_patches maintain_aspect_ratio"


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, module, _PROCESS, _process, f"messages {_SIZING}", report=_process)


def _process(call: Call) -> Any:
    vision = Job.current().vision
    if vision is None or vision.video is None:
        return call()
    settings, own = vision.video, call()
    parts = [part for each in call["messages"] if isinstance(each.get("content"), list) for part in each["content"]]
    frames = [part for part in parts if isinstance(part, Mapping) and part.get("_is_video_frame")]
    metadata = {"fps": frames[0]["_video_fps"], "frames_indices": [part["_video_frame_index"] for part in frames]}
    source = [part["image"].convert("RGB") for part in frames], metadata
    (pixels,), record = reconcile(None, [source], Tensors(own["pixel_values"]), settings)
    if environment.reporting():
        return own | {RECORD: record.to_tensor()}
    made, (video,) = VideoBatch(torch.as_tensor(pixels), record), record.videos
    if own["pixel_values"].shape[2:] != video.size or call["temporal_patch_size"] != settings.tubelet:
        # Again for the ids, whose length decides whether NeMo-RL masks the sample.
        square = (settings.tile_size // settings.patch_size) ** 2, False
        target = (settings.target_patches, settings.keep_aspect) if settings.target_patches else square
        call.update(zip(_SIZING.split(), (settings.tubelet, *target), strict=True))
        own = call()
    return own | {
        "pixel_values": made.pixel_values,
        "imgs_sizes": made.imgs_sizes.to(own["imgs_sizes"]),
        "num_frames": made.num_frames.int(),
        RECORD: record.to_tensor(),
    }


def compare_prompts(source: Message, target: Message, vision: Vision | None) -> None:
    """Puts a refusal on the rollout's `target` message, unless its runs and timestamps are those of `source`."""
    own, engine = source["token_ids"], target["token_ids"]
    if environment.reporting() and any(video.repaired for video in record_of(source).videos):
        return  # its ids are stock's, which were not made for vLLM's size
    try:
        if vision is None:
            raise AlignmentError("The rollouts run where the job's settings are not known.", cause=causes.NOT_REPORTED)
        own_runs, runs = slot_runs(own, vision.tokens), slot_runs(engine, vision.tokens)
        fit(runs, [Item(run.length) for run in own_runs], "tubelet")
        pairs = zip(_timestamps(own, own_runs), _timestamps(engine, runs), strict=True)
        differing = [index for index, (ours, theirs) in enumerate(pairs, 1) if ours != theirs]
        if differing:
            misfits = [Misfit("tubelet", index, detail="vLLM wrote other timestamps before it") for index in differing]
            raise AlignmentError("vLLM took other frames from the video.", misfits, causes.OTHER_FRAMES)
    except AlignmentError as error:
        target[NOTES] = note_of(error)


def _timestamps(ids: Any, runs: Sequence[Run]) -> list[list[int]]:
    """The ids between the runs. Those before the first are left out: they may be tokenised with earlier text."""
    return [ids[first.start + first.length : second.start].tolist() for first, second in pairwise(runs)]
