"""An opt-in cache of a frozen tower's features: RL shows the model each image dozens of times a step."""

import functools
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import settings
from .check import read
from .sharding import frozen

logger = logging.getLogger("nemo_automodel_patch")

_ROW = 2**14  # 16-bit words that one checksum covers
_SAMPLES = 64  # values of each weight that are looked at on every forward


class FeatureCache:
    """Least recently used features of one tower, on its device."""

    def __init__(self) -> None:
        self.capacity = self.size = 0  # bytes
        self._entries: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._glance: object = None
        self._weights: object = None

    def keys(self, tower: nn.Module, images: Sequence[Tensor]) -> list[Hashable]:
        """A key for each image, in one read of the device. Drops every entry if the tower's weights have changed."""
        weights = [*tower.parameters(), *tower.buffers()]
        # Version counters miss writes through `.data`, which a sample of the values catches.
        sample = torch.cat([_words(weight.flatten()[:: weight.numel() // _SAMPLES + 1]) for weight in weights])
        *keys, sampled = _digests([*images, sample])
        glance = sampled, [(id(weight), 0 if weight.is_inference() else weight._version) for weight in weights]
        # A swap to a reference policy rewrites the weights with the same values, so only their content may decide.
        if glance != self._glance and (content := _digests(weights)) != self._weights:
            self._weights = content
            self._shrink(0)
        self._glance = glance
        device = weights[0].device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        return [(key, device, autocast) for key in keys]

    def fetch(self, keys: Sequence[Hashable], encode: Callable[[list[int]], Sequence[Tensor]]) -> list[Tensor]:
        """The features for each key. `encode` gets the indices of the distinct images that are missing, if any."""
        found = {key: self._entries[key] for key in keys if key in self._entries}
        missing = {key: keys.index(key) for key in keys if key not in found}
        if missing:
            encoded = encode(list(missing.values()))
            # Cloned, so that an entry holds no larger tensor alive and can later feed a training pass.
            with torch.inference_mode(False):
                found |= {key: features.clone() for key, features in zip(missing, encoded, strict=True)}
        for key, features in found.items():
            if key in self._entries:
                self._entries.move_to_end(key)
            elif features.nbytes <= self.capacity:
                self._entries[key] = features
                self.size += features.nbytes
        self._shrink(self.capacity)
        return [found[key] for key in keys]

    def _shrink(self, size: int) -> None:
        while self.size > size:
            self.size -= self._entries.popitem(last=False)[1].nbytes


_CACHES: WeakKeyDictionary[nn.Module, FeatureCache] = WeakKeyDictionary()


def cache_for(tower: nn.Module, images: Sequence[Tensor]) -> FeatureCache | None:
    """The tower's cache, or None where it is off, or where skipping the tower would lose a gradient or a collective."""
    capacity = settings.feature_cache_bytes()
    if capacity and any(getattr(module, "_is_fsdp_managed_module", False) for module in tower.modules()):
        if frozen(tower):
            _warn_of_sharding()
        capacity = 0
    if not capacity or not frozen(tower):
        _CACHES.pop(tower, None)
        return None
    if any(image.requires_grad for image in images):
        return None
    cache = _CACHES.setdefault(tower, FeatureCache())
    cache.capacity = capacity
    return cache


@functools.cache
def _warn_of_sharding() -> None:
    logger.warning(
        "The feature cache is off because FSDP shards the vision tower. Freeze it before sharding, and set %s=1.",
        settings.FSDP_VISION,
    )


def _digests(tensors: Sequence[Tensor]) -> list[Hashable]:
    """Digests of every bit, without moving the tensors to the host: the device sums rows, and the host hashes those."""
    sums = read({str(index): _row_sums(_words(tensor)) for index, tensor in enumerate(tensors)})
    return [
        (hashlib.sha256(sums[str(index)].tobytes()).digest(), tensor.shape, tensor.dtype)
        for index, tensor in enumerate(tensors)
    ]


def _words(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten().contiguous()
    return flat.view(torch.int16) if flat.element_size() > 1 else flat.short()


def _row_sums(words: Tensor) -> Tensor:
    """Sums with random 64-bit weights, wrapping around: two unlike rows collide with a chance of at most 2**-48."""
    weights = _multipliers(words.device)
    whole = len(words) // _ROW * _ROW
    rows_at_once = 8 if words.device.type == "cpu" else 1024  # what fits a CPU's cache; what keeps a GPU busy
    blocks = [*words[:whole].view(-1, _ROW).split(rows_at_once), words[None, whole:]]
    return torch.cat([(block * weights[: block.shape[1]]).sum(dim=1) for block in blocks])


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    stream = bytearray(hashlib.shake_128(b"nemo-automodel-patch").digest(8 * _ROW))  # leaves torch's seeds alone
    return torch.frombuffer(stream, dtype=torch.int64).to(device)
