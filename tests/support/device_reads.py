"""Counts the calls that would wait for a GPU and copy from it. On a CPU they are the same calls."""

import torch
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "cpu", "numpy", "__array__", "nonzero", "__bool__", "__int__", "__index__", "__float__"}
READS |= {"equal", "masked_select", "unique"}


class DeviceReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self._on_host = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        by_mask = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        result = function(*args, **(kwargs or {}))
        if (name in READS or by_mask) and not any(args[0] is tensor for tensor in self._on_host):
            self.calls.append(name)
        if name == "cpu":
            self._on_host.append(result)
        return result
