"""Keeps vLLM from encoding videos of different frame sizes in one batch.

It pads them to one size with zeros, and the model takes the padding for picture. Only the older model runner on a GPU
encodes videos one by one. From 0.35 on, each video states its size and the model sees to this itself.
"""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from .engine import FRAMES


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, importlib.import_module("vllm.multimodal.utils"), "group_and_batch_mm_items", _batches, "items")


def _batches(call: Call) -> Iterator[Any]:
    items = call["items"]
    sizes = {item[FRAMES].data.shape[-2:] for item in items if FRAMES in item and "video_frame_sizes" not in item}
    for call["items"] in [[item] for item in items] if len(sizes) > 1 else [items]:
        yield from call()
