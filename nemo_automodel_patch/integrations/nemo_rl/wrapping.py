"""Replacing NeMo-RL's functions while passing on whatever arguments a later release adds."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...activation.edits import Edits
from ...errors import UnsupportedUpstreamError


class Call(dict[str, Any]):
    """One call's arguments by name. Calling it runs the original function with them as they then stand."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        bound.apply_defaults()
        super().__init__(bound.arguments)
        self._function, self._signature = function, bound.signature

    def __call__(self) -> Any:
        bound = inspect.BoundArguments(self._signature, self)
        return self._function(*bound.args, **bound.kwargs)


def around(edits: Edits, owner: Any, name: str, needs: str, handler: Callable[[Call], Any]) -> None:
    """Sends calls of a module's function or a class's method to `handler`, which reads the arguments in `needs`."""
    original = required(owner, name)
    signature = inspect.signature(original)
    if missing := [parameter for parameter in needs.split() if parameter not in signature.parameters]:
        raise UnsupportedUpstreamError(f"`{name}` has no argument `{missing[0]}`")

    # The name stays the original's, so Ray pickles it by reference and each process finds its own.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Call(original, signature.bind(*args, **kwargs))
        return handler(call) if edits.active else call()

    @functools.wraps(original)
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(*args, **kwargs)

    replacement = coroutine if inspect.iscoroutinefunction(original) else wrapper
    if isinstance(owner, ModuleType):
        edits.replace_function(owner, name, replacement)
    else:
        edits.set(owner, name, replacement)


def required(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise UnsupportedUpstreamError(f"`{name}` is gone")
    return getattr(owner, name)


class View:
    """`target` with some attributes replaced, for one call. Concurrent calls share the target, so it cannot change."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _viewed=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)
