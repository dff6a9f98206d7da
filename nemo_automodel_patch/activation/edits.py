"""What an installer changes, recorded so that it can be undone."""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from types import ModuleType
from typing import Any

_ABSENT = object()


class NotNeeded(Exception):
    """Raised by an installer when this release of its target has nothing to mend. The message says why."""


class Edits:
    """Undoing leaves alone a value that someone else has replaced since.

    A wrapper can therefore outlive its patch inside theirs; it reads `active` to know that it should step aside.
    """

    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute of a class, a module or an object."""
        self._change(vars(owner), name, value, partial(setattr, owner), partial(delattr, owner))

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        self._change(mapping, key, value, mapping.__setitem__, mapping.__delitem__)

    def _change(self, held: Mapping[Any, Any], key: Any, value: object, write: Any, delete: Any) -> None:
        def undo() -> None:
            if held.get(key) is value:
                delete(key) if before is _ABSENT else write(key, before)

        before = held.get(key, _ABSENT)
        write(key, value)
        self.on_undo(undo)

    def replace_function(self, module: ModuleType, name: str, function: Callable[..., Any]) -> None:
        """Replaces a function, and the copies that `from module import name` made elsewhere."""
        before = getattr(module, name)
        _rebind(before, function)
        self.on_undo(lambda: _rebind(function, before))

    def on_undo(self, step: Callable[[], None]) -> None:
        self._undo.append(step)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        # Neither `isinstance` nor `vars`: both would wake a lazy module.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if id(old) in map(id, list(names.values())):  # far quicker than the search for its names
                names.update({name: new for name, value in list(names.items()) if value is old})
