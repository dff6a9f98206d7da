"""The released processor's way with one image: it is sized alone, its alpha is dropped and its EXIF tag ignored."""

import math

import numpy as np
import torch

PATCH = 16


def pixels_of(image, least, most, mean, std):
    """Returns [3, height, width], in between `least` and `most` patches."""
    source = torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[None].float()
    size = _size(image, least, most)
    if size != source.shape[2:]:
        source = torch.nn.functional.interpolate(source, size, mode="bicubic", antialias=True)
    return (source[0] / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def _size(image, least, most):
    sides = [round(side / PATCH + 0.5) for side in (image.height, image.width)]
    sides = [math.floor(side * min(math.sqrt(most / math.prod(sides)), 1)) for side in sides]
    sides = [math.ceil(side * max(math.sqrt(least / math.prod(sides)), 1)) for side in sides]
    for axis in (0, 1):
        if sides[axis] % 2:
            sides[axis] += 1 if (sides[axis] + 1) * sides[1 - axis] <= most else -1
    return PATCH * sides[0], PATCH * sides[1]
