"""Asks workers whether the patch is live in them. Rebuilding an environment drops a wheel without a word."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from ... import __version__
from ...activation.control import status
from ...activation.edits import Edits
from ...errors import UnsupportedUpstreamError, count
from ...settings import SWITCH
from .job import Job, is_omni_name
from .wrapping import Call, around, required

_ASKED = "_nemo_automodel_patch_asked"


def install(module: ModuleType, edits: Edits) -> None:
    def first_use(call: Call) -> Any:
        # Not in `__init__`: the engines may start before the policy, which is what says whose job this is.
        generation = call["self"]
        if Job.current().vision is not None and not hasattr(generation, _ASKED):
            engine = "nemo-rl-async-engine" if generation.cfg["vllm_cfg"]["async_engine"] else "nemo-rl-engine"
            require("generation", generation.worker_group.workers, [engine])
            setattr(generation, _ASKED, True)
        return call()

    for name in ("prepare_refit_info", "prepare_for_generation"):
        around(edits, required(module, "VllmGeneration"), name, "self", first_use)


def require_here() -> None:
    report = {
        "version": __version__,
        "patches": {name: (patch.state, patch.detail) for name, patch in status().items()},
    }
    if why := _fault(report, []):
        raise _stop(f"nemo-automodel-patch is not live in the driver: {why}.")


def require(role: str, workers: Sequence[Any], patches: Sequence[str], *, omni_only: bool = False) -> None:
    """Raises unless `patches` are live in every one of these Ray actors. `omni_only` goes by their processor."""
    import ray

    faults = defaultdict(list)
    for rank, report in enumerate(ray.get([worker.__ray_call__.remote(_probe()) for worker in workers])):
        needed = [*patches, *["vllm-capture"] * report["has_engine"]]
        if (not omni_only or is_omni_name(report["processor"])) and (why := _fault(report, needed)):
            faults[f"{report['python']}: {why}"].append(rank)
    if faults:
        lacking = sum(map(len, faults.values()))
        lines = [f"  worker {', '.join(map(str, ranks))} in {why}" for why, ranks in faults.items()]
        summary = f"nemo-automodel-patch is not live in {lacking} of {count(len(workers), f'{role} worker')}."
        raise _stop("\n".join([summary, *lines]))


def _probe() -> Callable[[Any], dict[str, Any]]:
    # Nested, so that Ray sends its code: a worker without this package could not import it by name.
    def probe(worker):  # type: ignore[no-untyped-def]
        import sys

        package = sys.modules.get("nemo_automodel_patch")
        patches = package.status() if package else {}
        return {
            "python": sys.executable,
            "version": package and package.__version__,
            "patches": {name: (patch.state, patch.detail) for name, patch in patches.items()},
            "has_engine": getattr(worker, "llm", None) is not None,
            "processor": type(getattr(worker, "_processor", None)).__name__,
        }

    return probe


def _fault(report: Mapping[str, Any], needed: Sequence[str]) -> str | None:
    if report["version"] is None:
        return "the package is missing, or its start-up hook did not run"
    if report["version"] != __version__:
        return f"it has version {report['version']}, and the driver {__version__}"
    for name, (state, detail) in report["patches"].items():
        ours = name.startswith("nemo-rl-") or name == "strict-insertion"
        if (state != "live" and name in needed) or (state == "failed" and ours):
            return f"{name} is {state} ({detail})"
    return None


def _stop(message: str) -> UnsupportedUpstreamError:
    return UnsupportedUpstreamError(
        f"{message}\nFix: install a release that fits in every environment (docs/nemo-rl.md#install), "
        f"or set {SWITCH}=0 to run unprotected."
    )
