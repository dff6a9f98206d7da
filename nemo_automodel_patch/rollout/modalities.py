"""The public `plan`, `reproduce` and `verify`. The type of their settings says whether for images, video or sound."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from torch import Tensor

from ..core.images import Images
from ..core.runs import runs_of
from ..readback import integers
from ..record.batch import ImageBatch
from ..record.image_settings import Grid, ImageSettings
from ..record.level import Level
from ..record.record import Record
from ..record.sound_settings import SoundSettings
from ..record.video_settings import VideoSettings
from . import geometry, reproduction, verification
from .reproduction import whole_numbers
from .sound_geometry import SoundHeader, SoundPlan, plan_sound
from .sound_sources import SoundSource
from .sounds import SoundBatch, reproduce_sounds, verify_sounds
from .sources import Source, listed
from .video_geometry import VideoHeader, VideoPlan, plan_video
from .video_sources import VideoSource
from .videos import VideoBatch, reproduce_videos, verify_videos

Settings = ImageSettings | VideoSettings | SoundSettings


@overload
def plan(sizes_hw: Iterable[Sequence[int]], settings: ImageSettings, text_tokens: int = 0) -> list[Grid]: ...
@overload
def plan(sizes_hw: Iterable[Sequence[float]], settings: VideoSettings) -> list[VideoPlan]: ...
@overload
def plan(sizes_hw: Iterable[Sequence[int]], settings: SoundSettings) -> list[SoundPlan]: ...
def plan(sizes_hw: Iterable[Sequence[Any]], settings: Settings, text_tokens: int = 0) -> list[Any]:
    """What the generator makes of each item of a request that misses its cache, from sizes alone.

    Args:
        sizes_hw: an image's upright (height, width), a video's (frames, height, width, fps), or a sound's
            (samples, rate).
        text_tokens: how much of the context the generator holds back for the text. It matters to images alone.

    Returns:
        A `Grid` for an image. For a video its `frames`, their `size` and each tubelet's `token_counts`. For a sound
        the samples in its `clips`, and its `tokens`.

    Raises:
        ValueError: the generator refuses this request, or it is beyond our limits.
    """
    if isinstance(settings, VideoSettings):
        return [_planned(plan_video, VideoHeader, "video", *each, settings) for each in enumerate(sizes_hw)]
    if isinstance(settings, SoundSettings):
        return [_planned(plan_sound, SoundHeader, "sound", *each, settings) for each in enumerate(sizes_hw)]
    return geometry.plan(sizes_hw, settings, text_tokens)


@overload
def reproduce(
    images: Iterable[Source], token_counts: Iterable[int], settings: ImageSettings, record: Record | None = None
) -> ImageBatch: ...
@overload
def reproduce(
    images: Iterable[VideoSource], token_counts: Iterable[int], settings: VideoSettings, record: Record | None = None
) -> VideoBatch: ...
@overload
def reproduce(
    images: Iterable[SoundSource], token_counts: Iterable[int], settings: SoundSettings, record: Record | None = None
) -> SoundBatch: ...
def reproduce(
    images: Iterable[Any], token_counts: Iterable[int], settings: Settings, record: Record | None = None
) -> ImageBatch | VideoBatch | SoundBatch:
    """The tensors that the generator made of a request's images, videos or sounds, and a record that seals them.

    Args:
        images: the sources, as the generator got them: paths, data URLs or the bytes of files; or else PIL images,
            a video's (frames, metadata), or a sound's (samples, rate).
        token_counts: the length of each run of placeholders in the rollout. A video has one for each tubelet.
        record: the generator's. It supplies the settings, an image's grid and a video's frames. Without one, an
            image's count must fit exactly one grid that the generator could have chosen.

    Raises:
        AlignmentError: the sources are not the recorded ones, or do not fit the counts in exactly one way.
        ValueError: a source cannot be read, or is beyond our limits.
        ImportError: a file needs the extra `video` or `sound`.
    """
    if isinstance(settings, VideoSettings):
        return reproduce_videos(listed(images), runs_of(whole_numbers("token_counts", token_counts)), settings, record)
    if isinstance(settings, SoundSettings):
        return reproduce_sounds(listed(images), runs_of(whole_numbers("token_counts", token_counts)), settings, record)
    return reproduction.reproduce(images, token_counts, settings, record)


def verify(
    pixel_values: Any,
    imgs_sizes: Tensor | Sequence[Sequence[int]] | None,
    token_counts: Iterable[int],
    settings: Settings,
    *,
    images: Iterable[Any] | None = None,
    record: Record | None = None,
    num_patches: Iterable[int] | None = None,
    num_frames: Tensor | Sequence[int] | None = None,
) -> list[Level]:
    """How far each of the learner's images, videos or sounds is known to be the generator's.

    Args:
        pixel_values: [entries, 3, height, width], or a list of such. For sound, `sound_features`.
        imgs_sizes: [entries, 2], where the entries are padded. For sound, `sound_attention_mask`.
        token_counts: the length of each run of placeholders. These alone earn `Level.COUNT`.
        images: the sources, as for `reproduce`. Every value must then equal a reproduction's, which earns
            `Level.GEOMETRY`.
        record: one that was captured in the generator earns `Level.PIXELS`, if its source digest or checksum matches.
        num_patches: how many tiles each image has, where the settings have tiles.
        num_frames: how many frames each video has. By default each tensor is one video.

    Raises:
        AlignmentError: it names each item that differs, and how.
    """
    if isinstance(settings, ImageSettings):
        given: dict[str, Any] = {"images": images, "record": record, "num_patches": num_patches}
        return verification.verify(pixel_values, imgs_sizes, token_counts, settings, **given)
    runs, sources = runs_of(whole_numbers("token_counts", token_counts)), None if images is None else listed(images)
    second = None if imgs_sizes is None else integers("imgs_sizes", imgs_sizes).long()
    if isinstance(settings, SoundSettings):
        return verify_sounds(pixel_values, second, runs, settings, sources, record)
    own = Images.read(pixel_values, None if second is None else second.cpu().numpy())
    lengths = None if num_frames is None else integers("num_frames", num_frames).cpu().numpy()
    return verify_videos(own, lengths, runs, settings, sources, record)


def _planned(planner: Any, header: Any, kind: str, index: int, size: Sequence[Any], settings: Settings) -> Any:
    if not hasattr(size, "__len__") or len(size) != len(header._fields):
        raise ValueError(f"{kind} {index}: a size is ({', '.join(header._fields)}), not {size!r}")
    try:
        return planner(header(*size), settings)
    except ValueError as error:
        raise ValueError(f"{kind} {index}: {error}") from None
