"""A whole Prime-RL job in the dtype that it allows, on the toy Nano Omni, whose sound encoder it does not hold."""

import pytest

from tests.jobs.prime.rollouts import KINDS, STEPS

pytestmark = pytest.mark.jobs
SERVED = "nano", "bfloat16", {}
ROUNDING = 3e-4  # below the least that Prime-RL reports of its healthy runs


def test_eight_steps_on_two_ranks(new_job):
    job = new_job("eight steps in bfloat16", STEPS).train()
    assert job.mismatch().keys() == KINDS.keys() and max(job.mismatch().values()) < ROUNDING, job.mismatch()
    assert job.metric("images/protected") == [1] * 8 and job.metric("logprob_error/stands_out") == [0] * 8
