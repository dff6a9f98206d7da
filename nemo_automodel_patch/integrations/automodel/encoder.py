"""AutoModel's own encoder calls, made exactly as its forward makes them, so that no bit changes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...insertion.cache import FeatureCache, cache_for
from ...insertion.media import Images, batches


class OmniEncoder:
    """`suspend` is AutoModel's `cp_dispatcher_suspended` (0.6 on): ring attention must not intercept the encoders."""

    def __init__(
        self, model: Any, embeds: Tensor, suspend: Callable[[Any], AbstractContextManager[None]] | None
    ) -> None:
        self._model = model
        self._embeds = embeds
        self._unsharded = (lambda: suspend(getattr(model, "cp_mesh", None))) if suspend else nullcontext

    def images(self, images: Images) -> Tensor:
        model, pixels = _with_cache(self._model, images), images.pixel_values
        with self._unsharded():
            if not images.padded:
                return _joined([model.extract_feature(batch) for batch in batches(pixels)])
            if isinstance(pixels, Tensor):
                return model.extract_feature_dynamic(batches(pixels)[0], images.sizes)
            return _joined([model.extract_feature_dynamic(crop[None], [crop.shape[1:]]) for crop in images.crops()])

    def videos(self, videos: Sequence[Tensor]) -> Tensor:
        with self._unsharded():
            return _joined([self._model.extract_video_feature(video) for video in videos])

    def sound(self, features: Tensor, attention_mask: Tensor | None) -> Tensor:
        mask = None if attention_mask is None else attention_mask.to(self._embeds.device)
        with self._unsharded():
            return self._model.extract_sound_feature(features.to(self._embeds), mask)


def _with_cache(model: Any, images: Images) -> Any:
    """The model, or a view of it whose tower is cached. AutoModel's own code then does the rest, unchanged."""
    crops = images.crops()
    if (cache := cache_for(model.vision_model, crops)) is None:
        return model
    view = object.__new__(type(model))
    vars(view).update(vars(model), vision_model=_CachedTower(model.vision_model, cache, crops))
    return view


class _CachedTower:
    """Answers calls for the images that it was made for, which AutoModel makes in order."""

    def __init__(self, tower: Any, cache: FeatureCache, images: list[Tensor]) -> None:
        self._tower, self._cache = tower, cache
        self._keys = iter(cache.keys(tower, images))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tower, name)

    def __call__(self, pixels: Tensor) -> SimpleNamespace:
        def encode(missing: list[int]) -> Sequence[Tensor]:
            return self._tower(pixels if len(missing) == len(pixels) else pixels[missing]).features.unbind()

        return SimpleNamespace(features=torch.stack(self._cache.fetch(list(islice(self._keys, len(pixels))), encode)))


def _joined(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat([part.flatten(end_dim=-2) for part in features])
