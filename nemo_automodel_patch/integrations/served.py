"""Gives a fine-tuning example its media as vLLM will serve them: pictures upright and over white, and sounds padded."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from .. import reporting, settings, web
from ..activation.edits import Edits
from ..activation.wrapping import Call, wrap
from ..core.causes import NOT_DOWNLOADED, PROCESSED_DIFFERENTLY, SOUND
from ..errors import AlignmentError, printable, redacted
from ..families.family import Family
from ..media.image import sources

_KEYS = ("image", "url", "path", "base64", "image_url")  # under which transformers looks for a part's picture
_TIMEOUT = 60  # seconds
_PAUSES = (0, 0.5, 2)  # seconds before each attempt at a download

# Turns a string that names a picture into a path, a URL or the file's bytes.
Resolver = Callable[[str], str | bytes]


def is_served(family: type[Family] | Family | None) -> bool:
    """Whether it is known how vLLM takes this family's pictures, and the user has not turned the family off."""
    return family is not None and family.in_nemo_rl and (family.strict or family.name not in settings.families_off())


def with_served_pictures(example: Any, key: str, resolve: Resolver = str, *, rename: bool = False) -> Any:
    """The example, or a copy of it in which the messages under `key` hold the pictures that vLLM would change.

    Args:
        rename: also loads every picture that is not under `image`, for a collator that looks nowhere else.

    Raises:
        AlignmentError: a picture cannot be downloaded.
    """
    messages = example.get(key) if isinstance(example, Mapping) else None
    if not isinstance(messages, list):
        return example
    with reporting.guard("a fine-tuning row"):
        changed = [_message(message, resolve, rename) for message in messages]
        if not settings.reporting() and _differ(changed, messages):
            return {**example, key: changed}
    return example


@contextmanager
def padded_sounds(family: type[Family] | Family | None, processor: Any) -> Iterator[None]:
    """Within the block, the feature extractor pads each sound as vLLM does, whoever has loaded it."""
    if family is None or not is_served(family) or not family.sound_padding(processor, 1):
        yield
        return

    def padded(sounds: Any) -> Any:
        if isinstance(sounds, list | tuple) and not all(map(np.isscalar, sounds[:1])):
            return list(map(padded, sounds))
        missing = family.sound_padding(processor, len(sounds)) if np.ndim(sounds) == 1 else 0
        if not missing:
            return sounds
        if settings.reporting():
            reporting.would("repair", "sound", SOUND.code, "vLLM pads it to a whole frame")
        return np.pad(sounds, (0, missing))

    def extract(call: Call) -> Any:
        sounds = padded(call["raw_speech"])
        if not settings.reporting():
            call["raw_speech"] = sounds
        return call()

    edits = Edits()
    with reporting.guard("the feature extractor"):
        # On the class, because a recipe builds a processor for each of its loaders.
        wrap(edits, type(processor.feature_extractor), "__call__", extract, "raw_speech", report=extract)
    try:
        yield
    finally:
        edits.undo()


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
    if isinstance(given, str) and given.startswith(("http://", "https://")):
        picture = _downloaded(given, always)
    else:
        try:
            picture = _picture(_located(resolve(given)) if isinstance(given, str) else given, always)
        except sources.UNREADABLE:  # the trainer then names the bad file, or draws another row
            return None
    if picture is not None and settings.reporting():
        why = "the collator will not find it" if always else "vLLM will turn it or lay it over white"
        reporting.would("repair", "image", PROCESSED_DIFFERENTLY.code, why)
    return picture


def _picture(source: str | bytes | Image.Image, always: bool) -> Image.Image | None:
    with sources.opened(source) as image:
        if not always and image.format == "JPEG" and image.getexif().get(sources.ORIENTATION, 1) == 1:
            return None  # without decoding it
        picture = sources.as_vllm_takes(image)
        return None if sources.shows_as_stored(picture, image) and not always else picture


def _downloaded(url: str, always: bool) -> Image.Image | None:
    """As `_picture`. A failure is not left to the trainer, whose own download may succeed and go unrepaired."""
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            with web.request(url, _TIMEOUT) as response:
                response.raise_for_status()
                content = response.content
            return _picture(content, always)
        except sources.UNREADABLE as error:
            failure = str(error)
    named = printable(redacted(url))[:200]
    summary = f"{len(_PAUSES)} downloads of {named} gave no picture: {printable(failure)}."
    raise AlignmentError(summary, cause=NOT_DOWNLOADED)


def _located(source: str | bytes) -> str | bytes:
    """Reads a string as the trainers do: a file's name, or else a file in base64."""
    if isinstance(source, bytes) or source.startswith(("data:", "file:")) or os.path.isfile(source):
        return source
    return f"data:;base64,{source}"
