"""The composite's media paths, as strict insertion sees them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import torch
from einops import rearrange
from nemo_automodel.components.models.nemotron_omni import model as omni
from torch import Tensor

from ..insertion.cache import cache_for
from ..insertion.media import Images


class MediaEncoder:
    def __init__(self, model: Any) -> None:
        self._model = model

    def images(self, images: Images) -> Tensor:
        return self._see(images.crops())

    def videos(self, videos: Sequence[Tensor]) -> Tensor:
        frames = self._model.video_temporal_patch_dim
        filled = (torch.cat([video, *[video[-1:]] * (-len(video) % frames)]) for video in videos)
        return self._see(
            [each for video in filled for each in rearrange(video, "(n t) c h w -> n (t c) h w", t=frames)]
        )

    def sound(self, features: Tensor, attention_mask: Tensor | None) -> Tensor:
        model = self._model
        features = features.to(model.sound_encoder.device, model.sound_encoder.dtype)
        mask = None if attention_mask is None else attention_mask.to(features.device)
        with self._unsharded():
            heard = model.sound_encoder(input_features=features, attention_mask=mask).last_hidden_state
        return model.sound_projection(heard)

    def _see(self, images: Sequence[Tensor]) -> Tensor:
        tower = self._model.vision_model
        grids = tower.grids(images)

        def encode(chosen: list[int]) -> Sequence[Tensor]:
            return tower([images[index] for index in chosen]).split([prod(grids[index]) for index in chosen])

        with self._unsharded():
            cache = cache_for(tower, images)
            features = tower(images) if cache is None else torch.cat(cache.fetch(cache.keys(tower, images), encode))
        return self._model.vision_projector(features, grids)

    def _unsharded(self) -> AbstractContextManager[None]:
        """Every context-parallel rank encodes everything, so ring attention must not intercept the encoders."""
        suspend = getattr(omni, "cp_dispatcher_suspended", None)  # 0.5 encodes before it starts the ring
        return suspend(self._model.cp_mesh) if suspend else nullcontext()
