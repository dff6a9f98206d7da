"""Applies, reverts and reports the patches of the table."""

import functools
import importlib
import logging
import os
import pkgutil
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NoReturn

from .. import __version__, settings
from ..errors import UnsupportedUpstreamError, logger, refusal
from . import hook
from .edits import Edits, NotNeeded
from .table import PATCHES, Patch

State = Literal["live", "waiting", "not needed", "failed", "off"]


@dataclass(frozen=True)
class PatchStatus:
    """One patch in this process. "waiting" means that it goes live when its target is imported."""

    name: str
    state: State
    detail: str
    target: str
    reason: str
    retire: str


@dataclass
class _Progress:
    """What has been done for one patch."""

    outcome: tuple[State, str] | None = None
    spec: object = None  # identifies one execution of the target: a reload brings a new spec
    edits: list[Edits] = field(default_factory=list)  # classes from before a reload stay patched
    logged: bool = False
    # One lock for each patch: installers import modules, and a shared lock could deadlock with the import locks.
    lock: Any = field(default_factory=threading.RLock)


_progress: dict[str, _Progress] = {}


def apply() -> dict[str, PatchStatus]:
    """Patches what is imported already, and the rest when it is. Returns `status()`. The off switch wins over it."""
    if settings.enabled():
        hook.install()
        for target in dict.fromkeys(patch.target for patch in PATCHES):
            if sys.modules.get(target) is not None:
                module = importlib.import_module(target)  # waits if another thread is still importing it
                if target not in hook.loading:
                    module_loaded(module)
    return status()


def revert() -> dict[str, PatchStatus]:
    """Removes the import hook and undoes every patch. Returns `status()`."""
    hook.uninstall()
    for progress in reversed(list(_progress.values())):
        with progress.lock:
            while progress.edits:
                progress.edits.pop().undo()
            progress.outcome = progress.spec = None
    return status()


def status() -> dict[str, PatchStatus]:
    """The state of each patch in this process, by name. Imports nothing and changes nothing."""
    return {each.name: PatchStatus(each.name, *_state(each), each.target, each.reason, each.retire) for each in PATCHES}


def require(package: str) -> None:
    """A trainer's patches stand or fall together: raises if one has failed, or waits for a module that is gone."""
    for patch in (patch for patch in PATCHES if patch.target.startswith(f"{package}.")):
        state, detail = _state(patch)
        if state == "failed":
            raise refusal(f"this {package}", f"{patch.name} is failed ({detail})")
        if state == "waiting" and not patch.optional and _is_gone(patch.target):
            raise refusal(f"this {package}", f"{patch.name} needs the module {patch.target}, which is gone")


def families() -> dict[str, Any]:
    """Each `Family` class of the table, by the module that defines its model."""
    return {patch.target: pkgutil.resolve_name(patch.family) for patch in PATCHES if patch.family}


def module_loaded(module: ModuleType) -> None:
    """Applies the patches that target `module`. Never raises: AutoModel would swallow it and drop the model."""
    for patch in PATCHES:
        if patch.target != module.__name__ or not hook.installed():
            continue
        progress = _progress.setdefault(patch.name, _Progress())
        with progress.lock:
            if progress.outcome is None or progress.spec is not module.__spec__:
                # Set first, because an installer's own imports may call apply().
                progress.spec, progress.outcome = module.__spec__, ("waiting", "being applied")
                progress.outcome = _install(patch, progress, module)


def _install(patch: Patch, progress: _Progress, module: ModuleType) -> tuple[State, str]:
    # What a failing installer did so far stays: its wrappers call `require`, and so stop the jobs that need the rest.
    progress.edits.append(Edits())
    home, _, function = patch.installer.partition(":")
    try:
        getattr(importlib.import_module(f"nemo_automodel_patch.{home}"), function)(module, progress.edits[-1])
    except NotNeeded as reason:
        return "not needed", str(reason)
    except Exception as error:
        why = str(error) if isinstance(error, UnsupportedUpstreamError) else f"{type(error).__name__}: {error}"
        logger.error("nemo-automodel-patch could not apply %s to %s: %s", patch.name, patch.target, why)
        if patch.family:
            progress.edits.append(_refuse_to_run(module, why))
        return "failed", why
    if not progress.logged:
        progress.logged = True
        _log_live(patch)
    return "live", ""


def _refuse_to_run(module: ModuleType, why: str) -> Edits:
    """Every class of the module is stopped, because the model may be the very thing that was renamed."""
    edits = Edits()
    for cls in list(vars(module).values()):
        if isinstance(cls, type) and cls.__module__ == module.__name__ and hasattr(cls, "forward"):

            @functools.wraps(cls.forward)
            def refuse(*args: object, **kwargs: object) -> NoReturn:
                raise refusal(module.__name__, why)

            edits.set(cls, "forward", refuse)
    return edits


def _log_live(patch: Patch) -> None:
    line = f"nemo-automodel-patch {__version__}: {patch.name} is live in process {os.getpid()}"
    if not patch.announced:
        logger.debug(line)
    elif logger.hasHandlers() and logger.isEnabledFor(logging.INFO):
        logger.info(line)
    elif logger.level == logging.NOTSET and logging.lastResort is not None:
        # Imports usually come before logging is set up, and the proof must not depend on that.
        logging.lastResort.handle(logging.makeLogRecord({"msg": line}))


def _state(patch: Patch) -> tuple[State, str]:
    target, progress = patch.target, _progress.get(patch.name)
    if progress is not None and progress.outcome is not None:
        return progress.outcome
    if not hook.installed():
        return "off", "the import hook is not installed" if settings.enabled() else f"{settings.SWITCH}=0"
    if sys.modules.get(target) is not None and target not in hook.loading:
        return "failed", "its target was imported around the hook; call nemo_automodel_patch.apply()"
    return "waiting", "its target is not imported"


def _is_gone(module: str) -> bool:
    """Looks at the files of its package, because `find_spec` would import every parent."""
    package, *parts = module.split(".")
    paths = [Path(root, *parts) for root in getattr(sys.modules.get(package), "__path__", ())]
    return bool(paths) and not any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)
