"""Real Ray actors in environments built as docs/cluster.md says. Run with `scripts/with ray pytest`."""

import importlib.util
import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import nemo_rl_job as job
from tests.support.processes import ROOT, copy_of_checkout, run

pytestmark = pytest.mark.ray

ISOLATED = [ROOT / "scripts/isolated"]
# The wheel's requirements are on the workers' path already, and there is no index to ask.
PROJECT = """
[project]
name = "trainer"
version = "0"
requires-python = ">=3.11"
[[tool.uv.dependency-metadata]]
name = "nemo-automodel-patch"
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    if not all(map(importlib.util.find_spec, ("ray", "uv"))):
        pytest.skip("needs Ray and uv: scripts/with ray")
    if not shutil.which("unshare") or run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, and none can be made here")
    folder = tmp_path_factory.mktemp("ray")
    wheel = build_wheel(folder)

    def uv(*words, environment):
        command = [Path(importlib.util.find_spec("uv").origin).parents[1] / "bin" / "uv", *words]
        settings = {"UV_OFFLINE": "1", "UV_PYTHON": sys.executable, "UV_CACHE_DIR": f"{folder}/cache"}
        run(command, cwd=folder, env=settings | {"UV_PROJECT_ENVIRONMENT": f"{folder}/{environment}"})

    (folder / "pyproject.toml").write_text(PROJECT)
    uv("sync", environment="rebuilt")
    uv("pip", "install", "--no-deps", "--python", folder / "rebuilt", wheel, environment="rebuilt")
    uv("sync", environment="rebuilt")
    uv("add", wheel, environment="driver")
    uv("sync", environment="locked")
    uv("pip", "install", "--no-deps", "--target", folder / "patch", wheel, environment="rebuilt")

    # On PYTHONPATH, site-packages lends its libraries but runs no .pth file, so the checkout's install is unseen.
    libraries = [os.environ["PYTHONPATH"], sysconfig.get_path("purelib"), *[str(job.STAND_IN)] * (not job.REAL)]
    libraries.append(str(ROOT / "tests/support/ray_workers"))

    def environment(name, *first):
        path = os.pathsep.join([*first, *libraries])
        return {"py_executable": f"{folder}/{name}/bin/python", "env_vars": {"PYTHONPATH": path}}

    environments = {
        "locked": environment("locked"),
        "folder": environment("rebuilt", f"{folder}/patch/nemo_automodel_patch/activation/site"),
        "rebuilt": environment("rebuilt"),
    }
    # Ray puts the driver's folders on its workers' path, so they must not be the checkout.
    start = f"import runpy, sys; sys.path.append({str(ROOT)!r}); "
    start += "runpy.run_module('tests.support.ray_driver', run_name='__main__')"
    container = {"TORCH_CUDA_ARCH_LIST": "9.0"}  # NeMo-RL refuses a Megatron policy without it
    done = run([*ISOLATED, sys.executable, "-c", start, json.dumps(environments)], cwd=folder, env=container)
    return json.loads(done.stdout.splitlines()[-1])


def build_wheel(folder):
    source = copy_of_checkout(folder / "source")
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source], cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_driver_cannot_import_the_workers_classes(found):
    assert found["positional"] == [False] * 3


@pytest.mark.parametrize("recipe", ["locked", "folder"])
def test_the_recipe_makes_the_patch_live_in_a_worker(found, recipe):
    assert found[recipe] == "live"


def test_a_policy_worker_whose_wheel_was_dropped_is_named(found):
    assert "not live in 1 of 3 policy workers.\n  worker 2 in " in found["together"]
    assert "rebuilt/bin/python: the package is missing" in found["rebuilt"]


def test_generation_workers_are_asked_too(found):
    assert "not live in 1 of 2 generation workers.\n  worker 1 in " in found["generation"]


def test_a_megatron_worker_needs_no_package(found):
    assert found["megatron"] == "live"
    done = found["on megatron"]
    assert done["exact"] and done["trains"] and 2**-9 < done["noise"] < 2**-7  # a bfloat16's last bit
    # The probe ran without the hooks and without dropout, and put both back.
    assert done["calls"] == ["gathered", "hooked", "gathered in forward", True]


def test_a_question_to_an_asynchronous_actor_is_awaited_there(found):
    assert found["awaited"] == [0.25, True, "raised"]


def test_an_alignment_error_reaches_the_driver_with_its_fields(found):
    code, remedy, misfit = found["error"]
    assert (code, misfit) == ("impossible-count", [0, 7]) and "order of the images" in remedy


def test_the_worker_class_that_ray_ships_reports_the_engines_prompt(found):
    assert found["patched"] == "The engine's prompt (498 tokens) is not the learner's (771 tokens)."


def test_another_job_runs_on_a_worker_without_the_package(found):
    assert found["bare"] is None
