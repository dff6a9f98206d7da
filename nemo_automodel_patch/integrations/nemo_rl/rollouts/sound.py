"""Sound on the plain path. The learner's processor leaves it uncut, and under names that no learner takes."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from ....core.runs import Run
from ....core.sounds import CLIP_SECONDS
from ....errors import AlignmentError
from ....record.record import Record
from ....record.sound_settings import SoundSettings
from ....rollout.pixels import same_pixels
from ....rollout.sounds import reproduce_sounds
from ....rollout.verification import REPAIR_SLACK
from ..job import Job
from ..route import AUTOMODEL
from ..transport import MEGATRON_SOUND, RECORD, SOUND, SOUND_FIELDS, packed_like, segments
from .messages import Changes


def changes_for(
    message: Mapping[str, Any],
    sources: Sequence[Any],
    runs: Sequence[Run],
    settings: SoundSettings,
    record: Record | None,
    images: Record,
) -> Changes:
    """What gives the message the generator's clips for `runs`, as the job's learner takes them, and their record.

    `images` is the record of the message's images, which that joins. Raises `AlignmentError` if they cannot be rebuilt.
    """
    try:
        made = reproduce_sounds(sources, runs, settings, record)
    except AlignmentError:
        raise
    except ValueError as error:  # a source that cannot be read
        raise AlignmentError(str(error)) from error
    own = next((parts[0] for name in (SOUND[0], "input_features") if (parts := segments(message.get(name)))), None)
    repaired = own is None or not same_pixels(own, made.sound_features, REPAIR_SLACK)

    # Every clip is as wide as a full one, so that NeMo-RL joins rows without knowing how to pad them.
    settings = made.record.sounds[0].settings
    missing = CLIP_SECONDS * settings.rate // settings.hop + 1 - made.sound_features.shape[1]
    features, mask = F.pad(made.sound_features, (0, 0, 0, missing)), F.pad(made.sound_attention_mask, (0, missing))
    fields = zip(SOUND, (features, mask), strict=True)
    if Job.current().route.learner != AUTOMODEL:
        fields = zip(MEGATRON_SOUND, (features, mask.sum(dim=1)), strict=True)
    sealed = images + Record(sounds=[replace(sound, repaired=repaired) for sound in made.record.sounds])
    packed = {name: _packed(message, tensor) for name, tensor in (*fields, (RECORD, sealed.to_tensor()))}
    return dict.fromkeys(SOUND_FIELDS) | packed


def _packed(message: Mapping[str, Any], tensor: Any) -> Any:
    """A `PackedTensor` of the kind that the message's others are."""
    like = next((value for value in message.values() if hasattr(value, "iter_logical_segments")), None)
    if like is None:
        return importlib.import_module("nemo_rl.data.multimodal_utils").PackedTensor(tensor, 0)
    return packed_like(like, tensor)
