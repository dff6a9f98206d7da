"""The `Modality` of sound. A sound's parts are its clips, each [mel frames, bins], and they share one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import causes
from ...core.fit import Item, Media, fit
from ...core.images import Size
from ...core.runs import Run
from ...readback import upload
from ..entry import Entry
from ..measure import CHANNELS, Measurement, measure
from ..modality import Loaded, Modality, Parts, Split, Tensors
from . import sources
from .geometry import CLIP_SECONDS, SoundHeader, SoundSettings, clip_items, join_clips, plan_sound, token_count
from .mel import mel_features


@dataclass(frozen=True, kw_only=True)
class SoundRecord(Entry):
    """One processed sound. Its size is (mel frames in all clips together, bins)."""

    kind = "sound"

    clips: tuple[int, ...]  # the number of samples in each, at the settings' rate
    settings: SoundSettings

    @property
    def clip_frames(self) -> list[int]:
        """The number of mel frames in each clip, without padding."""
        return [samples // self.settings.hop for samples in self.clips]

    @property
    def shape(self) -> tuple[int, Size]:
        return len(self.clips), (sum(self.clip_frames), self.settings.mel_bins)

    @property
    def token_counts(self) -> tuple[int, ...]:
        return (token_count(self.clips, self.settings),)

    def items(self) -> list[Item]:
        return [Item(self.token_counts[0], (sum(self.clip_frames),))]


class SoundModality(Modality):
    kind, unit = "sound", "clip"
    settings_type, entry_type, header = SoundSettings, SoundRecord, SoundHeader
    argument, layout_argument = "sound_features", "sound_attention_mask"
    swapped, substituted, miscounted = causes.REORDERED, causes.OTHER_SOUND, causes.OTHER_SOUND
    values_name, shape_format = "features", "{} clips with {} mel frames of {} bins"
    plan_one = staticmethod(plan_sound)

    def load(self, index: int, source: Any, settings: SoundSettings, recorded: Any, tokens: int) -> Loaded:
        samples = sources.load(index, source, settings)
        lengths = plan_sound(SoundHeader(len(samples), settings.rate), settings).clips
        clips = np.split(np.pad(samples, (0, sum(lengths) - len(samples))), list(accumulate(lengths[:-1])))
        return Loaded(clips, [SoundRecord(clips=lengths, settings=settings, source=sources.digest(samples))])

    def render(self, data: Sequence[list[np.ndarray]], entries: Sequence[SoundRecord], settings: Any) -> Tensor:
        return mel_features([clip for clips in data for clip in clips], settings)

    def views(self, tensor: Tensor, entries: Sequence[SoundRecord]) -> list[Any]:
        clips = iter(tensor)
        return [[next(clips)[:frames] for frames in entry.clip_frames] for entry in entries]

    def split(self, own: Tensors, runs: Sequence[Run], settings: SoundSettings, recorded: Sequence[Any]) -> Split:
        full = CLIP_SECONDS * settings.rate // settings.hop
        clips = clip_items(own.values, own.layout, full, (settings.subsampling, settings.kernel, settings.stride))
        real = [own.values[index, : sum(clip.size or ())] for index, clip in enumerate(clips)]
        items = join_clips(runs, clips)
        return Split(items, [[real[entry] for entry in item.entries] for item in items])

    def measure(self, parts: Parts) -> Measurement:
        rows = measure([clip.expand(CHANNELS, -1, -1) for clip in parts]).cpu().numpy()
        return Measurement.join((sum(map(len, parts)), parts[0].shape[1]), rows)

    def source_difference(self, made: Any, recorded: Any) -> str:
        return ""  # decoding and resampling may round differently on another machine, so only the features decide

    def pair(
        self, runs: Sequence[Run], media: Media, recorded: Sequence[Any], counts: Any, documents: Mapping[Run, int]
    ) -> list[Item]:
        return fit(runs, join_clips(runs, media.items), self.unit, media.cause)

    def measure_argument(self, values: Any, layout: Tensor | None) -> Tensor | None:
        if (
            not isinstance(values, Tensor)
            or values.dim() != 3
            or (layout is not None and layout.shape != values.shape[:2])
        ):
            return None
        clips, frames, bins = values.shape
        sizes = torch.full((clips, 2), bins, device=values.device)
        # Without a mask, only the last frame of each clip is padding.
        sizes[:, 0] = frames - 1 if layout is None else (upload(layout, values.device, torch.int64) != 0).sum(dim=1)
        return measure(values[:, None].expand(-1, CHANNELS, -1, -1), sizes)

    def measurements(self, media: Media, items: Sequence[Item], rows: Mapping[str, np.ndarray]) -> list[Measurement]:
        bins = media.data[0].shape[-1]
        return super().measurements(media, [item._replace(size=(sum(item.size or ()), bins)) for item in items], rows)
