"""Applies, reverts and reports the patches of the table."""

import functools
import importlib
import logging
import os
import sys
import threading
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NoReturn

from .. import __version__, settings
from ..errors import UnsupportedUpstreamError, refusal
from . import hook
from .edits import Edits, NotNeeded
from .table import PATCHES, Patch

State = Literal["live", "waiting", "not needed", "failed", "off"]

logger = logging.getLogger("nemo_automodel_patch")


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
class _Ledger:
    """What has been done for one patch."""

    patch: Patch
    outcome: tuple[State, str] | None = None
    spec: object = None  # identifies one execution of the target: a reload brings a new spec
    edits: list[Edits] = field(default_factory=list)  # classes from before a reload stay patched
    logged: bool = False
    # One lock for each patch: installers import modules, and a shared lock could deadlock with the import locks.
    lock: Any = field(default_factory=threading.RLock)


_LEDGERS = [_Ledger(patch) for patch in PATCHES]


def apply() -> dict[str, PatchStatus]:
    """Patches what is imported already, and the rest when it is. Does nothing under the off switch."""
    if settings.enabled():
        hook.install()
        for target in dict.fromkeys(patch.target for patch in PATCHES):
            if sys.modules.get(target) is not None:
                module = importlib.import_module(target)  # waits if another thread is still importing it
                if target not in hook.loading:
                    module_loaded(module)
    return status()


def revert() -> dict[str, PatchStatus]:
    """Removes the import hook and undoes every patch."""
    hook.uninstall()
    for ledger in reversed(_LEDGERS):
        with ledger.lock:
            while ledger.edits:
                ledger.edits.pop().undo()
            ledger.outcome = ledger.spec = None
    return status()


def status() -> dict[str, PatchStatus]:
    """The state of each patch in this process, by name. Imports nothing and changes nothing."""
    return {
        patch.name: PatchStatus(patch.name, *_state(ledger), patch.target, patch.reason, patch.retire)
        for patch, ledger in zip(PATCHES, _LEDGERS, strict=True)
    }


def module_loaded(module: ModuleType) -> None:
    """Applies the patches that target `module`. Never raises: AutoModel would swallow it and drop the model."""
    for ledger in _LEDGERS:
        if ledger.patch.target != module.__name__ or not hook.installed():
            continue
        with ledger.lock:
            if ledger.outcome is None or ledger.spec is not module.__spec__:
                # Set first, because an installer's own imports may call apply().
                ledger.spec, ledger.outcome = module.__spec__, ("waiting", "being applied")
                ledger.outcome = _install(ledger, module)


def _install(ledger: _Ledger, module: ModuleType) -> tuple[State, str]:
    patch, edits = ledger.patch, Edits()
    home, _, function = patch.installer.partition(":")
    try:
        getattr(importlib.import_module(f"nemo_automodel_patch.integrations.{home}"), function)(module, edits)
    except NotNeeded as reason:
        edits.undo()
        return "not needed", str(reason)
    except Exception as error:
        edits.undo()
        why = str(error) if isinstance(error, UnsupportedUpstreamError) else f"{type(error).__name__}: {error}"
        logger.error("nemo-automodel-patch could not apply %s to %s: %s", patch.name, patch.target, why)
        if patch.guards_models:
            ledger.edits.append(_refuse_to_run(module, why))
        return "failed", why
    ledger.edits.append(edits)
    if not ledger.logged:
        ledger.logged = True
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


def _state(ledger: _Ledger) -> tuple[State, str]:
    target = ledger.patch.target
    if ledger.outcome is not None:
        return ledger.outcome
    if not hook.installed():
        return "off", "the import hook is not installed" if settings.enabled() else f"{settings.SWITCH}=0"
    if sys.modules.get(target) is not None and target not in hook.loading:
        return "failed", "its target was imported around the hook; call nemo_automodel_patch.apply()"
    return "waiting", "its target is not imported"
