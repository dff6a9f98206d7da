"""An opt-in cache of a frozen vision tower's features. RL shows the model each image dozens of times a step."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import settings
from ..core.images import as_batches
from ..errors import warn_once
from ..fsdp.opt_in import frozen
from ..media.measure import identify
from ..readback import Reading, integers
from .digests import Watch
from .tower_state import CACHE, TowerState, Unknowable


class FeatureCache(nn.Module):
    """Keeps the most recently used features. It is a child module of its tower, so it moves with the model."""

    def __init__(self) -> None:
        super().__init__()
        self.size = 0  # bytes
        self.entries: OrderedDict[Hashable, Tensor] = OrderedDict()
        self.watch = Watch()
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
        """Moves the features to the device that `fn` gives. They keep their dtype and values, whatever `fn` does."""
        self.watch = Watch()  # it holds on to the memory that the weights are leaving
        for key, features in self.entries.items():
            self.entries[key] = features.to(fn(features[:0]).device)
        if any(features.is_meta for features in self.entries.values()):
            self.keep({}, 0)
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FeatureCache, ()  # a copy of the model starts with an empty cache


class Lookup:
    """One forward's use of a tower's cache. The checksums that it needs are read from the device with `reading`.

    Args:
        pixel_values, imgs_sizes: as `forward` was given them. An image's index is that of its entry there.
        evaluated: whether the tower will run in evaluation mode, whichever it is in now.
    """

    @torch.compiler.disable  # host work on modules
    def __init__(
        self,
        tower: nn.Module,
        pixel_values: Any,
        imgs_sizes: Any = None,
        reading: Reading | None = None,
        *,
        evaluated: bool = False,
    ) -> None:
        self._tower, self._capacity, self._evaluated = tower, settings.feature_cache_bytes(), evaluated
        self.is_on = False
        if not self._capacity or not frozen(tower):
            tower._modules.pop(CACHE, None)
            return
        batches = [] if pixel_values is None else [batch for batch in as_batches(pixel_values) if len(batch)]
        state = _state_of(tower, evaluated) if batches else None
        if state is None or any(batch.requires_grad for batch in batches):
            return
        if CACHE not in tower._modules:
            tower.add_module(CACHE, FeatureCache())
        self._cache: FeatureCache = getattr(tower, CACHE)
        self._description, self.is_on = state.description, self._cache.unsteady != state.description
        if self.is_on:
            reading, sizes = reading or Reading(), None if imgs_sizes is None else integers("imgs_sizes", imgs_sizes)
            self._forms = [(batch.dtype, batch.shape[1]) for batch in batches for _ in range(len(batch))]
            self._images = reading.ask({"images": identify(batches, sizes)})
            # Only content decides: a swap to a reference policy rewrites the weights with the same values.
            self._weights = self._cache.watch.ask(state.tensors, reading)

    def features(
        self, indices: list[int], encode: Callable[[list[int]], Sequence[Tensor]], places: list[int] | None = None
    ) -> Sequence[Tensor]:
        """The features of the images with these indices. `encode` runs the tower on those that are missing.

        `places` gives each image's entry, where `pixel_values` also holds frames of video.
        """
        if not self.is_on:
            return encode(indices)
        weight, images = next(self._tower.parameters()), self._images()["images"]
        self._device = weight.device
        autocast = torch.is_autocast_enabled(self._device.type) and torch.get_autocast_dtype(self._device.type)
        arithmetic = self._device, weight.dtype, autocast, torch.get_float32_matmul_precision()
        context = self._description, self._weights(), arithmetic
        entries = indices if places is None else [places[index] for index in indices]
        keys: list[Hashable] = [(images[entry].tobytes(), self._forms[entry], context) for entry in entries]
        found = {key: self._cache.entries[key] for key in keys if key in self._cache.entries}
        missing = {key: indices[keys.index(key)] for key in keys if key not in found}
        if missing:
            random = self._random_state()
            found |= zip(missing, encode(list(missing.values())), strict=True)
            after = _state_of(self._tower, self._evaluated)
            if random != self._random_state() or after is None or after.description != self._description:
                warn_once("The feature cache is off while the vision tower draws random numbers or changes as it runs.")
                self._cache.unsteady, self.is_on = self._description, False
        self._cache.keep(found if self.is_on else {}, self._capacity)
        return [found[key] for key in keys]

    def _random_state(self) -> bytes:
        generator = torch if self._device.type == "cpu" else torch.get_device_module(self._device)
        return generator.get_rng_state().numpy().tobytes()


def _state_of(tower: nn.Module, evaluated: bool) -> TowerState | None:
    """The tower's state, or None with a warning if skipping the tower could lose a collective or change a result."""
    try:
        if any(getattr(module, "_is_fsdp_managed_module", False) for module in tower.modules()):
            raise Unknowable(f"FSDP shards it. Freeze it before sharding, and set {settings.FSDP_VISION}=1")
        return TowerState(tower, evaluated)
    except Unknowable as reason:
        warn_once(f"The feature cache is off for this vision tower: {reason}.")
        return None
