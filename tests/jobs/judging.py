"""What a whole job must show, by its own results."""

import re

from tests.jobs.datasets import KINDS

STEPS = 3
WITHIN = 0.005  # of the healthy rows' log-prob error
HEALTHY = 1.011  # bfloat16's rounding alone puts that error at about 1.006


def assert_wrong(job, *kinds):
    """In every step these kinds of row have a high error, so the package has something to repair."""
    errors = job.errors()
    assert len(errors) == STEPS
    assert all(by_kind[kind] > HEALTHY for by_kind in errors.values() for kind in kinds), errors


def assert_protected(job, steps=range(1, STEPS + 1), learns=True):
    """The job says so from its first step on, and in every step each kind of row has the healthy rows' error."""
    verdicts = re.findall(r"^(?:NOT )?(?:FULLY )?PROTECTED", job.log, re.MULTILINE)
    assert set(verdicts) == {"PROTECTED"} and set(job.metric("images/protected")) == {1}
    assert any(job.metric("grad_norm")) == learns  # not in every step, since all rewards of a step can tie
    errors = job.errors()
    assert list(errors) == list(steps)
    for by_kind in errors.values():
        assert by_kind.keys() == set(KINDS[job.recipe.dataset]) and by_kind["healthy"] < HEALTHY, errors
        assert all(abs(error - by_kind["healthy"]) < WITHIN for error in by_kind.values()), errors
    assert_watched(job)
    assert set(job.metric("logprob_error/stands_out")) == {0} and "the log-prob error" not in job.log


def assert_watched(job):
    """In every step, NeMo-RL's own error lies between those that we log for media and for text."""
    assert "NOT watched" not in job.log
    ours = [job.metric("logprob_error/media")]
    if "text" in KINDS[job.recipe.dataset]:
        ours.append(job.metric("logprob_error/text"))
    for theirs, *parts in zip(job.metric("token_mult_prob_error"), *ours, strict=True):
        assert min(parts) - 1e-5 < theirs < max(parts) + 1e-5


def encoder_gaps(job):
    """The gap between the two vision encoders, at each refit that compared them."""
    return [float(gap) for gap in re.findall(r"vision encoder is the learner's: a gap of ([0-9.]+),", job.log)]
