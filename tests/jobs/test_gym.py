"""Whole jobs whose rollouts come from NeMo Gym."""

import pytest

from tests.jobs import shipped
from tests.jobs.judging import STEPS, assert_protected, assert_watched, assert_wrong, encoder_gaps

pytestmark = [pytest.mark.jobs, pytest.mark.timeout(0)]


@pytest.mark.parametrize(
    "recipe", [shipped.CIRCLE_CLICK, shipped.SUPER], ids=["synchronous and deduplicated", "asynchronous Super"]
)
def test_pictures(train, recipe):
    stock, enforced = train(recipe, "stock", "enforce")
    assert_wrong(stock, "turned", "transparent")
    assert_protected(enforced)
    assert enforced.metric("images/repaired") == [8] * STEPS and len(encoder_gaps(enforced)) >= STEPS


def test_a_recipe_that_writes_no_dump_says_once_that_rows_are_wrong(train):
    (job,) = train(shipped.CIRCLE_CLICK.but({"env.should_log_nemo_gym_responses": True}), "report")
    assert_watched(job)
    assert not job.dumps() and job.log.count("STANDS OUT in this step: some rows with media are wrong") == 1


def test_video(train):
    stock, enforced = train(shipped.VIDEO, "stock", "enforce")
    assert_wrong(stock, "wide", "tall")
    assert_protected(enforced)
    assert enforced.metric("videos/geometry_reproduced") == [16] * STEPS
    assert len(encoder_gaps(enforced)) == 1  # its tower is frozen


def test_asynchronous_video(train):
    (job,) = train(shipped.ASYNC_VIDEO, "enforce")
    assert_protected(job)
    assert job.metric("videos/geometry_reproduced") == [16] * STEPS


@pytest.mark.parametrize("recipe", [shipped.AUTOMODEL_GYM, shipped.SUPER_MTP], ids=["AutoModel", "Super with MTP"])
def test_text_mixed_sizes_and_shrunk_pictures_in_an_asynchronous_job(train, recipe):
    (job,) = train(recipe.but(dataset="uneven"), "enforce")
    assert_protected(job)
    assert job.metric("images/repaired") == [16] * STEPS


@pytest.mark.parametrize("recipe", [shipped.DISTILLATION, shipped.DISTILLATION_SMOKE], ids=["full", "smoke"])
def test_a_teacher_gets_the_policys_pictures(train, recipe):
    """The teacher has the policy's weights, so the gradient is 0 only if the two get the very same pixels."""
    (job,) = train(recipe, "enforce")
    assert_protected(job, learns=False)
    assert job.metric("images/repaired") == [8] * STEPS
