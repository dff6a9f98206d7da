"""Rebuilds the generator's frames from a video, and verifies those that a learner has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..core import causes
from ..core.fit import Item, fit
from ..core.images import Images, Size, grid_items
from ..core.runs import Run
from ..core.videos import Videos, separate
from ..errors import Misfit
from ..record.batch import canvas
from ..record.compare import wrong_media
from ..record.image_settings import MERGE
from ..record.level import Level
from ..record.measure import Measurement
from ..record.record import Record
from ..record.video_and_sound import VideoRecord
from ..record.video_settings import VideoSettings
from . import evidence, video_sources
from .pixels import bicubic, normalise
from .video_sources import VideoSource


@dataclass(frozen=True, eq=False)
class VideoBatch:
    """`pixel_values` is float32 [frames, 3, height, width], padded with zeros: every video's frames in turn."""

    pixel_values: Tensor
    record: Record

    @property
    def num_frames(self) -> Tensor:
        """[videos]: how many entries of `pixel_values` each has. A video of one frame has it twice."""
        return torch.tensor([video.shape[0] for video in self.record.videos], dtype=torch.int64)

    @property
    def imgs_sizes(self) -> Tensor:
        """[frames, 2]: height, then width, in pixels."""
        return torch.tensor(_frame_sizes(self.record.videos), dtype=torch.int64).reshape(-1, 2)

    @property
    def pixel_values_videos(self) -> list[Tensor]:
        """The same pixels in `forward`'s other form: a view of each video, without padding."""
        return _views(self.pixel_values, self.record.videos)

    @property
    def levels(self) -> list[Level]:
        """How far each video is known to be the generator's."""
        return [video.level for video in self.record.videos]


def reproduce_videos(
    sources: Sequence[VideoSource], runs: Sequence[Run] | None, settings: VideoSettings, record: Record | None = None
) -> VideoBatch:
    """See `reproduce`. Without `runs`, the videos are not fitted to any."""
    recorded = None if record is None else record.videos
    evidence.check_sources(recorded, len(sources), "video")
    made, videos, items = [], [], []
    for index, source in enumerate(sources):
        used, wanted = (recorded[index].settings, recorded[index].frames) if recorded else (settings, None)
        frames, plan = video_sources.load(index, source, used, wanted)
        digest = video_sources.digest(frames)
        made.append(
            VideoRecord(frames=plan.frames, frame_ms=plan.frame_ms, size=plan.size, settings=used, source=digest)
        )
        videos.append(frames)
        items += [Item(tokens, plan.size) for tokens in plan.token_counts]
    if recorded:
        _refuse_other_sources(made, recorded)
    if runs is not None:
        fit(runs, items, "tubelet")

    pixel_values = canvas(_frame_sizes(made))
    views = _views(pixel_values, made)
    for entry, frames, view in zip(made, videos, views, strict=True):
        for index, room in enumerate(view):  # one at a time, to bound the float32 copy of a large frame
            resized = _resized(frames[min(index, len(frames) - 1)], entry.size, entry.settings)
            normalise(resized, entry.settings, out=room[None])
    found = list(map(Measurement.of, views))
    return VideoBatch(pixel_values, Record(videos=evidence.sealed(made, found, recorded)))


def verify_videos(
    own: Images,
    num_frames: np.ndarray | None,
    runs: Sequence[Run],
    settings: VideoSettings,
    sources: Sequence[VideoSource] | None,
    record: Record | None,
) -> list[Level]:
    """See `verify`. Without `num_frames`, each tensor of `own` is a video."""
    if num_frames is None:
        num_frames = np.array([len(batch) for batch in own.batches])
    if (num_frames == 1).any():
        causes.malformed("A video of one frame must hold it twice, because 1 in `num_frames` means an image.")
    videos: Videos = separate(own, num_frames, settings.tubelet)[1]
    fit(runs, grid_items(videos.sizes, MERGE * settings.patch_size, "tubelet"), "tubelet")
    tensors = videos.tensors()
    found = list(map(Measurement.of, tensors))
    if sources is not None:
        made = reproduce_videos(sources, runs, settings, record)
        return evidence.levels_by_values(made.record.videos, found, tensors, made.pixel_values_videos)
    return evidence.levels_by_record(() if record is None else record.videos, found)


def _resized(frame: np.ndarray, size: Size, settings: VideoSettings) -> Tensor:
    """[1, 3, height, width] on the scale 0 to 255."""
    source = torch.tensor(frame, device="cpu")[None].permute(0, 3, 1, 2)
    source = source.float() if settings.resize == "float32" else source
    return source if source.shape[2:] == size else bicubic(source, size)


def _refuse_other_sources(made: Sequence[VideoRecord], recorded: Sequence[VideoRecord]) -> None:
    misfits = []
    for index, (ours, theirs) in enumerate(zip(made, recorded, strict=True)):
        if (ours.frames, ours.frame_ms) != (theirs.frames, theirs.frame_ms):
            sides = (
                f"{len(each.frames)} frames up to {each.frames[-1]}, of {each.frame_ms} ms" for each in (ours, theirs)
            )
            misfits.append(Misfit("video", index, detail="it has {}, but the generator had {}".format(*sides)))
        elif theirs.source not in (None, ours.source):
            misfits.append(Misfit("video", index, detail="its decoded frames are not the generator's"))
    if misfits:
        swapped = sorted(str(each.source) for each in made) == sorted(str(each.source) for each in recorded)
        in_place = all(ours.source == theirs.source for ours, theirs in zip(made, recorded, strict=True))
        raise wrong_media(misfits, len(made), causes.REORDERED if swapped and not in_place else causes.OTHER_FRAMES)


def _frame_sizes(videos: Sequence[VideoRecord]) -> list[Size]:
    return [video.size for video in videos for _ in range(video.shape[0])]


def _views(pixel_values: Tensor, videos: Sequence[VideoRecord]) -> list[Tensor]:
    groups = pixel_values.split([video.shape[0] for video in videos])
    return [frames[:, :, : video.size[0], : video.size[1]] for frames, video in zip(groups, videos, strict=False)]
