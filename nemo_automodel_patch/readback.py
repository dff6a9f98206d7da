"""Brings small integer tensors to the host together, because every transfer waits for the GPU."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from .core.causes import malformed


def read(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """The tensors as int64 arrays of the same shapes, in one transfer from each device."""
    by_device = defaultdict(list)
    for name, tensor in tensors.items():
        by_device[tensor.device].append(name)
    host: dict[str, np.ndarray] = {}
    for names in by_device.values():
        flat = torch.cat([tensors[name].detach().reshape(-1).long() for name in names]).cpu().numpy()
        parts = np.split(flat, np.cumsum([tensors[name].numel() for name in names[:-1]], dtype=np.int64))
        host |= {name: part.reshape(tensors[name].shape) for name, part in zip(names, parts, strict=True)}
    return host


def integers(name: str, value: object) -> Tensor:
    """The argument `name`, which may be a list or a tensor of any type, as a tensor that `read` takes without loss."""
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        malformed(f"`{name}` must be a tensor or a list of whole numbers: {error}")
    # A fraction becomes -1, which every later check refuses. Testing for it here would read the device.
    return tensor.where(tensor == tensor.round(), -1) if tensor.is_floating_point() else tensor
