"""Runs the composite's encoders and projectors on images, video and sound."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import torch
from einops import rearrange
from nemo_automodel.components.models.nemotron_omni import model as omni
from torch import Tensor

from ..core.fit import Media
from ..insertion.cache import Lookup


def encode(model: Any, media: Media, lookup: Lookup | None = None) -> list[Tensor]:
    """Returns the projected features of `media`, in order. `lookup` is this forward's view of the feature cache."""
    # Every context-parallel rank encodes everything, so ring attention must not intercept the encoders.
    suspend = getattr(omni, "cp_dispatcher_suspended", None)  # 0.5 encodes before it starts the ring
    with suspend(model.cp_mesh) if suspend else nullcontext():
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
