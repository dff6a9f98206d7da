"""What an installer changes, recorded so that it can be undone."""

import sys
import weakref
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

    def replace_function(
        self, module: ModuleType, name: str, function: Callable[..., Any], copied: bool = True
    ) -> None:
        """Replaces a function, and the copies that `from module import name` made elsewhere.

        `copied` is what `may_be_copied` said before the caller took a reference. False saves the search for copies.
        """
        before, ours = getattr(module, name), weakref.ref(function)

        def undo_later_copies() -> None:
            # The known places have been restored by now, so only a later copy can have kept `function` alive.
            if (held := ours()) is not None:
                for names, key in _places(held):
                    names[key] = before

        self.on_undo(undo_later_copies)
        for names, key in _places(before) if copied else [(vars(module), name)]:
            self.set_item(names, key, function)

    def on_undo(self, step: Callable[[], None]) -> None:
        self._undo.append(step)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()


def may_be_copied(module: ModuleType, name: str) -> bool:
    """False if nothing refers to the value of `module.name` except that name itself."""
    return name not in vars(module) or sys.getrefcount(vars(module)[name]) > 2  # the argument is the second


def _places(value: object) -> list[tuple[dict[str, Any], str]]:
    """Each module's namespace and name that holds `value`. It reads every global, so it is slow in a large process."""
    # Neither `isinstance` nor `vars`: both would wake a lazy module.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    spaces = [object.__getattribute__(module, "__dict__") for module in modules]
    return [(names, key) for names in spaces for key, held in names.copy().items() if held is value]
