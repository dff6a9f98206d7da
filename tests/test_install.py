"""Each way to install activates the hook, in a new environment outside the checkout.

Those environments have no torch, so the hook's effect there is the model's refusal to run unprotected.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import stand_in
from tests.support.processes import ROOT, run, run_python
from tests.support.stand_in import MODULE

CLEAN = {"PYTHONPATH": ""}
PROBE = f"""
import importlib, sys
assert "torch" not in sys.modules
try:
    importlib.import_module({MODULE!r}).Model().forward()
except RuntimeError as error:
    print(error, sys.modules["nemo_automodel_patch"].__file__)
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree, and the sdist and the wheel that it builds."""
    repository = tmp_path_factory.mktemp("repository")
    for name in ("nemo_automodel_patch", "patches", "scripts"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / name, repository)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@test", "commit", "-m", "."]):
        run(["git", *words], cwd=repository)
    run([sys.executable, "-m", "build"], cwd=repository, env=CLEAN)
    (wheel,), (sdist,) = (repository.glob(f"dist/*{ending}") for ending in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


@pytest.fixture
def elsewhere(tmp_path):
    return stand_in.write(tmp_path, "class Model:\n    def forward(self): ...\n")


def interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if candidate and subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return candidate
    pytest.skip(f"Python {version} is not installed")


def environment(python, folder):
    run([python, "-m", "venv", "--without-pip", folder], env=CLEAN)
    return folder / "bin" / "python"


def pip(python, *words):
    run([sys.executable, "-m", "pip", "--python", python, *words], env=CLEAN)


@pytest.mark.parametrize(
    ("source", "version"), [("wheel", "3.11"), ("wheel", "3.12"), ("wheel", "3.13"), ("sdist", None), ("git", None)]
)
def test_installing_is_enough_and_uninstalling_undoes_it(sources, elsewhere, source, version):
    python = environment(interpreter(version) if version else sys.executable, elsewhere / "venv")
    pip(python, "install", "--no-deps", sources[source])
    output = run_python(PROBE, python=python, cwd=elsewhere, env=CLEAN).stdout
    assert "cannot protect" in output and str(elsewhere / "venv") in output
    assert "0." in run([python.with_name("nemo-automodel-patch"), "--version"], env=CLEAN).stdout

    pip(python, "uninstall", "--yes", "nemo-automodel-patch")
    done = run_python(PROBE, python=python, cwd=elsewhere, env=CLEAN)
    assert (done.stdout, done.stderr) == ("", "")


def test_the_sitecustomize_folder_activates_and_runs_the_one_that_it_hides(sources, elsewhere):
    python = environment(sys.executable, elsewhere / "venv")
    pip(python, "install", "--no-deps", "--target", elsewhere / "target", sources["wheel"])
    ours, theirs = elsewhere / "target/nemo_automodel_patch/activation/site", elsewhere / "theirs"
    theirs.mkdir()
    (theirs / "sitecustomize.py").write_text("print('theirs ran'); NAME = 'theirs'")

    code = PROBE + "print(__import__('sitecustomize').NAME)"
    done = run_python(code, python=python, cwd=elsewhere, env={"PYTHONPATH": f"{ours}:{ours}/:{theirs}"})
    assert "cannot protect" in done.stdout
    assert done.stdout.count("theirs ran") == 1 and done.stdout.endswith("theirs\n")
    assert "cannot protect" in run_python(PROBE, python=python, cwd=elsewhere, env={"PYTHONPATH": str(ours)}).stdout


def test_a_copy_on_pythonpath_wins_over_an_installed_one(sources, elsewhere):
    python = environment(sys.executable, elsewhere / "venv")
    pip(python, "install", "--no-deps", sources["wheel"])
    for copy in ("first", "second"):
        zipfile.ZipFile(sources["wheel"]).extractall(elsewhere / copy)
    first, second = (f"{elsewhere}/{copy}/nemo_automodel_patch/activation/site" for copy in ("first", "second"))
    code = PROBE + "print(sum(type(finder).__name__ == '_Finder' for finder in sys.meta_path))"
    for path in (first, f"{first}:{second}", f"{elsewhere}/first"):
        output = run_python(code, python=python, cwd=elsewhere, env={"PYTHONPATH": path}).stdout
        assert "cannot protect" in output and output.endswith(
            f"{elsewhere}/first/nemo_automodel_patch/__init__.py\n1\n"
        )
