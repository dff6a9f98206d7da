"""The `doctor` command. It never calls `apply()`, so it sees the patches as any other process would."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import platform
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from ... import __version__, reporting, settings
from ...activation.control import is_gone, status
from ...activation.table import LOADED_MODELS, PATCHES, Patch
from ...errors import count, printable, redacted
from ..common import as_json, quietly
from ..prime_config import is_prime_config
from . import prime, recipe, traps
from .installed import described, import_failure

PACKAGES = ("nemo-automodel", "torch", "transformers", "vllm", "nemo-rl", "prime-rl")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--patches", action="store_true", help="also list every patch, and each other family's proof")
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--config", type=Path, metavar="RECIPE", help="predict a NeMo-RL or Prime-RL job's protection")
    subject.add_argument("--device", help="compare the composite's packed path on this device with a plain one")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="changes to the recipe, as NeMo-RL takes them"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.overrides and arguments.config is None:
        raise ValueError(f"to examine a recipe, write: doctor --config {arguments.overrides[0]}")
    with quietly():
        if arguments.config is not None:
            examine = prime.examine if is_prime_config(arguments.config) else recipe.examine
            report, text = examine(arguments.config, arguments.overrides)
            found, (*lines, verdict) = traps.find(arguments.config, arguments.overrides), text.splitlines()
            report["traps"] = [{"code": code, "detail": detail} for code, detail in found]
            text = "\n".join([*lines, *(f"  log-prob error: {printable(detail)}" for _, detail in found), verdict])
            passed = report["protected"] or not report["route"]
        elif arguments.device is not None:
            if why := import_failure(f"{__package__}.kernels"):
                raise ValueError(f"--device needs the learner's Python, with AutoModel: {why}")
            from . import kernels

            report, text = kernels.examine(arguments.device)
            passed = report["agrees"]
        else:
            report = _examine()
            text, passed = _as_text(report, arguments.patches), report["protected"]
    print(as_json(report, indent=2) if arguments.json else redacted(text))
    return 0 if passed else 1


def _examine() -> dict[str, Any]:
    absent = {name: import_failure(patch.target) for name, patch in status().items()}
    patches = [dataclasses.asdict(patch) for patch in status().values()]
    for patch in patches:
        if patch["state"] == "waiting" and absent[patch["name"]]:
            patch["detail"] = absent[patch["name"]]
    checks = [patch for patch in PATCHES if patch.lenient and (patch.model or patch.name == LOADED_MODELS)]
    checks = [patch for patch in checks if not is_gone(patch.target)]
    families = [] if absent["strict-insertion"] else [_prove_family(patch, absent[patch.name]) for patch in checks]
    refused, outcome = (False, why) if (why := absent["strict-insertion"]) else _prove("comparison")
    of_prime = _prove_prime() if prime.is_installed() else None
    # Prime-RL never calls AutoModel, so where it is installed only its own hooks say anything.
    proven = refused if of_prime is None else of_prime["refused"]
    versions = {"nemo-automodel-patch": __version__, "python": platform.python_version()}
    return {
        "protected": proven and not settings.problems() and not any(patch["state"] == "failed" for patch in patches),
        "proof": {"refused": refused, "outcome": outcome},
        "prime_rl": of_prime,
        "families": families,
        "mode": "report" if settings.reporting() else "enforce",
        "bad_settings": settings.problems(),
        "executable": sys.executable,
        "location": str(Path(__file__).parents[2]),
        "versions": versions | {name: _version(name) for name in PACKAGES},
        "patches": patches,
    }


def _prove(module: str, *arguments: Any) -> tuple[bool, str]:
    """Calls a sibling module's `run_mismatch`. Returns whether the mismatch was refused, and the outcome in words."""
    try:
        return importlib.import_module(f"{__package__}.{module}").run_mismatch(*arguments)
    except Exception as error:
        return False, described(error)


def _prove_prime() -> dict[str, Any]:
    obstacle = prime.obstacle()
    refused, outcome = (False, obstacle) if obstacle else _prove("prime")
    return {"refused": refused, "outcome": outcome}


def _prove_family(patch: Patch, absent: str) -> dict[str, Any]:
    current = status()[patch.name]
    refused, outcome = _prove("families", patch) if current.state == "live" else (False, absent or current.detail)
    return {"name": patch.name, "family": patch.family or None, "refused": refused, "outcome": outcome}


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _as_text(report: dict[str, Any], every_patch: bool) -> str:
    """A few lines, with only the patches that need attention unless `every_patch` is asked for."""
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version)
    states = Counter(patch["state"] for patch in report["patches"])
    lines = [f"{versions}\n  in {report['executable']}, with this package at {report['location']}"]
    lines += [
        f"Patches: {', '.join(f'{n} {state}' for state, n in states.items())}" + " (see --patches)" * (not every_patch)
    ]
    shown = [each for each in report["patches"] if every_patch or each["state"] in ("failed", "unchecked")]
    width = max(len(patch["name"]) for patch in report["patches"])
    lines += [f"  {each['name']:{width}}  {each['state']:10}  {each['detail']}".rstrip() for each in shown]
    if report["prime_rl"]:
        lines += ["A mismatch, run through Prime-RL's trainer:", f"  {report['prime_rl']['outcome']}"]
    if report["versions"]["nemo-automodel"] or not report["prime_rl"]:
        lines += ["A mismatch, run through the installed Omni class:", f"  {report['proof']['outcome']}"]
    if families := report["families"]:
        refused = sum(each["refused"] for each in families)
        lines += [f"A mismatch for each other vision model: {refused} of {len(families)} refused it"]
    for each in (each for each in families if every_patch or not (each["refused"] or settings.reporting())):
        lines += [f"  {each['name']:{width}}  {'refused' if each['refused'] else 'UNCHECKED':10}  {each['outcome']}"]
    if settings.reporting():
        counted = sum(reporting.totals.values())
        lines += [f"Report mode counted {count(counted, 'item')} of these. Its corrections are off:"]
        lines += [f"  {each}" for each in reporting.corrections_off()]
    return "\n".join([*lines, _verdict(report)])


def _verdict(report: dict[str, Any]) -> str:
    if not report["protected"]:
        return f"NOT PROTECTED: {_fix(report)}."
    if report["prime_rl"]:
        return "PROTECTED for Prime-RL, if vLLM has this package too."
    unchecked = [each["name"] for each in report["families"] if not each["refused"]]
    return f"PROTECTED for Nemotron Omni, but NOT for {', '.join(unchecked)}." if unchecked else "PROTECTED"


def _fix(report: dict[str, Any]) -> str:
    states = {patch["state"] for patch in report["patches"]}
    if not settings.enabled():
        return f"unset {settings.SWITCH}"
    if report["bad_settings"]:
        return "; ".join(report["bad_settings"])
    if settings.reporting() and "off" not in states:
        return f"report mode only counts. To enforce, unset {settings.MODE}"
    if "off" in states:
        return f"install the wheel in this environment, or put {report['location']}/activation/site on PYTHONPATH"
    if "failed" in states:
        return "install a supported release of what the failed patch targets, or a newer nemo-automodel-patch"
    if report["prime_rl"]:
        return report["prime_rl"]["outcome"]
    return "run this with the learner's Python, in which nemo-automodel 0.5 to 0.7 can be imported"
