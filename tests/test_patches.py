"""The diffs for vendored trees, applied to a copy of the installed release."""

import importlib.util
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.processes import ROOT, run

SCRIPT = [sys.executable, ROOT / "scripts" / "apply-patches"]


@pytest.fixture
def tree(tmp_path):
    installed = Path(importlib.util.find_spec("nemo_automodel").origin).parent
    shutil.copytree(installed, tmp_path / "nemo_automodel", ignore=shutil.ignore_patterns("__pycache__", "models"))
    return tmp_path


@pytest.mark.parametrize("diff", sorted((ROOT / "patches").glob("*.diff")), ids=lambda path: path.name)
def test_a_diff_only_adds_and_quotes_nothing(diff):
    text = diff.read_text()
    body = [line for line in text[text.index("--- a/") :].splitlines() if not line.startswith(("--- a/", "@@ "))]
    assert body and all(line.startswith("+") for line in body)


@pytest.mark.each_release
def test_applying_and_checking(tree):
    assert run([*SCRIPT, "--check", tree], check=False).returncode == 1
    before = (tree / "nemo_automodel/__init__.py").read_text()
    run(["git", "apply", "--unidiff-zero", ROOT / "patches/automodel.diff"], cwd=tree)
    by_git = (tree / "nemo_automodel/__init__.py").read_text()
    (tree / "nemo_automodel/__init__.py").write_text(before)
    for _ in range(2):
        run([*SCRIPT, tree])
    assert (tree / "nemo_automodel/__init__.py").read_text() == by_git != before
    run([*SCRIPT, "--check", tree])


@pytest.mark.automodel
def test_a_patched_tree_needs_the_package_and_switches_it_on(tree):
    run([*SCRIPT, tree])
    # With -S no start-up entry runs, so only the diff can activate us.
    python = [sys.executable, "-S", "-c"]
    missing = run([*python, "import nemo_automodel"], cwd=tree, env={"PYTHONPATH": ""}, check=False)
    assert "RuntimeError: This AutoModel needs the nemo-automodel-patch package" in missing.stderr
    path = ":".join([str(tree), *filter(None, sys.path), sysconfig.get_path("purelib")])
    code = (
        "import nemo_automodel as m, nemo_automodel_patch as p; print(m.__file__, p.status()['strict-insertion'].state)"
    )
    location, state = run([*python, code], cwd=tree, env={"PYTHONPATH": path}).stdout.split()[-2:]
    assert str(tree) in location and state == "waiting"  # and not "off"


def test_lines_that_would_land_in_a_string_are_refused(tmp_path):
    (tmp_path / "nemo_automodel").mkdir()
    (target := tmp_path / "nemo_automodel/__init__.py").write_text(source := "'''" + "\n" * 40 + "'''\n")
    assert "would not run" in run([*SCRIPT, tmp_path], check=False).stderr
    assert target.read_text() == source


def test_a_folder_without_a_known_project_is_an_error(tmp_path):
    done = run([*SCRIPT, "--check", tmp_path], check=False)
    assert done.returncode == 1 and "holds none of" in done.stderr
