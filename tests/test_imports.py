"""Imports follow the table in docs/architecture.md."""

import ast
import inspect
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from nemo_automodel_patch.families.registry import FAMILIES
from tests.support.processes import ROOT, run_python

PACKAGE = "nemo_automodel_patch"
OUTSIDE = {"nemo_automodel", "nemo_rl", "prime_rl", "ray", "transformers", "vllm"}
ALLOWED = {
    "activation": set(),
    "core": set(),
    "media": {"core", "transformers"},  # for the mel filters, which vLLM takes from there too
    "record": {"core", "media"},
    "families": {"core", "media"},
    "fsdp": {"activation"},
    "insertion": {"core", "media", "record", "families", "fsdp"},
    "rollout": {"core", "media", "record"},
    "checkpoint": set(),
    "logprobs": set(),
    "model": {"core", "families", "fsdp", "insertion", "checkpoint", *OUTSIDE},
}
ALLOWED["integrations"] = {*ALLOWED, *OUTSIDE}
ALLOWED["tools"] = {*ALLOWED, *OUTSIDE}
ALLOWED["cli"] = {"checkpoint", "tools"}


def imported(path):
    """The dotted name of all that a file imports, without this package's own."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package) + "." if hasattr(node, "level") else ""
            for alias in node.names:
                yield (home + alias.name).removeprefix(f"{PACKAGE}.")


def imported_parts(path):
    return {name.partition(".")[0] for name in imported(path)}


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_what_it_may(part):
    forbidden = (ALLOWED.keys() | OUTSIDE) - ALLOWED[part] - {part}
    files = list((ROOT / PACKAGE / part).rglob("*.py"))
    assert files
    assert {(path.name, name) for path in files for name in imported_parts(path) if name in forbidden} == set()


def test_the_runtime_imports_no_tool():
    package = ROOT / PACKAGE
    commands = {"cli", "tools", "__main__.py"}
    runtime = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in commands]
    assert len(runtime) > 100
    assert [path for path in runtime if imported_parts(path) & commands] == []


@pytest.mark.parametrize("tool", ["audit", "diagnose"])
def test_a_tool_that_reads_only_files_starts_without_torch(tool):
    run_python(f"import sys, {PACKAGE}.tools.{tool}.command; assert 'torch' not in sys.modules")


def test_the_core_and_the_families_start_without_torch():
    run_python("import sys, nemo_automodel_patch.families.registry; assert 'torch' not in sys.modules")


def test_no_modules_of_activation_import_each_other():
    files = [
        *(ROOT / PACKAGE / "activation").glob("*.py"),
        ROOT / PACKAGE / "settings.py",
        ROOT / PACKAGE / "errors.py",
    ]
    graph = {path.stem: {name for dotted in imported(path) for name in dotted.split(".")} for path in files}
    assert "hook" in graph["control"] and "installing" in graph["hook"]  # imports inside functions count too
    TopologicalSorter(graph).prepare()  # raises `CycleError`


GENERAL = [
    *("core", "media", "record", "rollout", "insertion", "fsdp", "integrations/nemo_rl", "families/family"),
    *("integrations/automodel/forward", "integrations/automodel/checked", "integrations/automodel/bad_rows"),
    *("activation/hook", "activation/control", "activation/installing", "tools/audit/models"),
    "tools/diagnose/dump",
]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_no_general_part_knows_a_familys_name_or_token_ids(family):
    sources = (ROOT / PACKAGE).rglob("*.py")
    files = [path for path in sources if any(f"{PACKAGE}/{part}" in str(path) for part in GENERAL)]
    assert len(files) > 30
    words = [word for word in re.findall("[a-z]+", family.name) if len(word) > 2]
    ids = [f"{each.tokens.placeholder:_}".replace("_", "_?") for each in family.released]
    ids += [f"{each.tokens.start:_}".replace("_", "_?") for each in family.released if each.kind == "image"]
    numbers = [rf"(?<!\*\*)\b{number}\b" for number in ids]
    known = re.compile("|".join([*words, *numbers, "<im(g|age)>", r"placeholder \+ 1"]), re.IGNORECASE)
    assert known.search(inspect.getsource(family))
    texts = {path: re.sub(r"\w+_nemotron_video_frames?", "", path.read_text()) for path in files}  # NeMo-RL's names
    assert [(path.name, found[0]) for path, text in texts.items() if (found := known.search(text))] == []
