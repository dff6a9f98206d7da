"""Tells by their values whether vLLM's encoder tensors hold what a refit sent."""

import importlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...insertion.digests import row_sums
from ...readback import read

_FUSED = re.compile(r"\.qkv\.(weight|bias)$")
_THIRD = re.compile(r"\.(?:([qkv])_proj|(q)uery|(k)ey|(v)alue)\.")


class Digest(NamedTuple):
    form: tuple[torch.Size, torch.dtype]
    sums: bytes

    def contradicts(self, other: "Digest") -> bool:
        """Whether the values differ. A tensor that vLLM has repacked into another form cannot be compared."""
        return self.form == other.form and self.sums != other.sums


def digests(tensors: Mapping[str, Tensor]) -> dict[str, Digest]:
    """A digest of every bit of each tensor, in one read of the device."""
    sums = read({name: row_sums(tensor) for name, tensor in tensors.items()})
    return {name: Digest((tensor.shape, tensor.dtype), sums[name].tobytes()) for name, tensor in tensors.items()}


def pieces(name: str, tensor: Tensor, sent_as: str = "") -> dict[str, Tensor]:
    """The model's tensor `name`, cut into the parts that can be sent one by one: the tower's q, k and v.

    With `sent_as`, `tensor` is what a trainer sent under that name, and may be only one of those parts.
    """
    if not _FUSED.search(name):
        return {name: tensor}
    if third := _THIRD.search(sent_as):
        return {f"{name} ({third[third.lastindex or 0]})": tensor}
    return {f"{name} ({letter})": part for letter, part in zip("qkv", tensor.tensor_split(3), strict=True)}


def has_values(sent: Tensor) -> bool:
    """Some transports trace a load with empty tensors, and write the values later."""
    return not sent.is_meta and type(sent) in (Tensor, torch.nn.Parameter)


def own_share(sent: Tensor, own: Tensor) -> Tensor | None:
    """The values that this rank's tensor `own` must hold once it has loaded `sent`, or None if that cannot be told."""
    if not has_values(sent):
        return None
    if sent.shape == own.shape:
        return sent.to(own.dtype)
    parallel = importlib.import_module("vllm.distributed")
    rank, ranks = parallel.get_tensor_model_parallel_rank(), parallel.get_tensor_model_parallel_world_size()
    shares = (sent.tensor_split(ranks, dim)[rank] for dim in range(sent.dim()) if sent.shape[dim] % ranks == 0)
    return next((share.to(own.dtype) for share in shares if share.shape == own.shape), None)
