"""Predicts, from shapes alone, what the encoders will make of each form of input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import AlignmentError, Misfit, count, refusal
from .causes import MALFORMED, TILING
from .match import Entry, Item
from .runs import Tokens

Pixels = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class Spec:
    """What the check needs to know about a model."""

    image: Tokens
    sound: Tokens | None
    pixels_per_feature: int | None  # along one side: the patch size over the downsample ratio; None if unknown
    frames_per_tubelet: int | None = None  # None: the model takes no video
    sound_features: Callable[[int], int] | None = None  # mel frames -> features; None: it has no sound encoder

    @classmethod
    def of(cls, model: Any) -> "Spec":
        """From the attributes that AutoModel's Omni class and the composite share."""
        image, sound = getattr(model, "img_context_token_id", None), getattr(model, "sound_context_token_id", None)
        if image is None:
            raise refusal(type(model).__name__, "it has no `img_context_token_id`")
        patch, ratio = getattr(model, "patch_size", None), getattr(model, "downsample_ratio", None)
        sound_encoder = getattr(model, "sound_encoder", None)
        return cls(
            image=Tokens.framing(image),
            sound=None if sound is None else Tokens.framing(sound),
            pixels_per_feature=round(patch / ratio) if patch and ratio else None,
            frames_per_tubelet=getattr(model, "video_temporal_patch_dim", None),
            sound_features=None if sound_encoder is None else partial(_subsampled, sound_encoder),
        )


@dataclass(frozen=True)
class Images:
    """Checked images or tiles. An encoder returns the features of all of them in order, padding tiles included."""

    pixel_values: Pixels  # as the caller gave them
    sizes: list[tuple[int, int]]  # (height, width) of each
    padded: bool  # whether the sizes came from `imgs_sizes`

    def crops(self) -> list[Tensor]:
        """Each one as a [channels, height, width] view without its padding."""
        tiles = (tile for batch in batches(self.pixel_values) for tile in batch)
        return [tile[:, :height, :width] for tile, (height, width) in zip(tiles, self.sizes, strict=True)]


def batches(pixel_values: Pixels) -> list[Tensor]:
    """Any form of `pixel_values` as a list of [n, channels, height, width] tensors."""
    given = [pixel_values] if isinstance(pixel_values, Tensor) else list(pixel_values)
    for batch in given:
        if not isinstance(batch, Tensor) or batch.dim() not in (3, 4):
            found = tuple(batch.shape) if isinstance(batch, Tensor) else type(batch).__name__
            malformed(f"Pixels must be shaped [n, channels, height, width] or [channels, height, width], not {found}.")
    return [batch if batch.dim() == 4 else batch[None] for batch in given]


def read_images(pixel_values: Pixels, imgs_sizes: list[tuple[int, int]] | None) -> Images:
    extents = [(batch.shape[2], batch.shape[3]) for batch in batches(pixel_values) for _ in range(len(batch))]
    if imgs_sizes is None:
        return Images(pixel_values, extents, padded=False)
    if len(imgs_sizes) != len(extents):
        malformed(f"`pixel_values` holds {count(len(extents), 'image')}, but `imgs_sizes` {len(imgs_sizes)}.")
    misfits = [
        Misfit(item=index, size=size, detail="its size is {}x{}, but its pixels are {}x{}".format(*size, *extent))
        for index, (size, extent) in enumerate(zip(imgs_sizes, extents, strict=True))
        if size[0] > extent[0] or size[1] > extent[1]
    ]
    if misfits:
        malformed("`imgs_sizes` (height, then width) exceeds `pixel_values`.", misfits)
    return Images(pixel_values, imgs_sizes, padded=True)


def real_tiles(images: Images, image_flags: list[int] | None) -> list[bool]:
    """False for each padding tile. As in AutoModel, `imgs_sizes` overrides the flags."""
    if image_flags is None or images.padded:
        return [True] * len(images.sizes)
    if set(image_flags) - {0, 1}:
        malformed(f"`image_flags` must be 0 or 1, but holds {sorted(set(image_flags))}.")
    if len(image_flags) == len(images.sizes):
        return [flag == 1 for flag in image_flags]
    lengths = [len(batch) for batch in batches(images.pixel_values)]
    if isinstance(images.pixel_values, Tensor) or len(image_flags) != len(lengths):
        malformed(f"`pixel_values` holds {count(len(images.sizes), 'tile')}, but `image_flags` {len(image_flags)}.")
    return [flag == 1 for flag, length in zip(image_flags, lengths, strict=True) for _ in range(length)]


def grid_entries(kind: str, sizes: Sequence[tuple[int, int]], spec: Spec) -> list[Entry]:
    if (step := spec.pixels_per_feature) is None:
        raise refusal("this model", "it has no `patch_size` and `downsample_ratio` to predict its features from")
    misfits = [
        Misfit(kind, index, size=(height, width), detail=f"{height}x{width} is not a positive multiple of {step}")
        for index, (height, width) in enumerate(sizes)
        if min(height, width) <= 0 or height % step or width % step
    ]
    if misfits:
        malformed(f"{len(misfits)} of {count(len(sizes), kind)} cannot be cut into {step}-pixel squares.", misfits)
    features = [height * width // step**2 for height, width in sizes]
    return list(map(Entry, accumulate(features, initial=0), features, sizes))


def group_tiles(entries: Sequence[Entry], real: Sequence[bool], tiles: Sequence[int]) -> list[Item]:
    """Groups entries by a given number of tiles for each image, which may or may not count the padding tiles."""
    flagged = list(zip(entries, real, strict=True))
    if sum(tiles) != len(flagged):
        flagged = [(entry, flag) for entry, flag in flagged if flag]
    if sum(tiles) != len(flagged) or min(tiles, default=0) < 0:
        summary = f"The images are said to have {count(sum(tiles), 'tile')}, but `pixel_values` holds {len(flagged)}."
        raise AlignmentError(summary, cause=TILING)
    bounds = pairwise(accumulate(tiles, initial=0))
    items = ([entry for entry, flag in flagged[first:stop] if flag] for first, stop in bounds)
    return [item for item in items if item]


def read_videos(pixel_values_videos: Pixels, spec: Spec) -> tuple[list[Tensor], list[Entry]]:
    """Each video as [frames, channels, height, width], and an entry for each tubelet."""
    videos = [pixel_values_videos] if isinstance(pixel_values_videos, Tensor) else list(pixel_values_videos)
    if not all(isinstance(video, Tensor) and video.dim() == 4 for video in videos):
        malformed("`pixel_values_videos` must be shaped [frames, channels, height, width], or be a list of such.")
    if not (frames := spec.frames_per_tubelet):
        malformed("The batch holds video, but the model's config has no `video_temporal_patch_size`.")
    sizes = [(video.shape[2], video.shape[3]) for video in videos for _ in range(0, len(video), frames)]
    return videos, grid_entries("tubelet", sizes, spec)


def clip_entries(
    sound_features: Tensor, real_frames: list[int] | None, features: Callable[[int], int]
) -> tuple[list[Entry], int]:
    """An entry for each clip, without its padding frames, and the number of rows that the encoder returns.

    The mel extractor emits one frame more than its mask counts. vLLM leaves that frame out and HF counts it.
    """
    clips, frames = sound_features.shape[:2]
    stride = features(frames)
    entries = []
    for index, real in enumerate([frames - 1] * clips if real_frames is None else real_frames):
        least, most = features(real), min(features(real + 1), stride)
        entries.append(Entry(index * stride, least, (real,), spare=most - least))
    return entries, clips * stride


def _subsampled(encoder: Any, frames: int) -> int:
    """The length after Parakeet's log2(factor) strided, padded convolutions."""
    config: Any = getattr(encoder, "config", None)
    if not hasattr(config, "subsampling_factor"):
        raise refusal("this model", "its sound encoder is not a Parakeet, whose output length we can predict")
    kernel, stride = config.subsampling_conv_kernel_size, config.subsampling_conv_stride
    for _ in range(config.subsampling_factor.bit_length() - 1):
        frames = (frames + (kernel - 1) // 2 * 2 - kernel) // stride + 1
    return frames


def integers(name: str, value: object) -> Tensor:
    """An argument that may be a list or a tensor of any type, as a tensor that casts to int64 without loss."""
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        malformed(f"`{name}` must be a tensor or a list of whole numbers: {error}")
    # A fraction becomes -1, which every later check refuses. Testing for it here would read the device.
    return tensor.where(tensor == tensor.round(), -1) if tensor.is_floating_point() else tensor


def malformed(summary: str, misfits: Sequence[Misfit] = ()) -> NoReturn:
    raise AlignmentError(summary, misfits, MALFORMED)
