"""Reads a processed video or sound from the fields that vLLM sends to its engine, and its settings from the config."""

import functools
import importlib
import inspect
import io
import wave
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import UnsupportedUpstreamError
from ...record.measure import Measurement
from ...record.sound_settings import SoundSettings
from ...record.video_and_sound import SoundRecord, VideoRecord, held_frames
from ...record.video_settings import VideoSettings, sampling
from ...rollout import sound_sources, video_sources
from ...rollout.pixels import normalise
from ...rollout.sound_geometry import SoundHeader, plan_sound
from ...rollout.sounds import measure_sounds

FRAMES = "pixel_values_flat_video"
MEL, MEL_MASK = "input_audio_features", "feature_attention_mask"


def refuse_pruning(rate: float | None, setting: str = "video_pruning_rate") -> None:
    """Raises `UnsupportedUpstreamError` if vLLM prunes video at this rate."""
    if rate:
        raise UnsupportedUpstreamError(
            f"vLLM prunes video (EVS): `{setting}` is {rate}. Which tokens it keeps depends on the encoder's output, "
            f"and the ids do not show it, so no learner can train on what it saw.\nFix: set `{setting}` to 0."
        )


def video_settings(model_config: Any) -> VideoSettings:
    """What an engine's configuration states. It does not state `resize`, nor how frames are counted."""
    options = model_config.get_multimodal_config().media_io_kwargs.get("video", {})
    return VideoSettings.from_config(model_config.hf_config.to_dict(), **sampling(options))


def sound_settings(model_config: Any) -> SoundSettings:
    """What an engine's configuration states, with the libraries that this vLLM uses by default."""
    parser = importlib.import_module("vllm.multimodal.parse").MultiModalDataParser
    resampler = inspect.signature(parser).parameters["audio_resample_method"].default
    chosen = model_config.get_multimodal_config().media_io_kwargs.get("audio", {}).get("audio_backend") or "auto"
    decoder = "torchcodec" if chosen in ("auto", "torchcodec") and _has_torchcodec() else "soundfile"
    return SoundSettings.from_config(model_config.hf_config.to_dict(), decoder=decoder, resampler=resampler)


@functools.cache
def _has_torchcodec() -> bool:
    """Whether this vLLM can decode with it. It may be installed without the FFmpeg that it needs."""
    decode = getattr(importlib.import_module("vllm.multimodal.media.audio"), "load_audio_torchcodec", None)
    with wave.open(file := io.BytesIO(), "wb") as silence:
        silence.setparams((1, 2, 16000, 0, "NONE", ""))
        silence.writeframes(bytes(3200))
    try:
        return decode is not None and bool(decode(io.BytesIO(file.getvalue()), sr=None))
    except ImportError:
        return False


def read_frames(fields: Mapping[str, Any], settings: VideoSettings) -> Tensor:
    """[frames, 3, height, width], normalised, as the learner must hold them."""
    frames = fields[FRAMES]
    frames = frames.expand(held_frames(len(frames), settings.tubelet), -1, -1, -1)
    return normalise(frames, settings) if frames.dtype == torch.uint8 else frames


def read_video(fields: Mapping[str, Any], settings: VideoSettings, decoded: Any) -> VideoRecord:
    """`decoded` is the uint8 [frames, height, width, 3] that vLLM made these fields of."""
    settings = replace(settings, resize="uint8" if fields[FRAMES].dtype == torch.uint8 else "float32")
    found = Measurement.of(read_frames(fields, settings))
    return VideoRecord(
        frames=tuple(map(int, fields["frames_indices"])),
        frame_ms=int(fields["frame_duration_ms"]),
        size=found.size,
        settings=settings,
        source=video_sources.digest(list(map(np.asarray, decoded))),
        fingerprint=found.fingerprint,
        checksum=found.checksum,
        captured=True,
    )


def read_sound(fields: Mapping[str, Any], settings: SoundSettings, samples: Any) -> SoundRecord:
    """`samples` is what vLLM made these fields of: mono, and resampled."""
    (found,) = measure_sounds(fields[MEL], fields[MEL_MASK], [range(len(fields[MEL]))])
    return SoundRecord(
        clips=plan_sound(SoundHeader(len(samples), settings.rate), settings).clips,
        settings=settings,
        source=sound_sources.digest(np.asarray(samples)),
        fingerprint=found.fingerprint,
        checksum=found.checksum,
        captured=True,
    )
