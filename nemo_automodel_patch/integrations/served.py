"""Gives a fine-tuning example its pictures as vLLM will serve them: upright, and over white where they are clear."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from .. import reporting, settings
from ..core.causes import PROCESSED_DIFFERENTLY
from ..families.family import Family
from ..media.image import sources


def is_served(family: type[Family] | Family | None) -> bool:
    """Whether it is known how vLLM takes this family's pictures, and the user has not turned the family off."""
    return family is not None and family.in_nemo_rl and (family.strict or family.name not in settings.families_off())


def with_served_pictures(example: Any, key: str) -> Any:
    """The example, or a copy of it in which the messages under `key` hold the pictures that vLLM would change."""
    messages = example.get(key) if isinstance(example, Mapping) else None
    if not isinstance(messages, list):
        return example
    with reporting.guard("a fine-tuning row"):
        changed = list(map(_message, messages))
        if not settings.reporting() and any(new is not old for new, old in zip(changed, messages, strict=True)):
            return {**example, key: changed}
    return example


def _message(message: Any) -> Any:
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list):
        return message
    pictures = [_served(part.get("image")) if isinstance(part, Mapping) else None for part in parts]
    changed = [{**part, "image": each} if each else part for part, each in zip(parts, pictures, strict=True)]
    return {**message, "content": changed} if any(pictures) else message


def _served(given: Any) -> Image.Image | None:
    """vLLM's picture of a path, a data URL or an image. None if that is the stored picture, or cannot be read here."""
    if not isinstance(given, str | Image.Image):
        return None
    try:
        with sources.opened(given) as image:
            if image.format == "JPEG" and image.getexif().get(sources.ORIENTATION, 1) == 1:
                return None  # without decoding it
            picture = sources.as_vllm_takes(image)
            if picture is image or np.array_equal(np.asarray(picture), np.asarray(image.convert("RGB"))):
                return None
    except sources.UNREADABLE:  # the trainer reads more kinds of source, and names a bad file itself
        return None
    if settings.reporting():
        reporting.would("repair", "image", PROCESSED_DIFFERENTLY.code, "vLLM will turn it or lay it over white")
    return picture
