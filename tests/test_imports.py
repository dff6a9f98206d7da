"""Imports follow the table in docs/architecture.md."""

import ast
import re
from importlib.util import resolve_name

import pytest

from tests.support.processes import ROOT, run_python

PACKAGE = "nemo_automodel_patch"
OUTSIDE = {"nemo_automodel", "nemo_rl", "prime_rl", "ray", "transformers", "vllm"}
ALLOWED = {
    "activation": set(),
    "core": set(),
    "record": {"core"},
    "families": {"core"},
    "fsdp": {"activation"},
    "insertion": {"core", "record", "families", "fsdp"},
    "rollout": {"core", "record", "transformers"},  # for the mel filters, which vLLM takes from there too
    "audit": {"core", "record", "families", "rollout"},
    "diagnose": {"core", "families"},
    "checkpoint": set(),
    "model": {"core", "families", "fsdp", "insertion", "checkpoint", *OUTSIDE},
}
ALLOWED["integrations"] = {*ALLOWED, *OUTSIDE} - {"audit", "diagnose"}
ALLOWED["cli"] = {*ALLOWED, "transformers"}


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


def test_the_core_and_the_families_start_without_torch():
    run_python("import sys, nemo_automodel_patch.families.nemotron_omni; assert 'torch' not in sys.modules")


def test_no_general_part_knows_a_familys_name_or_token_ids():
    general = [
        "core",
        "record",
        "rollout",
        "insertion",
        "fsdp",
        "integrations/nemo_rl",
        "integrations/automodel/forward",
    ]
    files = [
        path for path in (ROOT / PACKAGE).rglob("*.py") if any(f"{PACKAGE}/{part}" in str(path) for part in general)
    ]
    assert len(files) > 30
    known = re.compile(r"nemotron|omni|<im(g|age)>|\b(18|19|27)\b(?<!\*\*18)|placeholder \+ 1", re.IGNORECASE)
    texts = {path: path.read_text().replace("process_nemotron_video_frames", "") for path in files}  # NeMo-RL's name
    assert [(path.name, found[0]) for path, text in texts.items() if (found := known.search(text))] == []
