"""Whole jobs whose driver makes the prompts itself."""

import re

import pytest

from tests.jobs import shipped
from tests.jobs.judging import HEALTHY, STEPS, assert_protected, assert_watched, encoder_gaps

pytestmark = [pytest.mark.jobs, pytest.mark.timeout(0)]


def test_vllm_gets_the_newest_weights_from_two_megatron_ranks(train):
    stock, reported, enforced = train(shipped.MEGATRON_MMPR, "stock", "report", "enforce")
    healthy_rows = [errors["healthy"] for errors in stock.errors().values()]
    assert healthy_rows[0] < HEALTHY and min(healthy_rows[1:]) > 1.1  # wrong from the first update on
    assert reported.dumps() == stock.dumps() and "would repair 1 refit (stale-weights)" in reported.log
    assert_watched(reported)
    assert reported.metric("logprob_error/stands_out") == [0, 1, 1]
    (said,) = [step for step in re.split(r"=+ Step ", reported.log) if "the log-prob error has JUMPED" in step]
    assert said.startswith("2/") and "A jump points to the refit" in said
    assert_protected(enforced)
    assert len(encoder_gaps(enforced)) == STEPS


@pytest.mark.parametrize("recipe", [shipped.AUTOMODEL_CLEVR, shipped.MEGATRON_CLEVR], ids=["AutoModel", "Megatron"])
def test_sound_trains(train, recipe):
    (job,) = train(recipe.but(dataset="sounds"), "enforce")
    assert_protected(job)
    assert job.metric("sounds/pixels_verified") == [12] * STEPS


def test_sound_does_not_train_on_stock(new_job):
    job = new_job(shipped.MEGATRON_CLEVR.but(dataset="sounds")).train("stock")
    assert job.status != 0 and "has no attribute 'feature_extractor'" in job.log


def test_qwen(train):
    stock, enforced = train(shipped.QWEN, "stock", "enforce")
    # The container's transformers gives every picture other positions than vLLM does, so no row is healthy on stock.
    assert all(error > 1.05 for errors in stock.errors().values() for error in errors.values())
    assert_protected(enforced)


# A random policy samples placeholders if it may, and Megatron's model takes each for a slot.
SAMPLES_PLACEHOLDERS = shipped.MEGATRON_CLEVR.but({"policy.generation.bad_words": ["<image>"]}, dataset="fitting")


def test_a_refused_row_stops_the_job_and_is_named(new_job):
    job = new_job(SAMPLES_PLACEHOLDERS).train("enforce")
    assert job.status != 0 and not job.dumps()
    assert re.search(r"AlignmentError: \d+ of 16 samples cannot be trained.*\n  sample \d+: .* of any sound", job.log)
    assert "Fix: list `<so_embedding>` in `policy.generation.bad_words`" in job.log


def test_a_refused_row_is_masked_if_that_is_allowed(train):
    (job,) = train(SAMPLES_PLACEHOLDERS.but(settings={"NEMO_AUTOMODEL_PATCH_MAX_MASKED": "0.6"}), "enforce")
    assert_protected(job)
    assert sum(job.metric("images/masked_samples")) > 0
    for rows, masked in zip(job.dumps().values(), job.metric("images/masked_samples"), strict=True):
        refused = [row for row in rows if "<so_embedding>" in job.text_of(row["token_ids"])]
        assert len(refused) == masked and not any(row["sample_loss_mask"] for row in refused)
