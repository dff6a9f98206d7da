"""Computes the generator's log-mel features with the same operations, so that they are equal bit for bit."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .geometry import SoundSettings

_LOG_FLOOR = 2**-24
_EPSILON = 1e-5


def mel_features(clips: Sequence[np.ndarray], settings: SoundSettings) -> Tensor:
    """The normalised log-mel features of mono clips: float32 [clips, frames, bins], padded with zeros."""
    longest = max(map(len, clips), default=0)
    features = torch.empty(len(clips), longest // settings.hop + 1, settings.mel_bins, device="cpu")
    real = torch.tensor([len(clip) // settings.hop for clip in clips], dtype=torch.int64, device="cpu")
    mask = torch.arange(features.shape[1], device="cpu") < real[:, None]
    for index, clip in enumerate(clips):  # one at a time: a spectrum takes four times the memory of its features
        features[index] = _normalised(_log_mel(torch.tensor(clip, device="cpu"), longest, settings), mask[index])
    return features


def _log_mel(clip: Tensor, length: int, settings: SoundSettings) -> Tensor:
    """The log-mel spectrogram, [frames, bins], of a clip that is padded with silence to `length` samples."""
    emphasised = clip.new_zeros(length)
    emphasised[: len(clip)] = torch.cat([clip[:1], clip[1:] - settings.preemphasis * clip[:-1]])
    window = torch.hann_window(settings.window, periodic=False, device="cpu")
    lengths = settings.n_fft, settings.hop, settings.window
    spectrum = torch.stft(emphasised[None], *lengths, window, pad_mode="constant", return_complex=True)
    power = spectrum.real.square() + spectrum.imag.square()
    return (_filters(settings) @ power + _LOG_FLOOR).log()[0].T


def _normalised(mel: Tensor, mask: Tensor) -> Tensor:
    """Scales each bin to a mean of 0 and a deviation of 1 over the frames in `mask`, and zeroes the rest."""
    real, frames = mask[:, None], mask.sum()
    mean = (mel * real).sum(dim=0) / frames
    variance = ((mel * real - mean) ** 2 * real).sum(dim=0) / (frames - 1)
    return (mel - mean) / (variance.sqrt() + _EPSILON) * real


@functools.cache
def _filters(settings: SoundSettings) -> Tensor:
    from transformers.audio_utils import mel_filter_bank

    bins, highest = settings.n_fft // 2 + 1, settings.rate / 2
    bank = mel_filter_bank(bins, settings.mel_bins, 0.0, highest, settings.rate, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(bank.T).float()
