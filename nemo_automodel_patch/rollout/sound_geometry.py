"""The clips that the generator cuts a sound into, and their number of tokens. Plain numbers only."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.sounds import CLIP_SECONDS, subsampled
from ..record.sound_settings import SoundSettings

MAX_HOURS = 2  # vLLM's own default is ten minutes
SHORTEST_CLIP_SECONDS = 0.1  # a shorter one is filled up with silence


class SoundHeader(NamedTuple):
    """A sound as its file describes it."""

    samples: int  # in each channel
    rate: int


class SoundPlan(NamedTuple):
    """One processed sound. All of its clips share one run of placeholders."""

    clips: tuple[int, ...]  # the samples in each, after resampling
    tokens: int


def plan_sound(header: SoundHeader, settings: SoundSettings) -> SoundPlan:
    """What the generator makes of a sound. Raises `ValueError` for one that is beyond the limit."""
    refuse_excess(header)
    shortest, longest = (round(seconds * settings.rate) for seconds in (SHORTEST_CLIP_SECONDS, CLIP_SECONDS))
    full, rest = divmod(max(math.ceil(header.samples * settings.rate / header.rate), shortest), longest)
    clips = (longest,) * full + (max(rest, shortest),) * bool(rest)
    return SoundPlan(clips, token_count(clips, settings))


def token_count(clips: Sequence[int], settings: SoundSettings) -> int:
    convolutions = settings.subsampling, settings.kernel, settings.stride
    return sum(subsampled(samples // settings.hop, *convolutions) for samples in clips)


def refuse_excess(header: SoundHeader) -> None:
    if header.samples < 0 or header.rate < 1:
        raise ValueError("it has {} samples at {} a second".format(*header))
    if header.samples / header.rate > MAX_HOURS * 3600:
        raise ValueError(f"it lasts over {MAX_HOURS} hours, which is the limit")
