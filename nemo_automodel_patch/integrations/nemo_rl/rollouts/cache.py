"""Keeps decoded pictures and finished pixels, so that a prompt's rollouts do not each make them again.

A key is made of content, never of a name or an address. Values are copied on the way in and on the way out, so no two
messages share memory through this cache.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from .... import settings
from ....recent import Recent
from ..transport import packed_like, packing_options, segments

_held: Recent[dict[str, Any]] = Recent(0)


def get(key: Hashable) -> dict[str, Any] | None:
    """A copy of the fields that were `put` under this key, or None."""
    found = _held.get(key)
    return None if found is None else _copied(found)


def put(key: Hashable, fields: Mapping[str, Any]) -> None:
    """Keeps a copy of fields that hold images, tensors, packed tensors or immutable values, if there is room."""
    _held.limit, size = settings.host_cache_bytes(), sum(map(_size, fields.values()))
    if size <= _held.limit:
        _held.put(key, _copied(fields), size)


def held_bytes() -> int:
    return _held.weight


def clear() -> None:
    _held.clear()


def _copied(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _copy(value) for name, value in fields.items()}


def _copy(value: Any) -> Any:
    if parts := segments(value):
        return packed_like(value, [part.clone() for part in parts], **packing_options(value))
    return value.clone() if isinstance(value, Tensor) else value.copy() if isinstance(value, Image.Image) else value


def _size(value: Any) -> int:
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    return 1024 + sum(part.nbytes for part in ([value] if isinstance(value, Tensor) else segments(value)))
