"""What decides which frames of a video the generator takes, and their size and pixels."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from .image_settings import ImageSettings, read_config, require_arithmetic, require_whole


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    """How the generator processes video. The defaults are the released checkpoints', as vLLM 0.25.1 runs them.

    Attributes:
        num_frames, fps: the most frames that it takes from a file, and the most for each second. 0 is no limit.
        recounts: whether it seeks to a file's end to correct the header's number of frames, as from vLLM 0.29.0 on.
        counts_packets: whether it reads through a file that states no length, as from vLLM 0.35 on.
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
        """The same from the config itself. What it does not state has vLLM's default, and not this class's."""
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
    """The fields that vLLM's `media_io_kwargs["video"]` sets. It writes no limit as -1."""
    return {name: max(options[name], 0) for name in ("num_frames", "fps") if options.get(name) is not None}
