"""What an installer changes, recorded so that it can be undone."""

import sys
from collections.abc import Callable, MutableMapping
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
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(undo)

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value

        def undo() -> None:
            if mapping.get(key) is not value:
                return
            if before is _ABSENT:
                del mapping[key]
            else:
                mapping[key] = before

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
            names.update({name: new for name, value in list(names.items()) if value is old})
