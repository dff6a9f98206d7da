"""Describes everything that decides what a vision tower computes, as a key for the feature cache."""

import hashlib
import io
import pickle
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

CACHE = "feature_cache"  # the cache is a child of its tower, and no part of that tower's state

# Classes from these files never read `training`, so log-prob and training passes can share their features.
_MODE_FREE = {f"torch.nn.modules.{name}" for name in ("module", "container", "linear", "normalization")}
_MODE_FREE.add("nemo_automodel_patch.model.tower")


class Unknowable(Exception):
    """Raised for a tower whose output may change in a way that its state does not show. The message says why."""


class TowerState(pickle.Pickler):
    """A hash of a tower's modules, attributes and code. Pickle is used only to walk through them.

    Attributes:
        description: equal for two states only if they differ at most in the values of their tensors.
        tensors: every tensor that was found, weight or not.
    """

    def __init__(self, tower: nn.Module, evaluated: bool) -> None:
        super().__init__(stream := io.BytesIO())
        self._evaluated = evaluated  # so that its present mode does not count
        self.tensors: list[Tensor] = []
        self._modules, self._code = set(tower.modules()), list[object]()
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            raise Unknowable("a global forward hook may change its output")
        try:
            self.dump(tower)
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise Unknowable(f"it holds something that cannot be compared ({error})") from None
        self.description = hashlib.sha256(stream.getvalue()).digest(), tuple(self._code)

    def reducer_override(self, value: Any) -> Any:
        parts: list[Any] = []
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter) or value.is_meta:
                raise Unknowable(f"the values of its {type(value).__name__} on {value.device} cannot be read")
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            parts = [type(value), self._attributes(value)]
        elif isinstance(value, type) and value is not list:  # code counts by identity, and so does a class's `forward`
            self._code += [value, getattr(value, "forward", None)]
        elif isinstance(value, FunctionType):
            self._code.append(value)
            parts = [value.__defaults__, value.__kwdefaults__, [each.cell_contents for each in value.__closure__ or ()]]
        elif isinstance(value, MethodType):
            parts = [value.__func__, value.__self__]
        else:
            return NotImplemented
        return list, (), None, iter(parts)

    def _attributes(self, module: nn.Module) -> dict[str, Any]:
        if module not in self._modules:
            raise Unknowable(f"it refers to a {type(module).__name__} outside itself")
        if module._forward_hooks or module._forward_pre_hooks:
            raise Unknowable(f"a forward hook on its {type(module).__name__} may change its output")
        ignored = ("_hooks", "training") if self._evaluated or type(module).__module__ in _MODE_FREE else "_hooks"
        children = {name: child for name, child in module._modules.items() if name != CACHE}
        return {name: value for name, value in vars(module).items() if not name.endswith(ignored)} | {
            "_modules": children
        }
