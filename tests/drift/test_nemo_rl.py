"""Whichever one name NeMo-RL changes, a job trains on what the generator saw, or this package says why not."""

import importlib.util
import json
from pathlib import Path

import pytest

from tests.support import drift
from tests.support import nemo_rl_job as job
from tests.support.processes import ROOT, Forks

CALLERS = {name: ROOT / "tests/support" / name for name in ("nemo_rl_job.py", "drift_jobs.py")}
STAND_IN = {f"nemo_rl_stand_in/{path.relative_to(job.STAND_IN)}": path for path in job.STAND_IN.rglob("*.py")}
OURS = [*(drift.PACKAGE / "integrations/nemo_rl").rglob("*.py"), drift.PACKAGE / "activation/table.py"]
# All that both sides spell, the processor's class, and a method that we know only by its argument.
NAMES = drift.looked_up(OURS) & drift.defined([*STAND_IN.values(), CALLERS["nemo_rl_job.py"]])
NAMES = sorted((NAMES | {"NemotronH_Nano_Omni_Reasoning_V3Processor", "get_topk_logits"}) - {"nemo_rl"})
IMPORTS = """
import asyncio, importlib, pkgutil, unittest.mock, requests, torch._dynamo, PIL.Image, tests.support.drift
import nemo_automodel_patch.integrations.automodel.forward, nemo_automodel_patch.integrations.nemo_rl as ours
[importlib.import_module(module.name) for module in pkgutil.walk_packages(ours.__path__, f"{ours.__name__}.")]
PIL.Image.init()
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    files = STAND_IN
    if job.REAL:
        real = Path(importlib.util.find_spec("nemo_rl").origin).parent
        files = {f"nemo_rl/{path.relative_to(real)}": path for path in real.rglob("*.py")}

    with Forks(IMPORTS + "import ray, transformers.modeling_utils" * job.REAL) as forks:

        def run(name, patched=True):
            folder = tmp_path_factory.getbasetemp() / f"drift-{name}"
            if not folder.exists():
                drift.copy_renamed(files | CALLERS, name, folder)
            code = (
                f"import json, tests.support.drift as drift; print(json.dumps(drift.nemo_rl_outcomes({str(folder)!r})))"
            )
            try:
                done = forks.run(code, NEMO_AUTOMODEL_PATCH=str(int(patched)), TORCH_CUDA_ARCH_LIST="9.0")
            except AssertionError as error:  # not even the import works
                return {"import": f"crashed: {error}"}
            return json.loads(done.stdout.splitlines()[-1])

        yield run


def crashed(jobs):
    return {name: outcome for name, outcome in jobs.items() if outcome.startswith("crashed")}


def test_unchanged_it_is_wrong_on_stock_and_right_with_us(outcomes):
    assert set(outcomes("nothing_at_all", patched=False).values()) == {"wrong"}
    found = outcomes("nothing_at_all")
    assert "cannot be read" in found.pop("unreadable_on_gym") and set(found.values()) == {"right"}


@pytest.mark.timeout(3600)
def test_no_single_change_lets_a_job_train_on_a_misfit(outcomes):
    found = {name: outcomes(name) for name in NAMES}
    wrong = {name: [job for job, outcome in jobs.items() if outcome == "wrong"] for name, jobs in found.items()}
    assert not any(wrong.values()), json.dumps({name: jobs for name, jobs in wrong.items() if jobs})

    # A name of Python's or of torch's breaks a job on stock too, which proves nothing. Any other crash is our fault.
    crashes = {name: crashed(jobs) for name, jobs in found.items() if crashed(jobs)}
    ours = {name: jobs for name, jobs in crashes.items() if jobs.keys() - crashed(outcomes(name, patched=False)).keys()}
    assert not ours, json.dumps({name: sorted(set(jobs.values())) for name, jobs in ours.items()}, indent=1)

    right = {name for name, jobs in found.items() if "right" in jobs.values()}
    stopped = {name for name, jobs in found.items() if "UnsupportedUpstreamError" in str(jobs)}
    assert {
        "NemotronH_Nano_Omni_Reasoning_V3Processor",
        "dtensor_cfg",
        "_v2",
        "backend",
        "cfg",
        "get_topk_logits",
    } <= right
    assert {"Policy", "lm_policy", "batched_message_log_to_flat_message", "shard_by_batch_size"} <= stopped
    assert "source was not seen" in found["vllm_images"]["transparent_on_the_plain_path"]
    assert len(right | stopped) > 50
