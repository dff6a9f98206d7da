"""Tests for the forms of `forward`'s arguments that a checked family's check can read."""

from typing import TypeGuard

from torch import Tensor


def are_token_ids(ids: object) -> TypeGuard[Tensor]:
    """Whether these are ids with values, as [rows, length] or [length]."""
    return is_plain(ids) and ids.dim() in (1, 2) and ids.numel() > 0 and not ids.is_floating_point()


def is_plain(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and not value.is_meta


def is_like(value: object, ids: Tensor) -> bool:
    """Whether `value` is a tensor with one element for each of the `ids`. Packing may have flattened either."""
    return is_plain(value) and value.dim() <= 2 and value.numel() == ids.numel()
