"""What an installer changes, recorded so that it can be undone."""

import sys
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from types import ModuleType
from typing import Any

_ABSENT = object()
_Place = tuple[dict[str, Any], str]  # a module's globals, and a name among them


class NotNeeded(Exception):
    """Raised by an installer when this release of its target needs no patch. The message says why."""


class Edits:
    """Makes changes to outside objects, and undoes them on request.

    Undoing leaves alone a value that someone else has replaced since. Our wrapper may then live on inside theirs, so
    it reads `active` to know when to pass calls straight through.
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

    def replace_function(self, module: ModuleType, name: str, function: Callable[..., Any], references: int) -> None:
        """Replaces a function, and the copies that `from module import name` made elsewhere.

        `references` is what `count_references` gave before the caller took any of its own.
        """
        before, ours = getattr(module, name), weakref.ref(function)

        def undo_later_copies() -> None:
            # The known places have been restored by now, so only a later copy can have kept `function` alive.
            if (held := ours()) is not None:
                for names, key in _search(held):
                    names[key] = before

        self.on_undo(undo_later_copies)
        for names, key in _places(module, name, references):
            self.set_item(names, key, function)

    def on_undo(self, step: Callable[[], None]) -> None:
        self._undo.append(step)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()


def count_references(owner: object, name: str) -> int:
    """How many references the value of `owner.name` has, which is an upper bound on the names that hold it."""
    return sys.getrefcount(getattr(owner, name)) - 1  # the argument is one


def _places(module: ModuleType, name: str, references: int) -> list[_Place]:
    """The module globals that hold the value of `module.name`. Skips the slow search if all `references` are found."""
    value = getattr(module, name)
    spaces = [vars(module)] if references == 1 else _namespaces()
    found = [(names, name) for names in spaces if names.get(name) is value]
    return found if len(found) == references else _search(value)


def _search(value: object) -> list[_Place]:
    """The module globals that hold `value`, under any name. This reads every global of the process, which is slow."""
    return [(names, key) for names in _namespaces() for key, held in names.copy().items() if held is value]


def _namespaces() -> list[dict[str, Any]]:
    """The globals of each imported module, once, even if `sys.modules` lists it under several names."""
    # Neither `isinstance` nor `vars`: both would wake a lazy module.
    modules = {id(each): each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)}
    return [object.__getattribute__(module, "__dict__") for module in modules.values()]
