import random

import torch

from nemo_automodel_patch.media.pixels import bicubic


def test_the_resize_has_the_bits_of_pytorchs_plain_call():
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(50):
        stored = [rng.randint(1, 300) for _ in range(2)]
        size = tuple(rng.choice([side, 32 * rng.randint(1, 9)]) for side in stored)
        picture = torch.randint(256, (1, *stored, 3), generator=generator).float().permute(0, 3, 1, 2)
        expected = torch.nn.functional.interpolate(picture, size, mode="bicubic", antialias=True)
        assert torch.equal(bicubic(picture, size), expected), (stored, size)
