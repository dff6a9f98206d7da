"""Serves AutoModel's calls of its vision tower from the feature cache or the fast tower, and leaves the rest stock."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import settings
from ...core.fit import Media
from ...insertion.cache import Lookup
from ...readback import Reading
from .fast_tower import Encoder, fast_encoder


class Shortcuts:
    """The feature cache and the fast tower for one forward, if on. Create it before `check` empties `given`."""

    @torch.compiler.disable  # host work on modules
    def __init__(self, model: Any, tower: str | None, given: Mapping[str, Any], reading: Reading | None = None) -> None:
        self._model, self._name, self._fast, self._lookup = model, tower, None, None
        pixels = given.get("pixel_values")
        if tower is not None and settings.fast_vision():
            self._fast = fast_encoder(getattr(model, tower))
        if tower is not None and settings.feature_cache_bytes():
            self._lookup = Lookup(getattr(model, tower), pixels, given.get("imgs_sizes"), reading, evaluated=True)

    def model_for(self, media: Media) -> Any:
        """Returns the model, or a shallow copy of it whose tower encodes `media` by the shortcuts."""
        lookup = self._lookup if self._lookup and self._lookup.is_on and media.kind == "image" else None
        if self._name is None or media.kind == "clip" or not (self._fast or lookup):
            return self._model
        view, tower = object.__new__(type(self._model)), getattr(self._model, self._name)
        vars(view).update(vars(self._model), **{self._name: _Tower(tower, media, self._fast, lookup)})
        return view


class _Tower:
    """Stands in for the tower while the model encodes `media`, which it passes in order over one or more calls."""

    def __init__(self, tower: Any, media: Media, fast: Encoder | None, lookup: Lookup | None) -> None:
        self._tower, self._media, self._fast, self._lookup = tower, media, fast, lookup
        self._indices, self._all = count(), list[Tensor]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tower, name)

    def __call__(self, pixels: Tensor, **options: Any) -> Any:
        if options:  # only the tower's own code knows what they mean; 0.7 passes one with video
            return self._tower(pixels, **options)
        indices = list(islice(self._indices, len(pixels)))
        if self._fast is None:
            features = self._cached(indices, lambda missing: self._as_stock(pixels, indices, missing))
        elif self._media.kind != "image":  # the model has arranged the frames, and swapped the embedder for this call
            features = self._fast(list(pixels))
        else:
            if not self._all:  # the model has set the tower's mode and the pixels' dtype only now
                fast, crops = self._fast, self._media.data.crops()
                every = list(range(len(crops)))
                self._all += self._cached(every, lambda missing: fast([crops[index].to(pixels) for index in missing]))
            features = [self._all[index] for index in indices]
        return SimpleNamespace(features=features[0][None] if len(features) == 1 else torch.stack(list(features)))

    def _cached(self, indices: list[int], encode: Callable[[list[int]], Sequence[Tensor]]) -> Sequence[Tensor]:
        if self._lookup is None:
            return encode(indices)
        return self._lookup.features(indices, encode, self._media.data.places)

    def _as_stock(self, pixels: Tensor, indices: list[int], missing: list[int]) -> Sequence[Tensor]:
        chosen = pixels if missing == indices else torch.stack([pixels[indices.index(index)] for index in missing])
        return self._tower(chosen).features.unbind()
