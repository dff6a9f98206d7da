"""Runs the installers of a module that has been imported, and keeps what came of each."""

import functools
import importlib
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NoReturn

from .. import __version__, reporting, settings
from ..errors import UnsupportedUpstreamError, log, logger, refusal, warn_once
from .edits import Edits, NotNeeded
from .table import PATCHES, Patch

State = Literal["live", "waiting", "not needed", "unchecked", "failed", "off"]


@dataclass
class Progress:
    """What has been done for one patch in this process."""

    outcome: tuple[State, str] | None = None
    spec: object = None  # identifies one execution of the target: a reload brings a new spec
    edits: list[Edits] = field(default_factory=list)  # classes from before a reload stay patched
    logged: bool = False
    unchecked: list[str] = field(default_factory=list)  # what it let pass because it could not judge it
    # One lock for each patch: installers import modules, and a shared lock could deadlock with the import locks.
    lock: Any = field(default_factory=threading.RLock)


PROGRESS: dict[str, Progress] = {}  # by the patch's name


def install_patches(module: ModuleType, wanted: Callable[[], bool] = lambda: True) -> None:
    """Applies each patch that targets `module`, for as long as `wanted()`, which `revert` may end meanwhile.

    It never raises, because AutoModel would swallow the error and drop the model.
    """
    for patch in PATCHES:
        if patch.target != module.__name__ or not wanted():
            continue
        progress = PROGRESS.setdefault(patch.name, Progress())
        with progress.lock:
            if progress.outcome is None or progress.spec is not module.__spec__:
                # Set first, because an installer's own imports may call apply().
                progress.spec, progress.outcome = module.__spec__, ("waiting", "being applied")
                progress.outcome = _install(patch, progress, module)


def announce(name: str, *, visible: bool = True) -> None:
    """Logs, once in a process, that a patch is live. A line that is not `visible` has the level DEBUG."""
    if PROGRESS[name].logged:
        return
    PROGRESS[name].logged = True
    line = f"nemo-automodel-patch {__version__}: {name} is live in process {os.getpid()}"
    if settings.reporting():
        package = next(patch.target.partition(".")[0] for patch in PATCHES if patch.name == name)
        off = "; ".join(reporting.corrections_off(package))
        line += f", in report mode: it only counts, and these corrections are off: {off}"
    if visible:
        log(line, logging.INFO)
    else:
        logger.debug(line)


def note_unchecked(name: str, what: str) -> None:
    """Warns once that a lenient patch let something pass which it could not judge, and keeps that for `status()`."""
    warn_once(f"{what}.")
    if what not in PROGRESS[name].unchecked:
        PROGRESS[name].unchecked.append(what)


def _install(patch: Patch, progress: Progress, module: ModuleType) -> tuple[State, str]:
    # What a failing installer did so far stays: its wrappers call `require`, and so stop the jobs that need the rest.
    progress.edits.append(Edits())
    home, _, function = patch.installer.partition(":")
    try:
        getattr(importlib.import_module(f"nemo_automodel_patch.{home}"), function)(module, progress.edits[-1])
    except NotNeeded as reason:
        return "not needed", str(reason)
    except Exception as error:
        why = str(error) if isinstance(error, UnsupportedUpstreamError) else f"{type(error).__name__}: {error}"
        if patch.lenient or patch.niche:
            progress.edits.pop().undo()
            if patch.lenient and patch.family not in settings.families_off():
                warn_once(f"{patch.name} does not know this {patch.target} ({why}), so its images are NOT checked.")
            return "unchecked", why
        log(f"nemo-automodel-patch could not apply {patch.name} to {patch.target}: {why}", logging.ERROR)
        if patch.model and not settings.reporting():
            progress.edits.append(_refuse_to_run(module, why))
        return "failed", why
    if not patch.lenient:  # jobs of other models import a lenient patch's target too, so its first batch announces it
        announce(patch.name, visible=patch.announced)
    return "live", ""


def _refuse_to_run(module: ModuleType, why: str) -> Edits:
    """Makes the `forward` of every class in the module raise, because the model's class may have been renamed."""
    edits = Edits()
    for cls in list(vars(module).values()):
        if isinstance(cls, type) and cls.__module__ == module.__name__ and hasattr(cls, "forward"):

            @functools.wraps(cls.forward)
            def refuse(*args: object, **kwargs: object) -> NoReturn:
                raise refusal(module.__name__, why)

            edits.set(cls, "forward", refuse)
    return edits
