"""Finds out, for `doctor`, what the installed NeMo-RL and AutoModel would do with a job."""

import importlib
import importlib.util

from ... import settings
from ...activation.control import is_gone, require, status
from ...activation.table import DATA_PLANE, PATCHES
from ...checkpoint.installed import installed_source
from ...core.causes import NOT_SENT
from ...errors import UnsupportedUpstreamError
from ...families.nemotron_omni import SUPER
from ...integrations.nemo_rl.protections import PIXELS, REPLAY, VIDEO
from ...integrations.nemo_rl.route import Route

TREES = {"nemo_rl": "NeMo-RL", "nemo_automodel": "AutoModel"}


def import_failure(module: str) -> str:
    """Imports `module`, and returns why that failed, or an empty string."""
    package = module.partition(".")[0]
    try:
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
        importlib.import_module(package)
        if is_gone(module):
            return f"this {package} does not have it"
        if module.startswith("prime_rl.") and not is_gone("prime_rl._compat"):
            importlib.import_module("prime_rl._compat")  # its programs start with this, and its models need it
        importlib.import_module(module)
    except Exception as error:  # a broken neighbour is a finding, not a crash
        return f"{module} cannot be imported: {described(error)}"
    return ""


def described(error: Exception) -> str:
    """Returns an error as one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def trees() -> dict[str, str]:
    """For NeMo-RL and AutoModel, why it cannot be examined here, or "". Imports what the patches of NeMo-RL target."""
    found = {name: import_failure(package) for package, name in TREES.items()}
    for patch in () if found["NeMo-RL"] else (patch for patch in PATCHES if patch.target.startswith("nemo_rl.")):
        why = import_failure(patch.target)
        if why and not (patch.optional or is_gone(patch.target)):  # a worker's module may need that worker's packages
            found["NeMo-RL"] = why
    return found


def obstacle(route: Route, is_super: bool) -> str:
    """Why the installed trees would not run a job on this route with the package, or "". Call `trees` first."""
    try:
        require("nemo_rl", *(DATA_PLANE if route.data_plane else ()))
    except UnsupportedUpstreamError as error:
        stops = "the job stops before it trains. " if route.strict and not settings.reporting() else ""
        return stops + str(error).partition("\n")[0]
    registry = installed_source("nemo_automodel", "_transformers/registry.py")
    if route.strict_forward and registry and (settings.prefer_composite() or (is_super and SUPER not in registry)):
        why = not import_failure("nemo_automodel") and import_failure(f"{__name__.partition('.')[0]}.model.composite")
        return f"this model needs the composite, which the installed AutoModel cannot build: {why}" if why else ""
    return ""


def lacks(route: Route) -> dict[str, str]:
    """For each protection that the installed trees would deny a job on this route, the reason."""
    found, utils = {}, installed_source("nemo_rl", "data/multimodal_utils.py")
    if route.data_plane and utils and "WIRE_MULTIMODAL_FIELDS" not in utils:
        found[PIXELS] = f"{NOT_SENT.explanation} The job stops at its first image: {NOT_SENT.remedy[:-1]}"
    video = status()["nemo-rl-video"]
    if route.video and route.strict and (video.state == "unchecked" or is_gone(video.target)):
        found[VIDEO] = "the job stops, because this NeMo-RL processes video in a place that is not known"
    has_automodel = installed_source("nemo_automodel", "__init__.py")
    if route.replay and has_automodel and not installed_source("nemo_automodel", "components/moe/router_replay.py"):
        found[REPLAY] = "the job stops, because the installed AutoModel's routers cannot replay; that came with 0.6.0"
    return found
