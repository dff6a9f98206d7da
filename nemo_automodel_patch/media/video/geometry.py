"""`VideoSettings`, and the frames and the frame size that the generator chooses under them. Plain numbers only."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ...core.images import Size
from ..image.settings import ImageSettings
from ..settings import MERGE, read_config, require_arithmetic, require_whole

MAX_FRAMES = 4096  # that are used; half as many fill a context of 262,144 tokens
MAX_HOURS = 12  # every frame up to the last one that is used has to be decoded
MAX_PIXELS = 130_000_000  # of one frame; 8K has a quarter of that


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    """How the generator processes video. The defaults are the released checkpoints', as vLLM 0.25.1 runs them.

    Attributes:
        num_frames, fps: the most frames that it takes from a file, and the most for each second. 0 is no limit.
        recounts: whether it seeks to a file's end to correct the header's number of frames, as from vLLM 0.29.0 on.
        counts_packets: whether it reads through a file that states no length, as from vLLM 0.33 on.
        tubelet: how many frames share one run of placeholders.
        target_patches: about how many patches a frame is given. With 0, a frame is `tile_size` pixels square.
        keep_aspect: whether a frame of `target_patches` keeps its shape. Otherwise it is square.
        resize, mean, std: as in `ImageSettings`.
    """

    num_frames: int = 32
    fps: float = 0
    recounts: bool = False
    counts_packets: bool = False
    tubelet: int = 2
    target_patches: int = 1024
    keep_aspect: bool = True
    patch_size: int = 16
    tile_size: int = 512
    resize: Literal["float32", "uint8"] = "float32"
    mean: tuple[float, ...] = ImageSettings.mean
    std: tuple[float, ...] = ImageSettings.std

    def __post_init__(self) -> None:
        require_whole(self, "tubelet", "patch_size", "tile_size")
        require_whole(self, "num_frames", "target_patches", least=0)
        require_arithmetic(self)
        if not isinstance(self.fps, int | float) or not 0 <= self.fps < math.inf:
            raise ValueError(f"fps must be a number of at least 0, not {self.fps!r}")

    @classmethod
    def from_checkpoint(cls, folder: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a local checkpoint's config.json as vLLM does. `overrides` are fields that replace what was read."""
        return cls.from_config(read_config(folder), **overrides)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **overrides: Any) -> Self:
        """Reads a parsed config.json. A field that it lacks gets vLLM's default, and not this class's."""
        vision, patch = config.get("vision_config") or config, config.get("patch_size") or cls.patch_size
        side = math.ceil((vision.get("video_target_img_size") or 0) / patch)
        stated: dict[str, Any] = {
            "tubelet": vision.get("video_temporal_patch_size") or 1,
            "target_patches": vision.get("video_target_num_patches") or side**2,
            "keep_aspect": bool(vision.get("video_maintain_aspect_ratio")),
            "patch_size": patch,
            "tile_size": config.get("force_image_size") or cls.tile_size,
            "mean": config.get("norm_mean") or cls.mean,
            "std": config.get("norm_std") or cls.std,
        }
        return cls(**stated | overrides)


def sampling(options: Mapping[str, Any]) -> dict[str, Any]:
    """The `VideoSettings` fields that vLLM's `media_io_kwargs["video"]` sets. vLLM writes no limit as -1."""
    return {name: max(options[name], 0) for name in ("num_frames", "fps") if options.get(name) is not None}


class VideoHeader(NamedTuple):
    """A video's length, upright frame size and frame rate, as its file states them."""

    frames: int
    height: int
    width: int
    fps: float


class VideoPlan(NamedTuple):
    """The frames, their size and the token counts that the generator gives one video."""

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
    """The length of each run of placeholders for this many frames of this size."""
    return (math.prod(size) // (MERGE * settings.patch_size) ** 2,) * math.ceil(frames / settings.tubelet)


def held_frames(frames: int, tubelet: int) -> int:
    """How many frames the learner holds. A lone frame is held twice, because 1 in `num_frames` means an image."""
    return 2 if frames == 1 < tubelet else frames


def sampled_frames(header: VideoHeader, settings: VideoSettings) -> tuple[int, ...]:
    """The numbers of the frames that the generator takes: evenly spaced, from the first to the last."""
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
    """Raises `ValueError` for a video that is empty, or too long or large to decode `used` frames of."""
    if min(header.frames, header.height, header.width, used) < 1 or not 0 < header.fps < math.inf:
        raise ValueError("it states {} frames of {}x{} pixels at {:g} a second".format(*header))
    if header.frames / header.fps > MAX_HOURS * 3600:
        raise ValueError(f"it lasts {header.frames / header.fps / 3600:.1f} hours, and the limit is {MAX_HOURS}")
    if header.height * header.width > MAX_PIXELS:
        raise ValueError(f"its frames have {header.height}x{header.width} pixels, and the limit is {MAX_PIXELS:,}")
    if used > MAX_FRAMES:
        raise ValueError(f"{used:,} of its frames would be used, and the limit is {MAX_FRAMES:,}; set `num_frames`")
