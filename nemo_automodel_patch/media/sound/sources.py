"""Decodes and resamples a sound with the generator's libraries. Nothing is ever downloaded."""

import contextlib
import functools
import gc
import hashlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .. import files
from .geometry import MAX_HOURS, SoundHeader, SoundSettings, refuse_excess

# A file, or what vLLM takes in its place: samples with their rate, or alone at the model's rate.
SoundSource = bytes | str | os.PathLike[str] | np.ndarray | tuple[Any, float]
_DECODED = "(samples, rate)"
_EXTRA = "nemo-automodel-patch[sound]"
_VLLMS = "the release of it that vLLM uses"
_SHORTEST_FRAME = 1024  # samples; the generator gives PyAV's resampler no fewer
_UNSTATED = 2**63 - 1  # libsndfile's length for a file that states none
_BLOCK = 2**22  # samples of each channel that are held at a time
_VORBIS_BLOCK = 8192  # the most samples of padding that a Vorbis stream ends with


def header(source: SoundSource, folder: Path = Path()) -> SoundHeader:
    """A file's length and rate, decoding it only if it states no length.

    The length that a compressed format such as AAC or Opus states may be a few milliseconds off. Raises `OSError` or
    `ValueError` if the file cannot be read.
    """
    with files.binary(source, folder, _DECODED) as file:
        return _header(file)


def load(index: int, source: SoundSource, settings: SoundSettings) -> np.ndarray:
    """Decodes sound `index` to float32 mono samples at the model's rate. Raises `ValueError` if it cannot."""
    try:
        if isinstance(source, tuple):
            samples, rate = np.asarray(source[0]), round(source[1])
        elif hasattr(source, "shape"):
            samples, rate = np.asarray(source), settings.rate
        else:
            with files.binary(source, Path(), _DECODED) as file:
                samples, rate = _decode(file, settings)
        if samples.ndim not in (1, 2):
            raise ValueError(f"its samples must be shaped [time] or [channels, time], not {list(samples.shape)}")
        if samples.ndim == 2 and samples.shape[0] > samples.shape[1]:
            if rate != settings.rate:  # the generator would resample across the channels
                raise ValueError(f"its samples must be shaped [channels, time], not {list(samples.shape)}")
            samples = samples.T
        refuse_excess(SoundHeader(samples.shape[-1], rate))
        samples = samples if rate == settings.rate else _resampled(samples, rate, settings)
        if not np.isfinite(samples).all():
            raise ValueError("some of its samples are not finite")
        return (samples.mean(axis=0) if samples.ndim == 2 else samples).astype(np.float32)
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"sound {index} cannot be read: {error}") from error


def decode_all(source: SoundSource) -> None:
    """Decodes a whole file. Raises `ValueError` if it is damaged, or far shorter than it states."""
    with files.binary(source, Path(), _DECODED) as file:
        stated, (samples, _) = _header(file), _decode(file, SoundSettings())
    if len(samples) < 0.9 * stated.samples - _VORBIS_BLOCK or not np.isfinite(samples).all():
        raise ValueError(f"only {np.isfinite(samples).sum():,} of its {stated.samples:,} samples can be decoded")


def digest(samples: np.ndarray) -> str:
    """16 hexadecimal digits of a hash of the samples that `load` returns."""
    return hashlib.sha256(np.ascontiguousarray(samples, "<f4").data).hexdigest()[:16]


def _header(file: BinaryIO) -> SoundHeader:
    with _in_soundfile(file) as sound:
        if sound is not None and sound.frames != _UNSTATED:
            return SoundHeader(sound.frames, sound.samplerate)
    with _in_pyav(file) as (container, stream):
        seconds = stream.duration * stream.time_base if stream.duration else (container.duration or 0) / 1e6
        # A live recording states no length.
        samples = round(seconds * stream.rate) or sum(frame.samples for frame in _frames(container, stream))
        return SoundHeader(samples, stream.rate)


def _decode(file: BinaryIO, settings: SoundSettings) -> tuple[np.ndarray, int]:
    """Mono samples and their rate, from the first of the generator's decoders that can read the file."""
    refuse_excess(_header(file))
    if settings.decoder == "torchcodec":
        with contextlib.suppress(RuntimeError):  # such as for two MP3s of different rates that were joined
            return _by_torchcodec(file)
    with _in_soundfile(file) as sound:
        if sound is not None and sound.frames == _UNSTATED:
            raise ValueError("it does not state its length, and vLLM reads such a FLAC file only with torchcodec")
        if sound is not None:
            read = functools.partial(sound.read, _BLOCK, dtype="float32", always_2d=True)
            blocks = [each.T.mean(axis=0) for each in itertools.takewhile(len, (read() for _ in itertools.count()))]
            return np.concatenate([np.empty(0, np.float32), *blocks]), sound.samplerate
    with _in_pyav(file) as (container, stream):
        blocks = [frame.to_ndarray().astype(np.float32).mean(axis=0) for frame in _frames(container, stream)]
        return np.concatenate([np.empty(0, np.float32), *blocks]), stream.rate


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """PyAV's decoded frames. Raises `ValueError` once they pass the limit, whatever the header said."""
    samples = 0
    for frame in container.decode(stream):
        refuse_excess(SoundHeader(samples := samples + frame.samples, stream.rate))
        yield frame


@contextlib.contextmanager
def _in_soundfile(file: BinaryIO) -> Iterator[Any]:
    """Yields the sound, opened with libsndfile, or None for a format that the generator leaves to PyAV."""
    soundfile = files.require_extra("soundfile", _EXTRA)
    file.seek(0)
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        sound = contextlib.nullcontext()
    with sound as opened:
        yield opened


@contextlib.contextmanager
def _in_pyav(file: BinaryIO) -> Iterator[tuple[Any, Any]]:
    av = files.require_extra("av", _EXTRA)
    file.seek(0)
    try:
        with av.open(file, "r") as container:
            if not container.streams.audio:
                raise ValueError("it has no sound track")
            yield container, container.streams.audio[0]
    except av.FFmpegError as error:
        raise ValueError(f"neither libsndfile nor FFmpeg can decode it ({error.strerror})") from None


def _by_torchcodec(file: BinaryIO) -> tuple[np.ndarray, int]:
    file.seek(0)
    decoder = files.require_extra("torchcodec.decoders", _VLLMS).AudioDecoder(file)
    decoded = decoder.get_samples_played_in_range(0.0, MAX_HOURS * 3600 + 1)
    samples, seconds = decoded.data.numpy().mean(axis=0), decoder.metadata.duration_seconds
    if decoder.metadata.codec == "vorbis" and seconds is not None:
        stated = round(seconds * decoded.sample_rate)
        samples = samples[:stated] if len(samples) - stated <= _VORBIS_BLOCK else samples
    return samples, decoded.sample_rate


def _resampled(samples: np.ndarray, rate: int, settings: SoundSettings) -> np.ndarray:
    if settings.resampler == "torchaudio":
        import torch

        resample = files.require_extra("torchaudio", _VLLMS).transforms.Resample(rate, settings.rate)
        with torch.backends.mkldnn.flags(enabled=False):  # as in the generator; that kernel rounds differently
            return resample(torch.tensor(samples, dtype=torch.float32)).numpy()
    if samples.ndim == 2:
        return np.stack([_resampled(channel, rate, settings) for channel in samples])
    av = files.require_extra("av", _EXTRA)
    filled = np.pad(samples.astype(np.float32), (0, max(_SHORTEST_FRAME - len(samples), 0)))
    frame = av.AudioFrame.from_ndarray(filled[None], format="fltp", layout="mono")
    frame.sample_rate = rate

    def through_pyav(**options: int) -> list[np.ndarray]:
        resampler = av.AudioResampler(format="fltp", layout="mono", rate=settings.rate, **options)
        return [block.to_ndarray()[0] for given in (frame, None) for block in resampler.resample(given)]

    # A resampler's threads live on in cyclic garbage, and a forked child hangs when it collects that.
    try:
        blocks = through_pyav(threads=1)
    except TypeError:  # an older PyAV has no such option
        blocks = through_pyav()
        gc.collect()
    return np.concatenate(blocks)[: math.ceil(len(samples) * settings.rate / rate)]
