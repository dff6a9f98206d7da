"""The probe on real FSDP ranks: the features of one process, and a run that goes on as if it had not happened."""

import pytest
import torch

from tests.support import probe_jobs
from tests.support.fsdp_jobs import Job
from tests.support.ranks import on_ranks
from tests.support.reference import toy_checkpoint

pytestmark = [pytest.mark.automodel, pytest.mark.ranks]


@pytest.mark.parametrize(
    ("wrapping", "opt_in", "composite"),
    [("plain", None, False), ("dense", "call", False), ("moe", "call", True)],
    ids=["the tower in its own units", "opted in", "the composite"],
)
def test_the_probe_leaves_no_trace(wrapping, opt_in, composite):
    frozen = () if composite else ("sound_encoder", "sound_projection")
    job = Job(wrapping, frozen, opt_in=opt_in, checkpoint=str(toy_checkpoint("super")) if composite else None)
    first, second = on_ranks(probe_jobs.with_and_without, job=job)
    assert first["probe's collectives"] == second["probe's collectives"] != []
    for rank in (first, second):
        assert torch.equal(rank["features"], rank["unsharded features"]) and 0 < rank["noise"] < 0.05
        with_probe, without = rank["runs"]
        assert with_probe["collectives"] == without["collectives"]
        torch.testing.assert_close(with_probe["state"], without["state"], rtol=0, atol=0)
