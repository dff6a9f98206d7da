"""Keeps vLLM's caches from answering with an image at another size than the request gave it.

vLLM names an image by its content alone, although its size depends on the request's other images. The encoder's cache
and the prefix cache go by a feature's `identifier`, which gets the size added. The cache of pixels goes by `mm_hash`.
It has one half in the front end and one in the engine, and those must agree on which size they hold.
"""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ... import reporting
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...recent import Recent
from . import capture, grids
from .engine import forget, input_processor_class, serves
from .offsets import was_rendered_here

_SIZES = "_nemo_automodel_patch_sizes"  # on the input processor, in report mode: each image's last size


def install(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        renderer = call["self"].renderer
        if not serves(renderer, module):
            return call()
        try:
            request = call()
        except Exception:  # such as a prompt that is too long: the engine never gets its pixels
            forget(renderer, _hashes_with_pixels(call["prompt"]))
            raise
        for feature in request.mm_features or ():
            feature.identifier += _size_of(feature)
            if feature.data is not None and not was_rendered_here(feature.mm_position):
                forget(renderer, [feature.mm_hash])  # these pixels are about to replace the engine's
        return request

    def report(call: Call) -> None:
        request = call()
        sizes = vars(call["self"]).setdefault(_SIZES, Recent[str](capture.MAX_IMAGES))
        for feature in request.mm_features or () if serves(call["self"].renderer, module) else ():
            size, before = _size_of(feature), sizes.get(feature.identifier)
            sizes.put(feature.identifier, size)
            if before not in (None, size):
                where = f"in request {request.request_id}, vLLM may reuse the features of an earlier size"
                reporting.would("repair", "image", "stale-size", where)

    grids.install(module, edits)
    wrap(edits, input_processor_class(), "process_inputs", process, "self prompt", report)
    # Releases that have moved this class also prefer the new pixels themselves.
    if receiver := getattr(importlib.import_module("vllm.multimodal.cache"), "MultiModalReceiverCache", None):
        wrap(edits, receiver, "get_and_update_item", _prefer_new_pixels, "self mm_item mm_hash")


def _size_of(feature: Any) -> str:
    """Returns what is added to an item's name."""
    if feature.modality != "image":  # the size of a video or a sound does not depend on the rest of the request
        return ""
    size = f":{feature.mm_position.length}"
    # Here a length has one grid. Pixels that came with the request may be from a vLLM that lacks this package.
    if not was_rendered_here(feature.mm_position) and feature.data and "imgs_sizes" in feature.data:
        height, width = map(int, feature.data["imgs_sizes"].data)
        size += f":{height}x{width}"
    return size


def _hashes_with_pixels(prompt: Any) -> list[str]:
    if not isinstance(prompt, Mapping) or "mm_hashes" not in prompt:
        return []
    columns = ((hashes, prompt["mm_kwargs"].get(kind, ())) for kind, hashes in prompt["mm_hashes"].items())
    return [name for hashes, items in columns for name, item in zip(hashes, items, strict=False) if item is not None]


def _prefer_new_pixels(call: Call) -> Any:
    if call["mm_item"] is not None:
        call["self"]._cache.pop(call["mm_hash"], None)
    return call()
