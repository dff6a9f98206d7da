"""Real ranks with uneven media against one process."""

import functools
import sys
from dataclasses import replace

import pytest
import torch

import nemo_automodel_patch
from tests.support import fsdp_jobs as jobs
from tests.support.fsdp_jobs import Job
from tests.support.omni import assert_same_bits
from tests.support.processes import ROOT, run
from tests.support.ranks import RanksFailed, assert_ranks_diverge, on_ranks
from tests.support.reference import toy_checkpoint

pytestmark = [pytest.mark.automodel, pytest.mark.ranks]

WRAPPINGS = ["dense", "moe", "plain"]
# AutoModel's two parallelizers change with its releases, so the fullest jobs run them on each.
PARALLELIZERS = [pytest.param(name, marks=pytest.mark.each_release) for name in ("dense", "moe")]
FROZEN = {
    "all trains": (),
    "frozen tower": ("vision_model", "sound_encoder"),
    "frozen encoders": ("vision_model", "vision_projector", "sound_encoder", "sound_projection"),
}


@functools.cache
def in_one_process(cuda, **fields):
    return on_ranks(jobs.train_in_one_process, 1, cuda=cuda, job=Job(**fields))[0]


def assert_matches_one_process(job, cuda=False):
    ranks = on_ranks(jobs.train_on_ranks, len(job.schedule[0][0]), cuda=cuda, job=job)
    ranks = jobs.with_whole_tensors(ranks, job.replicas)
    schedule = tuple(map(tuple, job.schedule))
    expected = in_one_process(
        cuda, frozen=job.frozen, schedule=schedule, checkpoint=job.checkpoint, compute=job.compute
    )
    for rank, found in enumerate(ranks):
        assert found["collectives"] == ranks[0]["collectives"] != []
        # Comparing the dictionaries also shows that the same gradients are None.
        torch.testing.assert_close(found["gradients"], expected["gradients"], rtol=1e-6, atol=1e-9)
        torch.testing.assert_close(found["weights"], expected["weights"], rtol=1e-6, atol=1e-7)
        assert found["losses"] == pytest.approx(expected["losses"][rank], rel=1e-6)
        assert found["scores"] == pytest.approx(expected["scores"][rank], rel=1e-6)
    return ranks[0]


@pytest.mark.parametrize("frozen", FROZEN)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_uneven_media_train_as_in_one_process(wrapping, frozen):
    found = assert_matches_one_process(Job(wrapping, FROZEN[frozen]))
    assert {name.partition(".")[0] for name in found["replicas"]} == set(FROZEN[frozen])
    no_image_anywhere = found["gradients"][2]
    assert all(name.startswith("language_model.") for name in no_image_anywhere)


@pytest.mark.parametrize("frozen", ["all trains", "frozen tower"])
@pytest.mark.parametrize("wrapping", PARALLELIZERS)
def test_with_the_setting_recomputation_meta_loading_and_a_resume(wrapping, frozen, tmp_path):
    job = Job(wrapping, FROZEN[frozen], opt_in="setting", recompute=True, from_meta=True, resume_in=str(tmp_path))
    assert_matches_one_process(job)


@pytest.mark.parametrize(
    ("wrapping", "frozen"),
    [
        pytest.param("dense", "frozen tower", marks=pytest.mark.each_release),
        pytest.param("moe", "all trains", marks=pytest.mark.each_release),
        ("dense", "all trains"),
        ("moe", "frozen tower"),
        ("plain", "all trains"),
        ("plain", "frozen tower"),
    ],
)
def test_the_composite_opts_in_by_itself(wrapping, frozen):
    job = Job(wrapping, FROZEN[frozen], opt_in=None, checkpoint=str(toy_checkpoint("nano")), compute=torch.float32)
    assert_matches_one_process(replace(job, recompute=frozen == "all trains"))


@pytest.mark.parametrize("wrapping", PARALLELIZERS)
def test_the_feature_cache_with_recomputation(wrapping):
    assert_matches_one_process(Job(wrapping, FROZEN["frozen tower"], recompute=True, cache_megabytes=1))


@pytest.mark.parametrize("opt_in", ["call", None])
def test_the_feature_cache_changes_no_collective(opt_in):
    """Without the opt-in the tower is sharded, so the cache must stay off."""
    repeats_on_one_rank = [(2, 0), (2, 1)] if opt_in else [(2, 2)] * 2
    job = Job("plain", FROZEN["frozen tower"], opt_in=opt_in, schedule=(repeats_on_one_rank,) * 2)
    cached, plain = (on_ranks(jobs.train_on_ranks, job=replace(job, cache_megabytes=size))[0] for size in (1, 0))
    assert (cached["collectives"], cached["losses"]) == (plain["collectives"], plain["losses"])
    assert (len(cached["tower calls"]) < len(plain["tower calls"])) == bool(opt_in)


@pytest.mark.parametrize("frozen", [("language_model", "vision_model"), ("vision_projector",)], ids="+".join)
def test_unusual_freezing(frozen):
    assert_matches_one_process(Job("plain", frozen))


def test_four_ranks_in_two_replica_groups():
    schedule = [(0, 0, 0, 2)], [(1, 3, 0, "video")], [(0, 0, 0, 0)], [(2, "sound", 0, 0)]
    assert_matches_one_process(Job("dense", schedule=schedule, replicas=2))


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_stock_fails_on_uneven_media_and_not_on_even(wrapping, tmp_path):
    job = Job(wrapping, opt_in=None)
    on_ranks(jobs.train_stock, job=replace(job, schedule=([(2, 2)],) * 2))
    assert_ranks_diverge(jobs.train_stock, tmp_path, job=job)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_frozen_tower_is_never_gathered(wrapping):
    job = Job(wrapping, FROZEN["frozen encoders"])
    gathered, language_model = on_ranks(jobs.gathered_in_a_forward, job=job)[0]
    assert gathered == language_model
    assert on_ranks(jobs.gathered_in_a_forward, job=replace(job, opt_in=None))[0][0] > language_model


@pytest.mark.parametrize("wrapping", [*PARALLELIZERS, "plain"])
def test_without_the_opt_in_the_wrapping_is_stocks_with_one_warning(wrapping):
    found = on_ranks(jobs.wrap_stock_and_patched, job=Job(wrapping), other_model=False)[0]
    assert found["patched"] == found["stock"]
    assert ["NEMO_AUTOMODEL_PATCH_FSDP_VISION=1" in line for line in found["logged"]] == [True]


@pytest.mark.each_release
def test_a_wrapping_that_cannot_diverge_gets_no_warning():
    job = Job("moe", FROZEN["frozen encoders"])
    assert on_ranks(jobs.wrap_stock_and_patched, job=job, other_model=False)[0]["logged"] == []


@pytest.mark.each_release
def test_another_vision_model_is_wrapped_as_before_under_the_setting():
    found = on_ranks(jobs.wrap_stock_and_patched, job=Job("dense"), other_model=True)[0]
    assert any("vision_tower" in unit for unit in found["stock"][0])
    assert (found["patched"], found["logged"]) == (found["stock"], [])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("unfreeze", "`vision_model` was frozen when the model was sharded"),
        ("no root", "`vision_model` was left to the model's root FSDP unit"),
        ("too late", "before the model is sharded"),
    ],
)
def test_what_would_train_unshared_gradients_is_refused(how, message):
    with pytest.raises(RanksFailed, match=message):
        on_ranks(jobs.misuse, how=how)


@pytest.mark.parametrize(
    ("composite", "opt_in", "when"), [(True, None, "shard"), (False, "call", "shard"), (False, "setting", "run")]
)
def test_without_our_fully_shard_a_model_that_opts_in_refuses(composite, opt_in, when):
    job = Job("plain", opt_in=opt_in, checkpoint=str(toy_checkpoint("nano")) if composite else None)
    assert "fsdp-vision is failed" in on_ranks(jobs.without_the_wrapping_patch, job=job, when=when)[0]


def test_without_our_fully_shard_a_model_that_does_not_opt_in_runs():
    assert on_ranks(jobs.without_the_wrapping_patch, job=Job("plain", opt_in=None), when="run") == ["it ran"] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("frozen", FROZEN)
def test_uneven_media_on_two_gpus(frozen):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_one_process(Job("moe", FROZEN[frozen]), cuda=True)


def test_only_an_omni_model_can_opt_in():
    with pytest.raises(TypeError, match="not Linear"):
        nemo_automodel_patch.enable_fsdp_vision(torch.nn.Linear(1, 1))


@pytest.mark.each_release
def test_context_parallel_ranks_match_stock():
    first, second = on_ranks(jobs.context_parallel)
    for found, expected in (first, second):
        assert found["logits"].shape[1] == 12, "half of 23 tokens, padded"
        assert_same_bits(found, expected)
    assert not torch.equal(first[0]["logits"], second[0]["logits"])


def test_a_mismatch_on_one_rank_ends_a_torchrun_job(tmp_path):
    """The ranks' own timeout is an hour, so only the failure of rank 1 can end rank 0 in time."""
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/agent", "--rdzv-conf=store_type=file"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += [*rendezvous, "-m", "tests.support.torchrun_mismatch", tmp_path]
    done = run(command, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, cwd=ROOT, check=False, timeout=300)
    assert done.returncode != 0
    assert "row 0, image 0: 3 placeholders at 2..4, but 64x64 pixels give 4 features" in done.stderr
