"""Carries vLLM's settings from the orchestrator to the trainer, as a parameter of each image's data URL.

Prime-RL's messages have no field to spare, and it reads past a URL's parameters. A file could be stale or out of reach.
"""

import base64
import dataclasses
import functools
import json

from ...media.image.settings import ImageSettings

_PARAMETER, _BASE64 = ";vllm-settings=", ";base64,"


def is_inline(url: str) -> bool:
    """Whether Prime-RL takes this URL. It refuses any other, so that a rollout cannot name a file for it to read."""
    return url.startswith("data:image/") and url[: url.find(",") + 1].endswith(_BASE64)


def stamped(url: str, settings: ImageSettings | None) -> str:
    """Returns the URL with these settings in place of any that it had. One that is not inline stays as it is."""
    if not is_inline(url):
        return url
    header, _, content = url.partition(_BASE64)
    stamp = "" if settings is None else _PARAMETER + _encoded(settings)
    return header.partition(_PARAMETER)[0] + stamp + _BASE64 + content


def settings_of(url: str) -> ImageSettings | None:
    """Returns the settings of the vLLM that saw this image, or None if it was not observed."""
    stamp = url[: url.find(_BASE64)].partition(_PARAMETER)[2] if is_inline(url) else ""
    return _decoded(stamp) if stamp else None


@functools.cache
def _encoded(settings: ImageSettings) -> str:
    return base64.urlsafe_b64encode(json.dumps(dataclasses.asdict(settings)).encode()).decode()


@functools.cache
def _decoded(stamp: str) -> ImageSettings:
    return ImageSettings(**json.loads(base64.urlsafe_b64decode(stamp)))
