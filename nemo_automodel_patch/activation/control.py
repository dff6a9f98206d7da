"""Applies, reverts and reports the patches of the table."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

from .. import settings
from ..errors import refusal
from . import hook
from .installing import PROGRESS, State, install_patches
from .table import PATCHES, Patch


@dataclass(frozen=True)
class PatchStatus:
    """One patch in this process. "waiting" means that it goes live when its target is imported."""

    name: str
    state: State
    detail: str
    target: str
    reason: str
    retire: str


def apply() -> dict[str, PatchStatus]:
    """Patches what is imported already, and the rest on import, unless the off switch is set. Returns `status()`."""
    if settings.enabled():
        hook.install()
        for target in dict.fromkeys(patch.target for patch in PATCHES):
            if sys.modules.get(target) is not None:
                module = importlib.import_module(target)  # waits if another thread is still importing it
                if target not in hook.loading:
                    install_patches(module, hook.installed)
    return status()


def revert() -> dict[str, PatchStatus]:
    """Removes the import hook and undoes every patch. Returns `status()`."""
    hook.uninstall()
    for progress in reversed(list(PROGRESS.values())):
        with progress.lock:
            while progress.edits:
                progress.edits.pop().undo()
            progress.outcome = progress.spec = None
            progress.unchecked.clear()
    return status()


def status() -> dict[str, PatchStatus]:
    """The state of each patch in this process, by name. Imports nothing and changes nothing."""
    return {each.name: PatchStatus(each.name, *_state(each), each.target, each.reason, each.retire) for each in PATCHES}


def require(package: str, *also: str) -> None:
    """Raises `UnsupportedUpstreamError` if any patch of a trainer's `package` has failed, or its target is gone.

    Args:
        also: the names of optional or niche patches that this job cannot do without.
    """
    for patch in (patch for patch in PATCHES if patch.target.startswith(f"{package}.")):
        state, detail = _state(patch)
        if state == "failed" or (state == "unchecked" and patch.name in also):
            raise refusal(f"this {package}", f"{patch.name} is {state} ({detail})")
        if state == "waiting" and (not patch.optional or patch.name in also) and is_gone(patch.target):
            raise refusal(f"this {package}", f"{patch.name} needs the module {patch.target}, which is gone")


def is_live(name: str) -> bool:
    """Whether the patch of this name is applied, and its family has not been turned off."""
    return any(patch.name == name and _state(patch)[0] == "live" for patch in PATCHES)


def _state(patch: Patch) -> tuple[State, str]:
    target, progress = patch.target, PROGRESS.get(patch.name)
    if patch.lenient and patch.family in settings.families_off():
        return "off", f"{settings.FAMILIES_OFF} has {patch.family}"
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
