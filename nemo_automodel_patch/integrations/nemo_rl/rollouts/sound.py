"""Sound on the plain path. The learner's processor leaves it uncut, and under names that no learner takes."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ....core.runs import Run
from ....errors import AlignmentError
from ....media.modality import Tensors
from ....media.sound.geometry import CLIP_SECONDS, SoundSettings
from ....record.record import Record
from ....rollout.batches import SoundBatch
from ....rollout.verification import reconcile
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
    own = next((parts[0] for name in (SOUND[0], "input_features") if (parts := segments(message.get(name)))), None)
    # Not every processor returns a mask, but each pads with zeros.
    held = None if own is None else Tensors(own, own.any(dim=-1).numpy())
    try:  # stock gives no learner these features, so there are no bits to keep
        sounds, sealed = reconcile(runs, sources, held, settings, record, keep=False)
    except AlignmentError:
        raise
    except ValueError as error:  # a source that cannot be read
        raise AlignmentError(str(error)) from error

    # Every clip is as wide as a full one, so that NeMo-RL joins rows without knowing how to pad them.
    settings, clips = sealed.sounds[0].settings, [clip for sound in sounds for clip in sound]
    width = CLIP_SECONDS * settings.rate // settings.hop + 1
    features = torch.stack([F.pad(clip, (0, 0, 0, width - len(clip))) for clip in clips])
    mask = SoundBatch(features, sealed).sound_attention_mask
    fields = zip(SOUND, (features, mask), strict=True)
    if Job.current().route.learner != AUTOMODEL:
        fields = zip(MEGATRON_SOUND, (features, mask.sum(dim=1)), strict=True)
    packed = {name: _packed(message, tensor) for name, tensor in (*fields, (RECORD, (images + sealed).to_tensor()))}
    return dict.fromkeys(SOUND_FIELDS) | packed


def _packed(message: Mapping[str, Any], tensor: Any) -> Any:
    """A `PackedTensor` of the kind that the message's others are."""
    like = next((value for value in message.values() if hasattr(value, "iter_logical_segments")), None)
    if like is None:
        return importlib.import_module("nemo_rl.data.multimodal_utils").PackedTensor(tensor, 0)
    return packed_like(like, tensor)
