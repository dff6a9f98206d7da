"""Counts the calls that would wait for a GPU and copy from it. On a CPU they are the same calls."""

import sys

import torch
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "cpu", "numpy", "__array__", "nonzero", "__bool__", "__int__", "__index__", "__float__"}
READS |= {"equal", "masked_select", "unique"}


class DeviceReads(TorchFunctionMode):
    """With `only`, it counts the calls that the package of that name makes itself."""

    def __init__(self, only=""):
        super().__init__()
        self.calls, self._only = [], only
        self._on_host = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        by_mask = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        result = function(*args, **(kwargs or {}))
        on_device = (name in READS or by_mask) and not any(args[0] is tensor for tensor in self._on_host)
        if on_device and not _is_a_random_state(args[0]) and _caller().startswith(self._only):
            self.calls.append(name)
        if name == "cpu":
            self._on_host.append(result)
        return result


def _is_a_random_state(tensor):
    """Those of a GPU lie on the host too."""
    return tensor.dtype == torch.uint8 and tensor.shape == torch.get_rng_state().shape


def _caller():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].partition(".")[0] in ("torch", "numpy"):
        frame = frame.f_back
    return frame.f_globals["__name__"]
