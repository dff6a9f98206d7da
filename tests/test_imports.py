"""Imports follow the table in docs/architecture.md."""

import ast
from importlib.util import resolve_name

import pytest

from tests.support.processes import ROOT

PACKAGE = "nemo_automodel_patch"
OUTSIDE = {"nemo_automodel", "nemo_rl", "prime_rl", "ray", "transformers", "vllm"}
ALLOWED = {
    "activation": set(),
    "insertion": set(),
    "rollout": {"insertion"},
    "checkpoint": set(),
    "model": {"insertion", "checkpoint", *OUTSIDE},
    "integrations": {"activation", "insertion", "rollout", "checkpoint", "model", *OUTSIDE},
    "cli": {"activation", "insertion", "rollout", "checkpoint", "model", "integrations"},
}


def imported_parts(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package) + "." if hasattr(node, "level") else ""
            for alias in node.names:
                yield (home + alias.name).removeprefix(f"{PACKAGE}.").partition(".")[0]


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_what_it_may(part):
    forbidden = (ALLOWED.keys() | OUTSIDE) - ALLOWED[part] - {part}
    files = list((ROOT / PACKAGE / part).rglob("*.py"))
    assert files
    assert {(path.name, name) for path in files for name in imported_parts(path) if name in forbidden} == set()
