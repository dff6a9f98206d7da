"""Compares the generator's vision encoder with the learner's, by the features that each gives one test picture."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import settings as environment
from ..core import causes
from ..errors import AlignmentError
from ..media.image.settings import ImageSettings
from ..media.pixels import normalise
from ..media.settings import MERGE

# At the released depth and width, with random weights, two bfloat16 encoders lie up to NOISE apart if their attention
# rounds differently, and each lies about as far from float32. Equal kernels give 0, but vLLM chooses its own.
# A trained tower may round worse, so the learner also measures its own noise.
NOISE = 0.02
MARGIN = 3


class Probe(NamedTuple):
    """What a learner's vision encoder makes of the probe picture."""

    features: Tensor  # float32 and flat, on the CPU
    noise: float  # the gap that its own rounding causes; 0 unless it was asked for
    trains: bool  # whether any of the encoder's weights is trainable


def pattern(height: int, width: int) -> np.ndarray:
    """A test picture, uint8 [height, width, 3], equal in every process: slopes of colour, hard edges and grain."""
    rows, columns, channels = np.ogrid[:height, :width, :3]
    grain = np.frombuffer(hashlib.shake_128(b"probe").digest(height * width * 3), dtype=np.uint8)
    slopes = (rows * (1 + channels) + columns * (3 - channels)) // 2 % 192 + grain.reshape(height, width, 3) // 4
    return np.where((rows // 11 + columns // 17) % 5 == 0, 255 * (rows // 11 % 2), slopes).astype(np.uint8)


def probe_picture(settings: ImageSettings) -> np.ndarray:
    """A `pattern` of a size that needs no resizing. It is oblong where allowed, so that swapped axes show."""
    cell = MERGE * settings.patch_size
    return pattern(8 * cell, 12 * cell) if settings.dynamic else pattern(settings.tile_size, settings.tile_size)


def probe_pixels(settings: ImageSettings) -> Tensor:
    """The probe picture as an encoder takes it: normalised, bfloat16, [1, 3, height, width]."""
    return normalise(torch.from_numpy(probe_picture(settings)).permute(2, 0, 1)[None].float(), settings).bfloat16()


def nudged(pixels: Tensor) -> Tensor:
    """Returns bfloat16 `pixels` with each value's last bit flipped, so that every later step rounds anew."""
    return (pixels.view(torch.int16) ^ 1).view(torch.bfloat16)


def gap(features: Tensor, reference: Tensor) -> float:
    """The relative error of `features`: the norm of the difference over that of `reference`. Infinite if undefined."""
    if features.shape != reference.shape:
        return float("inf")
    ratio = (features.double() - reference.double()).norm() / reference.double().norm()
    return float(ratio) if ratio.isfinite() else float("inf")


def limit(own_noise: float) -> float:
    """The largest gap allowed: the user's, or else what rounding explains, given the learner's own noise."""
    return environment.max_encoder_gap() or MARGIN * max(NOISE, own_noise if np.isfinite(own_noise) else 0)


def require_same_encoder(gaps: list[float], own_noise: float) -> None:
    """Raises `AlignmentError` if one of the generator's ranks lies further from the learner than rounding explains."""
    wrong = [each for each in gaps if each > limit(own_noise)]
    if wrong:
        rule = f"{environment.MAX_ENCODER_GAP} allows" if environment.max_encoder_gap() else "rounding explains"
        summary = (
            f"The generator's vision encoder is not the learner's. On {len(wrong)} of its {len(gaps)} ranks, the "
            f"features of one image differ by up to {max(wrong):.1%}, and {rule} {limit(own_noise):.1%}."
        )
        raise AlignmentError(summary, cause=causes.ENCODER_DIFFERS)
