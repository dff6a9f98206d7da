"""The one way to wrap an outside function or method. It passes on whatever arguments a later release adds."""

import functools
import inspect
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import reporting, settings
from ..errors import UnsupportedUpstreamError, refusal
from .edits import Edits, count_references

LOOKUP_ERRORS = (AttributeError, KeyError, TypeError)  # what a renamed attribute, key or argument causes
_LOOKUPS = ("__getattr__", "__getattribute__", "__getitem__")  # these fail on behalf of their caller
_READERS = ("nemo_automodel_patch.integrations.", "nemo_automodel_patch.families.")  # they read outside objects


class Call(dict[str, Any]):
    """One call's arguments by name. Calling it runs the original function with them as they then stand.

    An argument that was not passed reads as its default. One that was passed by position and then removed is None.
    """

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, args: Any, kwargs: Any) -> None:
        self._function, self.parameters = function, signature.parameters
        names = [name for name, each in self.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._positional, self._unnamed = names[: len(args)], args[len(names) :]
        super().__init__(**dict(zip(names, args, strict=False)), **kwargs)

    def __missing__(self, name: str) -> Any:
        return self.parameters[name].default

    def __call__(self) -> Any:
        keywords = dict(self)
        return self._function(*[keywords.pop(name, None) for name in self._positional], *self._unnamed, **keywords)


class _OneCall(Call):
    """A `Call` that runs the original only once. After that it repeats the result, or the error."""

    ran, result, failure = False, None, None

    def __call__(self) -> Any:
        if not self.ran:
            self.ran = True
            try:
                self.result = super().__call__()
            except Exception as error:
                self.failure = error
        if self.failure is not None:
            raise self.failure
        return self.result


Handler = Callable[[Call], Any]


def wrap(edits: Edits, owner: Any, name: str, handler: Handler, needs: str = "", report: Handler | None = None) -> None:
    """Sends each call of a module's function or a class's method to `handler`, until `edits` is undone.

    Args:
        needs: arguments that the function must have, between spaces.
        report: takes the handler's place in report mode, where it must not change what the job computes. Without one,
            the original runs alone. If it fails or returns None, the caller gets what the original gives.

    Raises:
        UnsupportedUpstreamError: the function is gone, or lacks an argument.
    """
    required(owner, name)
    references = count_references(owner, name)  # now, since the variables below would add to it
    original = getattr(owner, name)
    declared = inspect.getattr_static(owner, name, None)
    if isinstance(declared, classmethod):
        original = declared.__func__
    signature = inspect.signature(original)
    if missing := [parameter for parameter in needs.split() if parameter not in signature.parameters]:
        raise UnsupportedUpstreamError(f"`{name}` has no argument `{missing[0]}`")

    # The name stays the original's, so Ray pickles it by reference and each process finds its own.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not edits.active:
            return original(*args, **kwargs)
        if settings.reporting():
            return _reported(report, name, _OneCall(original, signature, args, kwargs))
        try:
            return handler(Call(original, signature, args, kwargs))
        except LOOKUP_ERRORS as error:
            explain_drift(error, name)
            raise

    @functools.wraps(original)
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        try:
            return await wrapper(*args, **kwargs)
        except LOOKUP_ERRORS as error:
            explain_drift(error, name)
            raise

    replacement = coroutine if inspect.iscoroutinefunction(original) else wrapper
    if isinstance(owner, ModuleType):
        edits.replace_function(owner, name, replacement, references)
    else:
        bound = isinstance(declared, staticmethod | classmethod)
        edits.set(owner, name, type(declared)(replacement) if bound else replacement)


def _reported(handler: Handler | None, name: str, call: _OneCall) -> Any:
    try:
        if handler is not None and (result := handler(call)) is not None:
            return result
    except Exception as error:
        if error is not call.failure:
            reporting.absorb(error, name)
    return call()


def explain_drift(error: Exception, name: str) -> None:
    """Raises `UnsupportedUpstreamError` from a failed lookup in the function `name`, if our own code made it.

    Only signatures can be checked when a patch is applied. A renamed field shows when it is first read.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name not in _LOOKUPS]
    if frames[-1].f_globals.get("__name__", "").startswith(_READERS):
        raise refusal(f"`{name}`", f"its data has an unknown form ({type(error).__name__}: {error})") from error


def required(owner: Any, name: str) -> Any:
    """Returns `owner.name`. Raises `UnsupportedUpstreamError` if it is gone."""
    if not hasattr(owner, name):
        raise UnsupportedUpstreamError(f"`{name}` is gone")
    return getattr(owner, name)
