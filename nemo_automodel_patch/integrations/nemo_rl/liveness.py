"""Asks Ray actors whether the patches are live in them. A rebuilt environment silently loses this package."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ... import __version__, settings
from ...activation.table import PATCHES
from ...errors import UnsupportedUpstreamError, count, warn_once
from .actors import Actor, run_in

_IN_VLLM = [patch.name for patch in PATCHES if patch.target.startswith("vllm.") and not patch.niche]
_RELIED_ON = [
    patch.name for patch in PATCHES if patch.target.startswith("nemo_rl.") or (patch.model and not patch.lenient)
]
_FIX = (
    "Fix: in NeMo-RL's checkout, run `uv add WHEEL` and start once with NRL_FORCE_REBUILD_VENVS=true. "
    f"Or set {settings.SWITCH}=0 to run unprotected."
)


def require_in(role: str, workers: Sequence[Actor], patches: Sequence[str], *, in_vllm: bool = False) -> None:
    """Raises `UnsupportedUpstreamError` unless each actor has this package, and these `patches` are live in it.

    With `in_vllm`, so must vLLM's patches be in each actor that holds an engine.
    """
    faults = defaultdict(list)
    for rank, report in enumerate(_reports(workers)):
        needed = [*patches, *_IN_VLLM] if in_vllm and report["has_engine"] else patches
        if why := _fault(report, needed):
            faults[f"{report['python']}: {why}"].append(rank)
    if faults:
        lacking = sum(map(len, faults.values()))
        lines = [f"nemo-automodel-patch is not live in {lacking} of {count(len(workers), f'{role} worker')}."]
        lines += [f"  worker {', '.join(map(str, ranks))} in {why}" for why, ranks in faults.items()]
        raise UnsupportedUpstreamError("\n".join([*lines, _FIX]))


def performed_in(workers: Sequence[Actor]) -> Counter[str] | None:
    """Returns the sum of what the workers have `reporting.performed`, or None if they cannot be asked."""
    try:
        return sum((Counter(report["performed"]) for report in _reports(workers)), Counter[str]())
    except Exception as error:  # the step has been trained, and a question about it must not end the job
        warn_once(f"The policy workers could not be asked what they have checked: {type(error).__name__}: {error}")
        return None


def _reports(workers: Sequence[Actor]) -> list[dict[str, Any]]:
    mode = settings.MODE

    # Nested, so that Ray sends its code: a worker without this package could not import it by name.
    def report(worker: Actor) -> dict[str, Any]:
        import os
        import sys

        package = sys.modules.get("nemo_automodel_patch")
        patches = package.status() if package else {}
        return {
            "python": sys.executable,
            "version": package and package.__version__,
            "patches": {name: (patch.state, patch.detail) for name, patch in patches.items()},
            "reports": os.environ.get(mode, "").strip().lower() == "report",
            "performed": dict(getattr(sys.modules.get("nemo_automodel_patch.reporting"), "performed", {})),
            "has_engine": getattr(worker, "llm", None) is not None,
        }

    return run_in(workers, report)


def _fault(report: dict[str, Any], needed: Sequence[str]) -> str:
    """Returns what is wrong with an actor, or ""."""
    if report["version"] is None:
        return "the package is missing, or its start-up hook did not run"
    if report["version"] != __version__:
        return f"it has version {report['version']}, and the driver {__version__}"
    if report["reports"] != settings.reporting():
        return f"it has another {settings.MODE} than the driver"
    for name, (state, detail) in report["patches"].items():
        if (state != "live" and name in needed) or (state == "failed" and name in _RELIED_ON):
            return f"{name} is {state} ({detail})"
    return ""
