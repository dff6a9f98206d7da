"""Train, save, load and go on, against an unbroken run, under AutoModel's real checkpointer."""

import pytest

from tests.support import checkpoint_jobs, checkpoints
from tests.support.checkpoints import bits
from tests.support.ranks import RanksFailed, on_ranks

pytestmark = [pytest.mark.automodel, pytest.mark.ranks]


def run(tmp_path, **options):
    return bits(on_ranks(checkpoint_jobs.train_own_class, out=tmp_path, **options)[0])


@pytest.mark.parametrize(
    ("before", "after", "frozen"),
    [
        pytest.param(False, True, True, marks=pytest.mark.each_release, id="opting in, frozen tower"),
        pytest.param(True, False, True, id="opting out, frozen tower"),
        pytest.param(False, True, False, id="opting in"),
        pytest.param(True, False, False, id="opting out"),
    ],
)
def test_a_resume_is_exact_although_the_encoders_had_no_gradient(tmp_path, before, after, frozen):
    unbroken = run(tmp_path, steps=range(4), opt_in=before, frozen=frozen)
    assert run(tmp_path, steps=range(2, 4), opt_in=after, frozen=frozen) == unbroken


@pytest.mark.each_release
def test_stock_cannot_load_such_a_save_and_we_can(tmp_path):
    unbroken = run(tmp_path, steps=range(4), stock=True)
    assert run(tmp_path, steps=range(2, 4)) == unbroken
    if not checkpoints.knows_split_towers():  # 0.7 saves zeros for them
        with pytest.raises(RanksFailed, match="Missing key in checkpoint"):
            run(tmp_path, steps=range(2, 4), stock=True)
