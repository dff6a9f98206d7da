"""Serves AutoModel's calls of its vision tower from the feature cache, and leaves the rest of its encoding stock."""

from collections.abc import Sequence
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...core.fit import Media
from ...insertion.cache import Lookup


def with_cached_tower(model: nn.Module, name: str, media: Media, lookup: Lookup) -> nn.Module:
    """Returns a shallow copy of the model whose tower, the attribute `name`, looks `media` up in the cache."""
    view = object.__new__(type(model))
    vars(view).update(vars(model))
    vars(view)[name] = _CachedTower(getattr(model, name), media, lookup)
    return view


class _CachedTower:
    """Stands in for the tower while the model encodes `media`, which it passes in order over one or more calls."""

    def __init__(self, tower: nn.Module, media: Media, lookup: Lookup) -> None:
        self._tower, self._media, self._lookup = tower, media, lookup
        self._indices = count()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tower, name)

    def __call__(self, pixels: Tensor, **options: object) -> object:
        if options:  # only the tower's own code knows what they mean
            return self._tower(pixels, **options)
        indices = list(islice(self._indices, len(pixels)))

        def encode(missing: list[int]) -> Sequence[Tensor]:
            if missing == indices:
                return self._tower(pixels).features.unbind()
            chosen = torch.stack([pixels[indices.index(index)] for index in missing])
            return self._tower(chosen).features.unbind()

        features = self._lookup.features(indices, encode, self._media.data.places)
        return SimpleNamespace(features=features[0][None] if len(features) == 1 else torch.stack(list(features)))
