"""Gives the learner's processor each picture as vLLM takes it: upright, and over white where it is transparent.

NeMo-RL decodes a dataset's image for vLLM, which then turns and flattens it. The processor gets the dataset's own
value, decodes that again with another library, and does neither. vLLM also pads some models' sound.
"""

import copy
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from .... import reporting, settings
from ....activation.wrapping import Call
from ....errors import warn_once
from ....families.family import Family
from ....media.image import sources
from ...served import padded_sounds
from ..transport import NOTES, note_of


def process(call: Call, family: Family) -> Any:
    """Runs `vlm_hf_data_processor` so that the processor and vLLM both get upright, opaque pictures."""
    pictures = _Pictures(call["processor"])
    call["processor"] = copy.copy(call["processor"])  # no proxy, since NeMo-RL knows a processor by its class
    call["processor"].apply_chat_template = pictures.apply_chat_template
    with padded_sounds(family, call["processor"]):
        datum = call()
    media = datum.get("vllm_multi_modal_data")  # later releases
    holder, key = (datum, "vllm_images") if media is None else (media, "image")
    given = holder.get(key) or []
    if not given:  # none, or NeMo-RL has masked the sample for its length
        return datum
    if len(given if isinstance(given, list) else [given]) != len(pictures.seen):
        warn_once("NeMo-RL gives the processor its images in an unknown way, so they are neither turned nor flattened.")
        return datum
    # vLLM's releases disagree about an RGB file's transparent colour, so it gets pictures that leave it no choice.
    if not settings.reporting():
        holder[key] = pictures.seen if isinstance(given, list) else pictures.seen[0]
    datum["message_log"][0][NOTES] = note_of(repaired=pictures.repaired)
    return datum


class _Pictures:
    """Replaces the images in one sample's messages as they enter the processor, and keeps them."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.seen: list[Image.Image] = []
        self.repaired = 0

    def apply_chat_template(self, messages: Any, *args: Any, **options: Any) -> Any:
        if options.get("tokenize"):
            with reporting.guard("apply_chat_template"):
                replaced = list(map(self._message, messages))
                messages = messages if settings.reporting() else replaced
        return self._processor.apply_chat_template(messages, *args, **options)

    def _message(self, message: Any) -> Any:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
            return message
        return {**message, "content": list(map(self._part, message["content"]))}

    def _part(self, part: Mapping[str, Any]) -> Mapping[str, Any]:
        given = part.get("image")
        if not isinstance(given, str | Image.Image):
            return part
        picture = sources.as_vllm_takes(
            importlib.import_module("nemo_rl.data.multimodal_utils").resolve_to_image(given)
        )
        self.seen.append(picture)
        if picture is given:
            return part
        own = self._processor.image_processor.fetch_images(given)
        agrees = np.array_equal(_values(own), np.asarray(picture))
        self.repaired += not agrees
        return {**part, "image": own if agrees else picture}


def _values(decoded: Image.Image | Tensor) -> np.ndarray:
    """A decoded image as [height, width, 3], as the processor would take it."""
    return decoded.movedim(-3, -1).numpy() if isinstance(decoded, Tensor) else np.asarray(decoded.convert("RGB"))
