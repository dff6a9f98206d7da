"""Two FSDP ranks, each through NeMo-RL's microbatch functions."""

import pytest

from tests.support.nemo_rl_ranks import collectives
from tests.support.ranks import assert_ranks_diverge, on_ranks

pytestmark = [pytest.mark.automodel, pytest.mark.ranks]


def test_a_text_only_rank_and_a_masked_row_issue_the_same_collectives():
    first, second = on_ranks(collectives, cases=["masked", "text only, opted in"])
    assert first == second and all(first)


def test_on_stock_a_text_only_rank_fails(tmp_path):
    assert_ranks_diverge(collectives, tmp_path, cases=["stock"])
