"""Which frames the generator takes from a video, and at what size. Plain numbers only."""

import math
from typing import NamedTuple

import numpy as np

from ..core.images import Size
from ..record.image_settings import MERGE
from ..record.video_settings import VideoSettings

MAX_FRAMES = 4096  # that are used; half as many fill a context of 262,144 tokens
MAX_HOURS = 12  # every frame up to the last one that is used has to be decoded
MAX_PIXELS = 130_000_000  # of one frame; 8K has a quarter of that


class VideoHeader(NamedTuple):
    """A video as its file describes it, upright."""

    frames: int
    height: int
    width: int
    fps: float


class VideoPlan(NamedTuple):
    """One processed video."""

    frames: tuple[int, ...]  # their numbers in the file
    frame_ms: int  # a frame's timestamp in the prompt is its number times this
    size: Size  # of each, in pixels
    token_counts: tuple[int, ...]  # the length of each tubelet's run of placeholders


def plan_video(header: VideoHeader, settings: VideoSettings, frames: tuple[int, ...] | None = None) -> VideoPlan:
    """What the generator makes of a video, or of these `frames` of it. Raises `ValueError` beyond the limits."""
    frames = sampled_frames(header, settings) if frames is None else frames
    refuse_excess(header, len(frames))
    size = frame_size(header.height, header.width, settings)
    return VideoPlan(frames, int(1000 / header.fps), size, tubelet_counts(len(frames), size, settings))


def tubelet_counts(frames: int, size: Size, settings: VideoSettings) -> tuple[int, ...]:
    return (math.prod(size) // (MERGE * settings.patch_size) ** 2,) * math.ceil(frames / settings.tubelet)


def sampled_frames(header: VideoHeader, settings: VideoSettings) -> tuple[int, ...]:
    """Evenly spaced frames from the first to the last."""
    refuse_excess(header, 1)
    wanted = min(settings.num_frames or header.frames, header.frames)
    if settings.fps:
        wanted = max(min(wanted, math.floor(header.frames / header.fps * settings.fps)), 1)
    refuse_excess(header, wanted)
    if wanted == header.frames:
        return tuple(range(wanted))
    return tuple(np.linspace(0, header.frames - 1, wanted, dtype=int).tolist())


def frame_size(height: int, width: int, settings: VideoSettings) -> Size:
    """The (height, width) in pixels of every frame, whatever else the request holds."""
    target, aspect = settings.target_patches, width / height
    if not target:
        return settings.tile_size, settings.tile_size
    if settings.keep_aspect:
        sides = [max(round(math.sqrt(square)), 1) for square in (target / aspect, target * aspect)]
    else:
        sides = [math.isqrt(target) // MERGE * MERGE or MERGE] * 2
    even = [side + -side % MERGE for side in sides]
    if math.prod(even) > target:
        even = [max(side - side % MERGE, MERGE) for side in sides]
    return even[0] * settings.patch_size, even[1] * settings.patch_size


def refuse_excess(header: VideoHeader, used: int) -> None:
    """Raises `ValueError` for a video that has nothing to show, or that would take too long or too much memory."""
    if min(header.frames, header.height, header.width, used) < 1 or not 0 < header.fps < math.inf:
        raise ValueError("it states {} frames of {}x{} pixels at {:g} a second".format(*header))
    if header.frames / header.fps > MAX_HOURS * 3600:
        raise ValueError(f"it lasts {header.frames / header.fps / 3600:.1f} hours, and the limit is {MAX_HOURS}")
    if header.height * header.width > MAX_PIXELS:
        raise ValueError(f"its frames have {header.height}x{header.width} pixels, and the limit is {MAX_PIXELS:,}")
    if used > MAX_FRAMES:
        raise ValueError(f"{used:,} of its frames would be used, and the limit is {MAX_FRAMES:,}; set `num_frames`")
