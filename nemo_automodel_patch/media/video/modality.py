"""The `Modality` of video. A video's parts are its frames, and each tubelet of frames fills one run of placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from ...core import causes
from ...core.fit import Item, Media, fit
from ...core.images import Images, Size, grid_items
from ...core.runs import Run
from ..entry import Entry
from ..measure import Measurement
from ..modality import Loaded, Modality, Split, Tensors
from ..pixels import as_tensor, bicubic, normalise
from ..settings import MERGE
from . import sources
from .geometry import VideoHeader, VideoSettings, held_frames, plan_video, tubelet_counts
from .tubelets import refuse_joined, separate, share_runs


@dataclass(frozen=True, kw_only=True)
class VideoRecord(Entry):
    """One processed video."""

    kind = "video"

    frames: tuple[int, ...]  # the number of each frame in its file
    frame_ms: int  # a frame's timestamp in the prompt is its number times this
    size: Size  # of each frame, in pixels
    settings: VideoSettings

    @property
    def shape(self) -> tuple[int, Size]:
        return held_frames(len(self.frames), self.settings.tubelet), self.size

    @property
    def token_counts(self) -> tuple[int, ...]:
        return tubelet_counts(len(self.frames), self.size, self.settings)


def unrecorded_video(frames: int, size: Size, tubelet: int) -> VideoRecord:
    """An entry for a video of which only the shape is known."""
    return VideoRecord(frames=tuple(range(frames)), frame_ms=0, size=size, settings=VideoSettings(tubelet=tubelet))


class VideoModality(Modality):
    kind, unit = "video", "tubelet"
    settings_type, entry_type, header = VideoSettings, VideoRecord, VideoHeader
    argument = "pixel_values_videos"
    swapped, substituted, miscounted = causes.REORDERED, causes.OTHER_FRAMES, causes.JOINED_VIDEOS
    values_name, shape_format = "frames", "{} frames of {}x{} pixels"
    absence = "neither `num_frames` nor `{}` gives any"
    plan_one, share = staticmethod(plan_video), staticmethod(share_runs)

    def load(self, index: int, source: Any, settings: Any, recorded: VideoRecord | None, tokens: int) -> Loaded:
        def decode(used: VideoSettings) -> Loaded:
            frames, plan = sources.load(index, source, used, recorded.frames if recorded else None)
            geometry: dict[str, Any] = {"frames": plan.frames, "frame_ms": plan.frame_ms, "size": plan.size}
            return Loaded(frames, [VideoRecord(**geometry, settings=used, source=sources.digest(frames))])

        loaded = decode(settings)
        if recorded and self.source_difference(loaded.options[0], recorded) and not isinstance(source, tuple):
            # A captured record cannot know `recounts`, which decides where an MPEG stream starts. Its digest tells.
            other = decode(replace(settings, recounts=not settings.recounts))
            return loaded if self.source_difference(other.options[0], recorded) else other
        return loaded

    def draw(self, data: Sequence[np.ndarray], entry: VideoRecord, out: Tensor) -> None:
        for index, room in enumerate(out):  # one at a time, to bound the float32 copy of a large frame
            frame = as_tensor(data[min(index, len(data) - 1)], entry.settings)
            frame = frame if frame.shape[2:] == entry.size else bicubic(frame, entry.size)
            normalise(frame, entry.settings, out=room[None])

    def split(self, own: Tensors, runs: Sequence[Run], settings: VideoSettings, recorded: Sequence[Any]) -> Split:
        frames = Images.read(own.values, own.layout)
        lengths = np.array(list(map(len, frames.batches))) if own.num_frames is None else own.num_frames
        if 1 in lengths:
            causes.malformed("A video of one frame must hold it twice, because 1 in `num_frames` means an image.")
        _, videos = separate(frames, lengths, settings.tubelet)
        return Split(grid_items(videos.sizes, MERGE * settings.patch_size, self.unit), videos.tensors())

    def source_difference(self, made: Any, recorded: VideoRecord) -> str:
        if (made.frames, made.frame_ms) == (recorded.frames, recorded.frame_ms):
            return super().source_difference(made, recorded)
        sides = (
            f"{len(each.frames)} frames up to {each.frames[-1]}, of {each.frame_ms} ms" for each in (made, recorded)
        )
        return "it has {}, but the generator had {}".format(*sides)

    def pair(
        self, runs: Sequence[Run], media: Media, recorded: Sequence[Any], counts: Any, documents: Mapping[Run, int]
    ) -> list[Item]:
        items = fit(runs, media.items, self.unit)
        if media.data is not None:
            refuse_joined(runs, media, documents)
        return items

    def measurements(self, media: Media, items: Sequence[Item], rows: Mapping[str, np.ndarray]) -> list[Measurement]:
        videos, owners = media.data, media.data.owners
        frames = rows["image" if videos.ordered else self.kind]  # with `num_frames`, they lie among the images
        groups = groupby(items, lambda item: owners[item.entries[0]])
        return [Measurement.join(next(tubelets).size, frames[videos.entries(owner)]) for owner, tubelets in groups]

    def counted(self, media: Media, items: Sequence[Item]) -> list[Entry]:
        videos = media.data
        spans = zip(videos.places, videos.lengths, strict=True)
        return [unrecorded_video(length, videos.frames.sizes[place], videos.tubelet) for place, length in spans]
