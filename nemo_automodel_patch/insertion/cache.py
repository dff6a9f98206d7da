"""An opt-in cache of a frozen tower's features: RL shows the model each image dozens of times a step."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count, islice
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import settings
from ..core.fit import Media
from ..errors import warn_once
from ..fsdp.opt_in import frozen
from .digests import digests
from .tower_state import CACHE, TowerState, Unknowable


class FeatureCache(nn.Module):
    """Least recently used features. It is a child of its tower, so that it goes wherever the model is moved."""

    def __init__(self) -> None:
        super().__init__()
        self.size = 0  # bytes
        self.entries: OrderedDict[Hashable, Tensor] = OrderedDict()
        self.unsteady: Hashable = None  # the last state in which the tower drew random numbers or changed itself

    def keep(self, found: dict[Hashable, Tensor], capacity: int) -> None:
        for key, features in found.items():
            if key in self.entries:
                self.entries.move_to_end(key)
            elif features.nbytes <= capacity:
                # Cloned, so that an entry holds no larger tensor alive and can later feed a training pass.
                with torch.inference_mode(False):
                    self.entries[key] = features.clone()
                self.size += features.nbytes
        while self.size > capacity:
            self.size -= self.entries.popitem(last=False)[1].nbytes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Takes only the device from `fn`, which may also round values or leave them out, as `to_empty` does."""
        for key, features in self.entries.items():
            self.entries[key] = features.to(fn(features[:0]).device)
        if any(features.is_meta for features in self.entries.values()):
            self.keep({}, 0)
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FeatureCache, ()  # a copy of the model starts with an empty cache


class Lookup:
    """One forward's use of a tower's cache. Making it reads the device once, for a digest of every image and weight."""

    def __init__(self, tower: nn.Module, images: Sequence[Tensor]) -> None:
        self._tower, self._capacity = tower, settings.feature_cache_bytes()
        self._keys: list[Hashable] = []
        state = _state_of(tower) if self._capacity and frozen(tower) else None
        if state is None:
            tower._modules.pop(CACHE, None)
            return
        if CACHE not in tower._modules:
            tower.add_module(CACHE, FeatureCache())
        self._cache: FeatureCache = getattr(tower, CACHE)
        self._description, self._device = state.description, next(tower.parameters()).device
        if self._cache.unsteady == state.description or any(image.requires_grad for image in images):
            return
        # Only content decides: a swap to a reference policy rewrites the weights with the same values, and a write
        # through `.data` leaves no other trace.
        weights, *pictures = digests([state.tensors, *([image] for image in images)])
        autocast = torch.is_autocast_enabled(self._device.type) and torch.get_autocast_dtype(self._device.type)
        context = state.description, weights, self._device, autocast, torch.get_float32_matmul_precision()
        self._keys = [(picture, context) for picture in pictures]

    @property
    def is_on(self) -> bool:
        return bool(self._keys)

    def features(self, indices: list[int], encode: Callable[[list[int]], Sequence[Tensor]]) -> Sequence[Tensor]:
        """The features of the images with these indices. `encode` runs the tower on those that are missing."""
        keys = [self._keys[index] for index in indices]
        found = {key: self._cache.entries[key] for key in keys if key in self._cache.entries}
        missing = {key: indices[keys.index(key)] for key in keys if key not in found}
        if missing:
            random = self._random_state()
            found |= zip(missing, encode(list(missing.values())), strict=True)
            after = _state_of(self._tower)
            if random != self._random_state() or after is None or after.description != self._description:
                warn_once("The feature cache is off while the vision tower draws random numbers or changes as it runs.")
                self._cache.unsteady, self._keys = self._description, []
        self._cache.keep(found if self.is_on else {}, self._capacity)
        return [found[key] for key in keys]

    def _random_state(self) -> bytes:
        generator = torch if self._device.type == "cpu" else torch.get_device_module(self._device)
        return generator.get_rng_state().numpy().tobytes()


def with_cached_tower(model: Any, tower: str | None, media: Media) -> Any:
    """A view of the model whose attribute `tower` answers from the cache. The model's own code does the rest."""
    if tower is None or media.kind != "image" or not settings.feature_cache_bytes():
        return model
    view = object.__new__(type(model))
    vars(view).update(vars(model), **{tower: _CachedTower(getattr(model, tower), media)})
    return view


class _CachedTower:
    """Answers calls for the images that it was made for, which the model makes in order."""

    def __init__(self, tower: Any, media: Media) -> None:
        self._tower, self._images, self._indices = tower, media.data, count()
        self._lookup: Lookup | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tower, name)

    def __call__(self, pixels: Tensor) -> Any:
        # Made now, since the model sets the tower's mode just before it calls.
        self._lookup = self._lookup or Lookup(self._tower, self._images.crops())
        if not self._lookup.is_on:
            return self._tower(pixels)
        indices = list(islice(self._indices, len(pixels)))

        def encode(missing: list[int]) -> Sequence[Tensor]:
            chosen = pixels if missing == indices else pixels[[indices.index(index) for index in missing]]
            return self._tower(chosen).features.unbind()

        return SimpleNamespace(features=torch.stack(list(self._lookup.features(indices, encode))))


def _state_of(tower: nn.Module) -> TowerState | None:
    """None where skipping the tower would lose a collective, or might return what the tower would not."""
    try:
        if any(getattr(module, "_is_fsdp_managed_module", False) for module in tower.modules()):
            raise Unknowable(f"FSDP shards it. Freeze it before sharding, and set {settings.FSDP_VISION}=1")
        return TowerState(tower)
    except Unknowable as reason:
        warn_once(f"The feature cache is off for this vision tower: {reason}.")
        return None
