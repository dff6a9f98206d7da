"""patches/nemo-rl.diff, on the real `nemo_rl/__init__.py` where there is one."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import nemo_rl_job as job
from tests.support.processes import ROOT, run


@pytest.fixture
def python(tmp_path):
    """Runs code beside a patched tree, with no start-up hook and nothing installed."""
    (tree := tmp_path / "nemo_rl").mkdir()
    if job.REAL:
        for name in ("__init__.py", "package_info.py"):
            shutil.copy(Path(importlib.util.find_spec("nemo_rl").origin).with_name(name), tree)
        shutil.copytree(Path(importlib.util.find_spec("nemo_rl").origin).with_name("utils"), tree / "utils")
    else:
        (tree / "__init__.py").write_text("# licence\n" * 13 + "import os\n")
    run([sys.executable, ROOT / "scripts" / "apply-patches", tmp_path])
    return lambda code, path="": run(
        [sys.executable, "-S", "-c", code], cwd=tmp_path, env={"PYTHONPATH": path}, check=False
    )


def test_it_switches_the_patch_on_without_a_start_up_hook(python):
    code = "import nemo_rl, nemo_automodel_patch as patch; print(patch.status()['nemo-rl-policy'].state)"
    assert python(code, str(ROOT)).stdout == "waiting\n"
    assert python(code.replace("nemo_rl, ", ""), str(ROOT)).stdout == "off\n"


def test_an_environment_without_the_package_stops(python):
    assert "RuntimeError: This NeMo-RL needs the nemo-automodel-patch package" in python("import nemo_rl").stderr


def test_nemo_rl_can_still_be_built(python):
    assert python("import sys; sys.modules['setuptools.build_meta'] = sys; import nemo_rl").returncode == 0
