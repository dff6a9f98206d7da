"""Turns a model's images, video and sound into token embeddings. It needs no AutoModel."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ..core.fit import Media
from ..insertion.cache import Lookup
from .config import NemotronHOmniConfig

_EPSILON = 1e-5


class RMSNorm(nn.Module):
    """Computes in float32 whatever its dtype, as AutoModel's and vLLM's projectors do."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        exact = features.float()
        scale = torch.rsqrt(exact.pow(2).mean(-1, keepdim=True) + _EPSILON)
        return (exact * scale * self.weight.float()).to(features.dtype)


class VisionProjector(nn.Module):
    """Applies Super 3.5's LayerNorm if there is one, the pixel shuffle, and an MLP.

    The first two happen inside `forward`, so that FSDP has gathered the norm's weights by then.
    """

    def __init__(self, config: NemotronHOmniConfig) -> None:
        super().__init__()
        merge, width = round(1 / config.downsample_ratio), config.vit_hidden_size
        self.norm = RMSNorm(width * merge**2)
        self.linear1 = nn.Linear(width * merge**2, config.projector_hidden_size, bias=False)
        self.linear2 = nn.Linear(config.projector_hidden_size, config.llm_config.hidden_size, bias=False)
        self.merge = merge
        self.vision_final_layernorm = (
            nn.LayerNorm(width, eps=config.vision_config.layer_norm_eps) if config.vision_final_layernorm else None
        )

    def forward(self, features: Tensor, grids: Sequence[tuple[int, int]]) -> Tensor:
        """Maps [patches, tower width] to [tokens, hidden]. `grids` are each image's (rows, columns) of patches."""
        features = features.to(self.norm.weight.dtype)
        if self.vision_final_layernorm is not None:
            features = self.vision_final_layernorm(features)
        images = features.split([rows * columns for rows, columns in grids])
        merged = [
            rearrange(image, "(h y w x) c -> (h w) (y x c)", h=rows // self.merge, y=self.merge, x=self.merge)
            for image, (rows, _) in zip(images, grids, strict=True)
        ]
        return self.linear2(self.linear1(self.norm(torch.cat(merged))).relu().square())


def encode(model: Any, media: Media, lookup: Lookup | None = None) -> list[Tensor]:
    """Returns the projected features of `media`, in order. `lookup` is this forward's view of the feature cache."""
    if media.kind == "clip":
        return [_encode_sound(model, *media.data)]
    if media.kind == "image":
        return [encode_images(model, media.data.crops(), lookup, media.data.places if lookup else None)]
    frames = model.video_temporal_patch_dim
    filled = (torch.cat([video, *[video[-1:]] * (-len(video) % frames)]) for video in media.data.tensors())
    tubelets = [each for video in filled for each in rearrange(video, "(n t) c h w -> n (t c) h w", t=frames)]
    return [encode_images(model, tubelets)]


def encode_images(
    model: Any, images: Sequence[Tensor], lookup: Lookup | None = None, places: list[int] | None = None
) -> Tensor:
    """Returns the projected features, [tokens, hidden], of unpadded images or tubelets."""
    tower = model.vision_model
    grids, lookup = tower.grids(images), lookup or Lookup(tower, images)

    def run(chosen: list[int]) -> Sequence[Tensor]:
        return tower([images[index] for index in chosen]).split([prod(grids[index]) for index in chosen])

    every = list(range(len(images)))
    features = torch.cat(list(lookup.features(every, run, places))) if lookup.is_on else tower(images)
    return model.vision_projector(features, grids)


def _encode_sound(model: Any, features: Tensor, mask: Tensor | None) -> Tensor:
    features = features.to(model.sound_encoder.device, model.sound_encoder.dtype)
    mask = None if mask is None else mask.to(features.device)
    return model.sound_projection(model.sound_encoder(input_features=features, attention_mask=mask).last_hidden_state)
