"""The post-import hook. Every interpreter loads it at start-up, so it imports only what Python already has."""

import sys
from _thread import get_ident

from .. import settings
from .table import PATCHES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

loading: set[str] = set()  # targets that are executing under our loader, which will patch them when they finish


class _Finder:
    """Lets the other finders locate a patch's target, and wraps their loader in ours."""

    def __init__(self) -> None:
        self._asking: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        key = get_ident(), name  # other post-import hooks also ask every finder, ours included
        if all(patch.target != name for patch in PATCHES) or key in self._asking:
            return None
        self._asking.add(key)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.discard(key)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Executes a module with its own loader, and then applies its patches."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._real
        loading.add(self._spec.name)
        try:
            self._real.exec_module(module)
            from .installing import install_patches

            install_patches(module, installed)
        finally:
            loading.discard(self._spec.name)


_FINDER = _Finder()


def start() -> None:
    """Installs the hook at start-up. A bad setting is only printed, since this process may be pip or a shell tool."""
    if settings.enabled() and not installed():
        install()
        for problem in settings.problems() + settings.unknown():
            sys.stderr.write(f"nemo-automodel-patch: {problem}\n")


def install() -> None:
    if not installed():
        sys.meta_path.insert(0, _FINDER)


def uninstall() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _FINDER]


def installed() -> bool:
    return _FINDER in sys.meta_path
