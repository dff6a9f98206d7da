"""Gives a fine-tuning example its pictures as vLLM will serve them: upright, and over white where they are clear."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from .. import reporting, settings, web
from ..core.causes import PROCESSED_DIFFERENTLY
from ..families.family import Family
from ..media.image import sources

_KEYS = ("image", "url", "path", "base64", "image_url")  # under which transformers looks for a part's picture
_TIMEOUT = 60  # seconds

# Turns a string that names a picture into a path, a URL or the file's bytes.
Resolver = Callable[[str], str | bytes]


def is_served(family: type[Family] | Family | None) -> bool:
    """Whether it is known how vLLM takes this family's pictures, and the user has not turned the family off."""
    return family is not None and family.in_nemo_rl and (family.strict or family.name not in settings.families_off())


def with_served_pictures(example: Any, key: str, resolve: Resolver = str, *, rename: bool = False) -> Any:
    """The example, or a copy of it in which the messages under `key` hold the pictures that vLLM would change.

    Args:
        rename: also loads every picture that is not under `image`, for a collator that looks nowhere else.
    """
    messages = example.get(key) if isinstance(example, Mapping) else None
    if not isinstance(messages, list):
        return example
    with reporting.guard("a fine-tuning row"):
        changed = [_message(message, resolve, rename) for message in messages]
        if not settings.reporting() and _differ(changed, messages):
            return {**example, key: changed}
    return example


def _differ(changed: list[Any], before: list[Any]) -> bool:
    return any(new is not old for new, old in zip(changed, before, strict=True))


def _message(message: Any, resolve: Resolver, rename: bool) -> Any:
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list):
        return message
    changed = [_part(part, resolve, rename) if isinstance(part, Mapping) else part for part in parts]
    return {**message, "content": changed} if _differ(changed, parts) else message


def _part(part: Mapping[str, Any], resolve: Resolver, rename: bool) -> Mapping[str, Any]:
    """The part, or a copy that has vLLM's picture under `image`, which is where every loader takes a decoded one."""
    key = next((key for key in _KEYS if part.get(key) is not None), None)
    is_picture = key == "image" or part.get("type") in ("image", "image_url")  # video and sound have a `path` too
    if key is None or not is_picture:
        return part
    given = part[key].get("url") if isinstance(part[key], Mapping) else part[key]
    listed = list(given) if isinstance(given, list | tuple) else [given]  # NeMo-RL takes several in one part
    pictures = [_served(source, resolve, rename and key != "image") or source for source in listed]
    if not _differ(pictures, listed):
        return part
    others = {name: value for name, value in part.items() if name != key}
    return others | {"type": "image", "image": pictures if isinstance(given, list | tuple) else pictures[0]}


def _served(given: object, resolve: Resolver, always: bool) -> Image.Image | None:
    """vLLM's picture of a source. None if it cannot be read here or, unless `always`, if it is the stored picture."""
    if not isinstance(given, str | Image.Image):
        return None
    try:
        with sources.opened(_located(resolve(given)) if isinstance(given, str) else given) as image:
            if not always and image.format == "JPEG" and image.getexif().get(sources.ORIENTATION, 1) == 1:
                return None  # without decoding it
            picture = sources.as_vllm_takes(image)
            is_stored = picture is image or np.array_equal(np.asarray(picture), np.asarray(image.convert("RGB")))
            if is_stored and not always:
                return None
    except sources.UNREADABLE:  # the trainer then names the bad file, or draws another row
        return None
    if settings.reporting():
        why = "the collator will not find it" if always else "vLLM will turn it or lay it over white"
        reporting.would("repair", "image", PROCESSED_DIFFERENTLY.code, why)
    return picture


def _located(source: str | bytes) -> str | bytes:
    """Reads a string as the trainers do: a URL, which is downloaded, a file's name, or else a file in base64."""
    if isinstance(source, bytes) or source.startswith(("data:", "file:")) or os.path.isfile(source):
        return source
    if not source.startswith(("http://", "https://")):
        return f"data:;base64,{source}"
    with web.request(source, _TIMEOUT) as response:
        response.raise_for_status()
        return response.content
