"""Keeps vLLM from encoding videos of different frame sizes in one batch.

It pads them to one size with zeros, and the model takes the padding for picture. Only the older model runner on a GPU
encodes videos one by one. From 0.35 on, each video states its size and the model sees to this itself.
"""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ... import reporting
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from .engine import FRAMES


def install(module: ModuleType, edits: Edits) -> None:
    utils = importlib.import_module("vllm.multimodal.utils")
    wrap(edits, utils, "group_and_batch_mm_items", _batches, "items", _report)


def _are_unlike(items: Any) -> bool:
    videos = [item for item in items if FRAMES in item and "video_frame_sizes" not in item]
    return len({video[FRAMES].data.shape[-2:] for video in videos}) > 1


def _report(call: Call) -> None:
    if _are_unlike(items := call["items"]):
        reporting.would("repair", "video", "padded-batch", "vLLM pads them to one frame size", len(items))


def _batches(call: Call) -> Iterator[Any]:
    items = call["items"]
    for call["items"] in [[item] for item in items] if _are_unlike(items) else [items]:
        yield from call()
