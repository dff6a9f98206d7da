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
from ..errors import UnsupportedUpstreamError, logger, refusal, warn_once
from . import hook
from .edits import Edits, NotNeeded
from .table import PATCHES, Patch

State = Literal["live", "waiting", "not needed", "unchecked", "failed", "off"]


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
    unchecked: list[str] = field(default_factory=list)  # what it let pass because it could not judge it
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
            progress.unchecked.clear()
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
        if state == "waiting" and not patch.optional and is_gone(patch.target):
            raise refusal(f"this {package}", f"{patch.name} needs the module {patch.target}, which is gone")


def families() -> dict[str, Any]:
    """Each `Family` class of the table, by the module that defines its model."""
    return {patch.target: pkgutil.resolve_name(patch.family) for patch in PATCHES if patch.family}


def checked_families() -> list[Any]:
    """Each `CheckedFamily` class of the table. They are kept apart, because none has strict insertion."""
    return list(dict.fromkeys(pkgutil.resolve_name(patch.checks) for patch in PATCHES if patch.checks))


def is_live(name: str) -> bool:
    """Whether the patch of this name is applied, and its family has not been turned off."""
    return any(patch.name == name and _state(patch)[0] == "live" for patch in PATCHES)


def announce(name: str) -> None:
    """Logs once that a lenient patch is at work. Its import does not, because jobs of other models import it too."""
    progress = _progress[name]
    if not progress.logged:
        progress.logged = True
        _log_live(name, visible=True)


def note_unchecked(name: str, what: str) -> None:
    """Warns once that a lenient patch let something pass which it could not judge, and keeps that for `status()`."""
    warn_once(f"{what}.")
    if what not in _progress[name].unchecked:
        _progress[name].unchecked.append(what)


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
        if patch.lenient:
            progress.edits.pop().undo()
            if patch.family_name not in settings.families_off():
                warn_once(f"{patch.name} does not know this {patch.target} ({why}), so its images are NOT checked.")
            return "unchecked", why
        logger.error("nemo-automodel-patch could not apply %s to %s: %s", patch.name, patch.target, why)
        if patch.family:
            progress.edits.append(_refuse_to_run(module, why))
        return "failed", why
    if not progress.logged and not patch.lenient:
        progress.logged = True
        _log_live(patch.name, visible=patch.announced)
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


def _log_live(name: str, *, visible: bool) -> None:
    line = f"nemo-automodel-patch {__version__}: {name} is live in process {os.getpid()}"
    if not visible:
        logger.debug(line)
    elif logger.hasHandlers() and logger.isEnabledFor(logging.INFO):
        logger.info(line)
    elif logger.level == logging.NOTSET and logging.lastResort is not None:
        # Imports usually come before logging is set up, and the proof must not depend on that.
        logging.lastResort.handle(logging.makeLogRecord({"msg": line}))


def _state(patch: Patch) -> tuple[State, str]:
    target, progress = patch.target, _progress.get(patch.name)
    if patch.checks and patch.family_name in settings.families_off():
        return "off", f"{settings.FAMILIES_OFF} has {patch.family_name}"
    if progress is not None and progress.outcome is not None:
        state, detail = progress.outcome
        return state, detail or "; ".join(progress.unchecked)
    if not hook.installed():
        return "off", "the import hook is not installed" if settings.enabled() else f"{settings.SWITCH}=0"
    if sys.modules.get(target) is not None and target not in hook.loading:
        why = "its target was imported around the hook; call nemo_automodel_patch.apply()"
        return "unchecked" if patch.lenient else "failed", why
    return "waiting", "its target is not imported"


def is_gone(module: str) -> bool:
    """Whether an imported package lacks this module. Looks at files, since `find_spec` imports every parent."""
    package, *parts = module.split(".")
    paths = [Path(root, *parts) for root in getattr(sys.modules.get(package), "__path__", ())]
    return bool(paths) and not any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)
