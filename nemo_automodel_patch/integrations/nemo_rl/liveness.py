"""Asks Ray actors whether the patches are live in them. A rebuilt environment silently loses this package."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from ... import __version__, reporting, settings
from ...activation.edits import Edits
from ...activation.table import PATCHES
from ...activation.wrapping import Proxy, required
from ...errors import UnsupportedUpstreamError, count, warn_once
from .actors import run_in
from .job import Job, keep_informed, known_family

_IN_VLLM = [patch.name for patch in PATCHES if patch.target.startswith("vllm.")]
_FIX = (
    "Fix: in NeMo-RL's checkout, run `uv add WHEEL` and start once with NRL_FORCE_REBUILD_VENVS=true. "
    f"Or set {settings.SWITCH}=0 to run unprotected."
)


def require_in(role: str, workers: Sequence[Any], patches: Sequence[str], *, by_processor: bool = False) -> bool:
    """Raises `UnsupportedUpstreamError` unless `patches` are live in every one of these Ray actors.

    With `by_processor`, only the actors whose own processor is of a strict family are checked.
    Returns whether any actor was checked.
    """
    faults, held = defaultdict(list), False
    for rank, report in enumerate(run_in(workers, _probe())):
        why = _fault(report, [*patches, *_IN_VLLM * report["has_engine"]])
        matters = not by_processor or getattr(known_family(report["processor"], report["model"]), "strict", False)
        held |= matters
        if why and matters:
            faults[f"{report['python']}: {why}"].append(rank)
    if faults:
        lacking = sum(map(len, faults.values()))
        lines = [f"nemo-automodel-patch is not live in {lacking} of {count(len(workers), f'{role} worker')}."]
        lines += [f"  worker {', '.join(map(str, ranks))} in {why}" for why, ranks in faults.items()]
        raise UnsupportedUpstreamError("\n".join([*lines, _FIX]))
    return held


def performed_in(policy: Any) -> Counter[str] | None:
    """Returns the sum of what the policy's workers have `reporting.performed`, or None if they cannot be asked.

    A worker without the package adds nothing.
    """
    try:
        reports = run_in(policy.worker_group.workers, _probe())
    except Exception as error:  # the step has been trained, and a question about it must not end the job
        warn_once(f"The policy workers could not be asked what they have checked: {type(error).__name__}: {error}")
        return None
    return sum((Counter(report["performed"]) for report in reports), Counter[str]())


def _check_when_started(name: str, module: ModuleType, edits: Edits) -> None:
    """Checks each new actor of the class `name`. A proxy replaces the class, because Ray ships the class itself."""
    cls = required(module, name)

    def options(**settings: Any) -> Any:
        starter = cls.options(**settings)

        def remote(*args: Any, **kwargs: Any) -> Any:
            actor = starter.remote(*args, **kwargs)
            if Job.current().vision is not None:
                with reporting.guard(name):
                    require_in("rollout", [actor], [])
                    keep_informed(actor)
            return actor

        return Proxy(starter, remote=remote)

    edits.set(module, name, Proxy(cls, options=options))


install_collector = partial(_check_when_started, "AsyncTrajectoryCollector")
install_rollout_actor = partial(_check_when_started, "SyncRolloutActor")


def _probe() -> Callable[[Any], dict[str, Any]]:
    mode = settings.MODE

    # Nested, so that Ray sends its code: a worker without this package could not import it by name.
    def probe(worker):  # type: ignore[no-untyped-def]
        import os
        import sys

        package, processor = sys.modules.get("nemo_automodel_patch"), getattr(worker, "_processor", None)
        patches = package.status() if package else {}
        return {
            "python": sys.executable,
            "version": package and package.__version__,
            "patches": {name: (patch.state, patch.detail) for name, patch in patches.items()},
            "reports": os.environ.get(mode, "").strip().lower() == "report",
            "performed": dict(getattr(sys.modules.get("nemo_automodel_patch.reporting"), "performed", {})),
            "has_engine": getattr(worker, "llm", None) is not None,
            "processor": type(processor).__name__,
            "model": getattr(getattr(processor, "tokenizer", None), "name_or_path", ""),
        }

    return probe


def _fault(report: Mapping[str, Any], needed: Sequence[str]) -> str | None:
    """Returns what is wrong with an actor, from its `_probe` report, or None."""
    if report["version"] is None:
        return "the package is missing, or its start-up hook did not run"
    if report["version"] != __version__:
        return f"it has version {report['version']}, and the driver {__version__}"
    if report["reports"] != settings.reporting():
        return f"it has another {settings.MODE} than the driver"
    relied_on = [
        patch.name for patch in PATCHES if patch.target.startswith("nemo_rl.") or (patch.model and not patch.lenient)
    ]
    for name, (state, detail) in report["patches"].items():
        if (state != "live" and name in needed) or (state == "failed" and name in relied_on):
            return f"{name} is {state} ({detail})"
    return None
