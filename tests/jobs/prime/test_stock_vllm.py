"""Prime-RL jobs whose vLLM runs without this package."""

import pytest

from tests.jobs.prime.job import REPORT, STOCK

pytestmark = pytest.mark.jobs
SERVED = "super", "float32", STOCK


def test_the_job_stops_before_its_first_step(new_job):
    job = new_job("stock vLLM", [["healthy"]], ranks=1).run()
    assert job.status == 1 and "runs without nemo-automodel-patch" in job.log and not job.samples()


def test_control_it_would_generate_from_stale_features_and_from_twin_grids(new_job):
    variables = REPORT | {"NEMO_AUTOMODEL_PATCH_RESIZE": "uint8"}  # so that the trainer's own arithmetic is right
    job = new_job("stock vLLM, unchecked", [["healthy", "shrunk"], ["healthy"]], ranks=1, variables=variables).train()
    assert job.metric("mismatch_kl/healthy/mean")[0] < 1e-6 and job.mismatch()["healthy"] > 1e-5
    assert job.mismatch()["shrunk"] > 1e-5
