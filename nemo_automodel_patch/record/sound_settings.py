"""What decides the mel features that the generator makes of a sound."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from .image_settings import read_config, require_choice, require_whole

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
        decoder: from 0.35 on, vLLM decodes files with "torchcodec" where FFmpeg is installed.
        resampler: from 0.35 on, vLLM resamples with "torchaudio".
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
        """The same from the config itself."""
        sound = config.get("sound_config") or config.get("audio_config")
        if not sound:
            raise ValueError("the model's config has no `sound_config`, so it takes no sound")
        return cls(**{name: sound[key] for name, key in _SPELLINGS.items() if sound.get(key) is not None} | overrides)
