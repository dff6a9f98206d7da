"""Compares the generator's vision encoder with the learner's, by the features that each gives one test picture."""

import hashlib

import numpy as np
from torch import Tensor

from .. import settings as environment
from ..core import causes
from ..errors import AlignmentError
from ..media.image.settings import ImageSettings
from ..media.settings import MERGE

# At the released depth and width, with random weights, two bfloat16 encoders lie up to NOISE apart if their attention
# rounds differently, and each lies about as far from float32. Equal kernels give 0, but vLLM chooses its own.
# A trained tower may round worse, so the learner also measures its own distance from float32.
NOISE = 0.02
MARGIN = 3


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


def gap(features: Tensor, reference: Tensor) -> float:
    """The relative error of `features`: the norm of the difference over that of `reference`. Infinite if undefined."""
    if features.shape != reference.shape:
        return float("inf")
    ratio = (features.double() - reference.double()).norm() / reference.double().norm()
    return float(ratio) if ratio.isfinite() else float("inf")


def limit(own_noise: float) -> float:
    """The largest gap allowed: the user's, or else what rounding explains, given the learner's gap to float32."""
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
