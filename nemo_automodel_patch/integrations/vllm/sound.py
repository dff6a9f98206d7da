"""Sound in vLLM: reads a processed one from the fields that go to the engine, and finds the settings with a probe."""

import functools
import importlib
import inspect
import io
import wave
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...media.files import require_extra
from ...media.registry import modality_of
from ...media.sound import sources
from ...media.sound.geometry import DECODERS, RESAMPLERS, SoundHeader, SoundSettings, plan_sound
from ...media.sound.modality import SoundRecord
from ...rollout.reproduction import reproduce
from ...rollout.verification import VERIFY_SLACK, same_values
from .engine import MEL, MEL_MASK
from .front_ends import FrontEnd, Reader, data_url, first_match

_PROBE_RATE = 22050  # not the model's, so that the sound is resampled


def _configured(model_config: Any) -> SoundSettings:
    """The sound settings in an engine's config, with the decoder and resampler that this vLLM defaults to."""
    parser = importlib.import_module("vllm.multimodal.parse").MultiModalDataParser
    resampler = inspect.signature(parser).parameters["audio_resample_method"].default
    chosen = model_config.get_multimodal_config().media_io_kwargs.get("audio", {}).get("audio_backend") or "auto"
    decoder = "torchcodec" if chosen in ("auto", "torchcodec") and _has_torchcodec() else "soundfile"
    return SoundSettings.from_config(model_config.hf_config.to_dict(), decoder=decoder, resampler=resampler)


@functools.cache
def _has_torchcodec() -> bool:
    """Whether this vLLM can decode with torchcodec, which may be installed without the FFmpeg that it needs."""
    decode = getattr(importlib.import_module("vllm.multimodal.media.audio"), "load_audio_torchcodec", None)
    with wave.open(file := io.BytesIO(), "wb") as silence:
        silence.setparams((1, 2, 16000, 0, "NONE", ""))
        silence.writeframes(bytes(3200))
    try:
        return decode is not None and bool(decode(io.BytesIO(file.getvalue()), sr=None))
    except ImportError:
        return False


def _capture(index: int, fields: Mapping[str, Any], inputs: Any, info: Any) -> SoundRecord:
    samples, settings = inputs.mm_data_items["audio"][index], _configured(info.ctx.model_config)  # mono, and resampled
    found = modality_of(settings).measure(
        [clip[real != 0] for clip, real in zip(fields[MEL], fields[MEL_MASK], strict=True)]
    )
    return SoundRecord(
        clips=plan_sound(SoundHeader(len(samples), settings.rate), settings).clips,
        settings=settings,
        source=sources.digest(np.asarray(samples)),
        fingerprint=found.fingerprint,
        checksum=found.checksum,
        captured=True,
    )


def _observe(front: FrontEnd, stated: SoundSettings) -> SoundSettings:
    """Confirms the stated mel features with a probe, and finds the decoder and the resampler that give them."""
    noise = np.random.RandomState(0).uniform(-0.5, 0.5, (_PROBE_RATE // 2, 2))
    soundfile = require_extra("soundfile", "nemo-automodel-patch[sound]")
    soundfile.write(file := io.BytesIO(), noise, _PROBE_RATE, format="MP3")
    fields, _, tokens = front.render("audio", data_url("audio/mpeg", file.getvalue()))

    def gives_them(settings: SoundSettings) -> bool:
        try:
            ours = reproduce([file.getvalue()], [tokens], settings).sound_features
        except ValueError:  # another count, or a decoder that cannot load here
            return False
        return same_values(fields[MEL], ours, VERIFY_SLACK)

    others = (replace(stated, decoder=decoder, resampler=each) for decoder in DECODERS for each in RESAMPLERS)
    why = f"it made mel features of {list(fields[MEL].shape)} in {tokens} tokens, which `reproduce` does not"
    return first_match("sound", why, gives_them, dict.fromkeys([stated, *others]))


READER = Reader("audio", (MEL,), _configured, _observe, _capture)
