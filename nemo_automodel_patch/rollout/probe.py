"""Compares the generator's vision encoder with the learner's, by the features that each gives one test picture."""

import hashlib
import math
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

# With trained towers, healthy pairs lay up to 3 times the learner's own noise apart. On the probe picture, a tower in
# fp8 or without its last bias lay more than 5 times the noise away.
MARGIN = 4
LEAST_NOISE = 0.0125  # a tower that happens to round well on one picture must not narrow the limit


class Probe(NamedTuple):
    """What a learner's vision encoder makes of the probe picture."""

    features: Tensor  # float32 [tokens, width], on the CPU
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
    """Returns bfloat16 `pixels` with the last bit of every fourth column flipped, so that later steps round anew.

    Flipping all of them would change the picture by more than rounding does, and widen the limit.
    """
    bits = pixels.clone().view(torch.int16)
    bits[..., ::4] ^= 1
    return bits.view(torch.bfloat16)


def gap(features: Tensor, reference: Tensor) -> float:
    """How far one encoder's features lie from another's, as a relative error.

    It is the median token's error, unless a smaller share of the tokens is off by more in proportion: the worst
    twentieth counts by a tenth of its error. A norm would not do, since rounding alone can change a few of a trained
    tower's tokens entirely. Nor would the median alone, which is blind to half of them.

    Two bfloat16 encoders differ if their gap is above `MARGIN` times the noise. The noise is the gap between the
    reference and its own float32 run on the same picture, and at least `LEAST_NOISE`.

    Args:
        features: as many values as `reference`, in its order and in any shape.
        reference: [..., width], one row for each token.

    Returns:
        The gap, or infinity if the sizes differ or a value is not finite.
    """
    if features.numel() != reference.numel():
        return math.inf
    if reference.numel() == 0:
        return 0.0
    reference = reference.double().reshape(-1, reference.shape[-1])
    sizes = reference.norm(dim=-1)
    sizes = sizes.clamp(min=sizes.median() / 10 + 1e-30)  # a token whose terms cancel is small, with the usual error
    errors = (features.double().reshape_as(reference) - reference).norm(dim=-1) / sizes
    if not errors.isfinite().all():
        return math.inf
    worse_half = errors.topk(math.ceil(len(errors) / 2)).values
    shares = torch.arange(1, len(worse_half) + 1, dtype=torch.float64, device=errors.device) / len(worse_half)
    return float((worse_half * shares).max())


def limit(own_noise: float) -> float:
    """The largest gap allowed: the user's, or else what rounding explains, given the learner's own noise."""
    return environment.max_encoder_gap() or MARGIN * max(LEAST_NOISE, own_noise if math.isfinite(own_noise) else 0)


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
