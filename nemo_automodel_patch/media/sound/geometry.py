"""`SoundSettings`, the clips that the generator cuts a sound into, and their token counts. Plain numbers only."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ...core import causes
from ...core.fit import Item
from ...core.runs import Run
from ...errors import AlignmentError, Misfit, count
from ..settings import read_config, require_choice, require_whole

CLIP_SECONDS = 30  # the generator cuts a longer sound into clips, and normalises and encodes each alone
MAX_HOURS = 2  # vLLM's own default is ten minutes
SHORTEST_CLIP_SECONDS = 0.1  # a shorter one is filled up with silence
DECODERS: tuple[Literal["soundfile", "torchcodec"], ...] = ("soundfile", "torchcodec")
RESAMPLERS: tuple[Literal["pyav", "torchaudio"], ...] = ("pyav", "torchaudio")

# Each setting's name in a checkpoint's `sound_config`.
_SPELLINGS = {
    "rate": "sampling_rate",
    "mel_bins": "num_mel_bins",
    "hop": "hop_length",
    "window": "win_length",
    "n_fft": "n_fft",
    "preemphasis": "preemphasis",
    "subsampling": "subsampling_factor",
    "kernel": "subsampling_conv_kernel_size",
    "stride": "subsampling_conv_stride",
}


@dataclass(frozen=True, kw_only=True)
class SoundSettings:
    """How the generator processes sound. The defaults are the released checkpoint's, as vLLM 0.25.1 runs it.

    Attributes:
        rate: samples a second, after resampling.
        mel_bins, hop, window, n_fft, preemphasis: those of the log-mel spectrogram, in samples.
        subsampling, kernel, stride: those of the encoder's convolutions, which shorten it.
        decoder: from 0.32 on, vLLM decodes files with "torchcodec" where FFmpeg is installed.
        resampler: from 0.30 on, vLLM resamples with "torchaudio".
    """

    rate: int = 16000
    mel_bins: int = 128
    hop: int = 160
    window: int = 400
    n_fft: int = 512
    preemphasis: float = 0.97
    subsampling: int = 8
    kernel: int = 3
    stride: int = 2
    decoder: Literal["soundfile", "torchcodec"] = "soundfile"
    resampler: Literal["pyav", "torchaudio"] = "pyav"

    def __post_init__(self) -> None:
        require_whole(self, *(name for name in _SPELLINGS if name != "preemphasis"))
        require_choice(self, "decoder", DECODERS)
        require_choice(self, "resampler", RESAMPLERS)

    @classmethod
    def from_checkpoint(cls, folder: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a local checkpoint's config.json. `overrides` are fields that replace what was read.

        Raises `ValueError` for a model that takes no sound.
        """
        return cls.from_config(read_config(folder), **overrides)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **overrides: Any) -> Self:
        """Reads a parsed config.json. Raises `ValueError` for a model that takes no sound."""
        sound = config.get("sound_config") or config.get("audio_config")
        if not sound:
            raise ValueError("the model's config has no `sound_config`, so it takes no sound")
        return cls(**{name: sound[key] for name, key in _SPELLINGS.items() if sound.get(key) is not None} | overrides)


class SoundHeader(NamedTuple):
    """A sound's length and sampling rate, as its file states them."""

    samples: int  # in each channel
    rate: int


class SoundPlan(NamedTuple):
    """The clips that the generator cuts one sound into, and the length of the one run that they share."""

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
    """The length of the one run of placeholders that clips of these numbers of samples share."""
    return sum(subsampled(n // settings.hop, settings.subsampling, settings.kernel, settings.stride) for n in clips)


def refuse_excess(header: SoundHeader) -> None:
    """Raises `ValueError` for a sound without a rate, or one that is longer than `MAX_HOURS`."""
    if header.samples < 0 or header.rate < 1:
        raise ValueError("it has {} samples at {} a second".format(*header))
    if header.samples / header.rate > MAX_HOURS * 3600:
        raise ValueError(f"it lasts over {MAX_HOURS} hours, which is the limit")


def subsampled(frames: int, factor: int, kernel: int, stride: int) -> int:
    """The length of `frames` mel frames after log2(factor) strided, padded convolutions."""
    for _ in range(factor.bit_length() - 1):
        frames = (frames + (kernel - 1) // 2 * 2 - kernel) // stride + 1
    return frames


def clip_items(features: Any, mask: np.ndarray | None, full: int, convolutions: tuple[int, int, int]) -> list[Item]:
    """An item for each clip in `sound_features`. `full` is the number of mel frames in a clip of full length.

    The mel extractor emits one frame more than its mask counts. vLLM leaves it out, and transformers counts it.
    """
    shape: tuple[int, ...] = features.shape if hasattr(features, "dim") else ()
    if len(shape) != 3 or (mask is not None and mask.shape != shape[:2]):
        causes.malformed("`sound_features` must be shaped [clips, frames, bins], and its mask [clips, frames].")
    items = []
    for index, real in enumerate([shape[1] - 1] * shape[0] if mask is None else (mask != 0).sum(axis=1).tolist()):
        least, most = (subsampled(min(frames, shape[1]), *convolutions) for frames in (real, real + 1))
        items.append(Item(least if real <= full else None, (real,), (index,), most - least, joinable=real == full))
    return items


def join_clips(runs: Sequence[Run], clips: Sequence[Item]) -> list[Item]:
    """Joins clips into sounds. A run takes another clip while it has room and its last clip is of full length.

    A full clip is `joinable`, and one that is longer has no `features`. Raises `AlignmentError` for the latter.
    """
    uncut = [
        Misfit("clip", index, size=clip.size, detail=f"it has {sum(clip.size or ())} mel frames")
        for index, clip in enumerate(clips)
        if clip.features is None
    ]
    if uncut:
        summary = f"{len(uncut)} of {count(len(clips), 'clip')} would last over {CLIP_SECONDS} seconds."
        raise AlignmentError(summary, uncut, causes.UNCUT_SOUND)
    sounds, left = [], list(reversed(clips))
    for run in runs:
        if not left:
            break
        sound = left.pop()
        while left and sound.joinable and run.length > (sound.features or 0) + sound.spare:
            clip = left.pop()
            features = (sound.features or 0) + (clip.features or 0)
            frames = sum(sound.size or ()) + sum(clip.size or ())
            sound = clip._replace(features=features, size=(frames,), entries=sound.entries + clip.entries)
        sounds.append(sound)
    return [sound._replace(joinable=False) for sound in (*sounds, *reversed(left))]
