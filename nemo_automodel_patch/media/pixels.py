"""Operations on pixels that images and video share. The arithmetic is the generator's, so results match bit for bit."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.images import Size


def as_tensor(picture: np.ndarray, settings: Any) -> Tensor:
    """A uint8 [height, width, 3] picture as [1, 3, height, width], in the dtype that `settings.resize` names."""
    source = torch.from_numpy(np.require(picture, requirements=("C", "W")))[None].permute(0, 3, 1, 2)
    return source.float() if settings.resize == "float32" else source


def bicubic(source: Tensor, size: Size) -> Tensor:
    """Resizes [n, 3, height, width]. In float32 it may overshoot the range 0 to 255, as the generator's does."""
    resize = functools.partial(torch.nn.functional.interpolate, size=size, mode="bicubic", antialias=True)
    if source.dtype == torch.uint8:
        return resize(source)
    # With the channels as the batch, PyTorch writes planes. The sums are the same, and take a third less time.
    return resize(source.transpose(0, 1)).transpose(0, 1)


def normalise(pixels: Tensor, settings: Any, out: Tensor | None = None) -> Tensor:
    """Scales [n, 3, height, width] from 0..255 by `settings.mean` and `settings.std`, into float32.

    The generator rounds differently for uint8 and for float32 input, so both formulas are kept.
    """
    out = torch.empty(pixels.shape, dtype=torch.float32, device=pixels.device) if out is None else out
    mean, std = (out.new_tensor(values).view(3, 1, 1) for values in (settings.mean, settings.std))
    out.copy_(pixels)
    if pixels.dtype == torch.uint8:
        return out.mul_(1 / 255 / std).add_(-mean / std)
    return out.div_(255.0).sub_(mean).div_(std)


def canvas(sizes: Sequence[Size]) -> Tensor:
    """Allocates float32 [n, 3, height, width] for pictures of these sizes. Only the padding is set, to zeros."""
    height, width = (max((size[axis] for size in sizes), default=0) for axis in (0, 1))
    pictures = torch.empty(len(sizes), 3, height, width, dtype=torch.float32, device="cpu")
    for picture, (rows, columns) in zip(pictures, sizes, strict=True):
        picture[:, rows:] = 0
        picture[:, :rows, columns:] = 0
    return pictures


def padded(pictures: Sequence[Tensor]) -> Tensor:
    """Stacks [3, height, width] tensors of mixed sizes into one float32 tensor, padded with zeros."""
    batch = canvas([(picture.shape[1], picture.shape[2]) for picture in pictures])
    for room, picture in zip(batch, pictures, strict=True):
        room[:, : picture.shape[1], : picture.shape[2]] = picture
    return batch
