"""Moves small integer tensors to the host and back in few transfers, because every transfer waits for the GPU."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .core.causes import malformed


def read(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Returns the tensors as int64 arrays of the same shapes, in one transfer from each device."""
    by_device = defaultdict(list)
    for name, tensor in tensors.items():
        by_device[tensor.device].append(name)
    host: dict[str, np.ndarray] = {}
    for names in by_device.values():
        flat = torch.cat([tensors[name].detach().reshape(-1).long() for name in names]).cpu().numpy()
        parts = np.split(flat, np.cumsum([tensors[name].numel() for name in names[:-1]], dtype=np.int64))
        host |= {name: part.reshape(tensors[name].shape) for name, part in zip(names, parts, strict=True)}
    return host


class Reading:
    """Collects the tensors that the parts of a forward need on the host, and reads them in one transfer."""

    def __init__(self) -> None:
        self._asked: list[tuple[Mapping[str, Tensor], dict[str, np.ndarray]]] = []

    def ask(self, tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, np.ndarray]]:
        """Queues `tensors`, and returns a function that gives their copies. Calling it reads all that is queued."""
        answer: dict[str, np.ndarray] = {}
        self._asked.append((tensors, answer))

        def result() -> dict[str, np.ndarray]:
            asked, self._asked = self._asked, []
            host = read({f"{n}.{name}": each for n, (wanted, _) in enumerate(asked) for name, each in wanted.items()})
            for n, (wanted, found) in enumerate(asked):
                found |= {name: host[f"{n}.{name}"] for name in wanted}
            return answer

        return result


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies host values to the device without waiting for the device's pending work, as a plain copy would."""
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu)


def integers(name: str, value: object) -> Tensor:
    """Converts the argument `name`, a list or a tensor of any dtype, to a tensor that `read` takes without loss."""
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        malformed(f"`{name}` must be a tensor or a list of whole numbers: {error}")
    # A fraction becomes -1, which every later check refuses. Testing for it here would read the device.
    return tensor.where(tensor == tensor.round(), -1) if tensor.is_floating_point() else tensor
