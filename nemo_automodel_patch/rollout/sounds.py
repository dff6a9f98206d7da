"""Rebuilds the generator's clips and mel features from a sound, and verifies those that a learner has."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from ..core.fit import Item, fit
from ..core.runs import Run
from ..core.sounds import CLIP_SECONDS, clip_items, join_clips
from ..record.level import Level
from ..record.measure import Measurement, measure_sound
from ..record.record import Record
from ..record.sound_settings import SoundSettings
from ..record.video_and_sound import SoundRecord
from . import evidence, sound_sources
from .mel import mel_features
from .sound_geometry import SoundHeader, plan_sound
from .sound_sources import SoundSource


@dataclass(frozen=True, eq=False)
class SoundBatch:
    """`sound_features` is float32 [clips, frames, bins], and `sound_attention_mask` is 1 on its real frames."""

    sound_features: Tensor
    sound_attention_mask: Tensor
    record: Record

    @property
    def levels(self) -> list[Level]:
        """How far each sound is known to be the generator's."""
        return [sound.level for sound in self.record.sounds]


def reproduce_sounds(
    sources: Sequence[SoundSource], runs: Sequence[Run], settings: SoundSettings, record: Record | None = None
) -> SoundBatch:
    """See `reproduce`."""
    recorded = None if record is None else record.sounds
    evidence.check_sources(recorded, len(sources), "sound")
    settings = recorded[0].settings if recorded else settings
    made, clips, items = [], [], []
    for index, source in enumerate(sources):
        samples = sound_sources.load(index, source, settings)
        plan = plan_sound(SoundHeader(len(samples), settings.rate), settings)
        made.append(SoundRecord(clips=plan.clips, settings=settings, source=sound_sources.digest(samples)))
        clips += np.split(np.pad(samples, (0, sum(plan.clips) - len(samples))), list(accumulate(plan.clips[:-1])))
        items.append(Item(plan.tokens, made[-1].shape[1][:1]))
    fit(runs, items, "clip")
    features, mask = mel_features(clips, settings)
    found = measure_sounds(features, mask, clip_entries(made))
    return SoundBatch(features, mask, Record(sounds=evidence.sealed(made, found, recorded)))


def verify_sounds(
    features: Tensor,
    mask: Tensor | None,
    runs: Sequence[Run],
    settings: SoundSettings,
    sources: Sequence[SoundSource] | None,
    record: Record | None,
) -> list[Level]:
    """See `verify`."""
    full = CLIP_SECONDS * settings.rate // settings.hop
    convolutions = settings.subsampling, settings.kernel, settings.stride
    clips = clip_items(features, None if mask is None else mask.cpu().numpy(), full, convolutions)
    items = fit(runs, join_clips(runs, clips), "clip")
    if mask is None:
        mask = (torch.arange(features.shape[1]) < features.shape[1] - 1).expand(features.shape[:2])
    entries = [item.entries for item in items]
    found = measure_sounds(features, mask, entries)
    if sources is not None:
        made = reproduce_sounds(sources, runs, settings, record)
        wanted = _real_frames(made.sound_features, made.sound_attention_mask, clip_entries(made.record.sounds))
        return evidence.levels_by_values(made.record.sounds, found, _real_frames(features, mask, entries), wanted)
    return evidence.levels_by_record(() if record is None else record.sounds, found)


def measure_sounds(features: Tensor, mask: Tensor, entries: Sequence[Sequence[int]]) -> list[Measurement]:
    """Each sound, which has these `entries` of `features`. This reads their device."""
    if not entries:
        return []
    rows, frames = measure_sound(features, mask).cpu().numpy(), (mask != 0).sum(dim=1).cpu().numpy()
    return [Measurement.join((int(frames[list(each)].sum()), features.shape[2]), rows[list(each)]) for each in entries]


def clip_entries(sounds: Sequence[SoundRecord]) -> list[range]:
    """Where each sound's clips lie in `sound_features`."""
    return [range(*ends) for ends in pairwise(accumulate((len(sound.clips) for sound in sounds), initial=0))]


def _real_frames(features: Tensor, mask: Tensor, entries: Sequence[Sequence[int]]) -> list[Tensor]:
    return [features[list(each)][mask[list(each)] != 0] for each in entries]
