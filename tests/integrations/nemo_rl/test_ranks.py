"""Two FSDP ranks, each through NeMo-RL's microbatch functions."""

import pytest

from tests.support.nemo_rl_ranks import collectives
from tests.support.ranks import RanksFailed, on_ranks

pytestmark = pytest.mark.automodel


def test_a_text_only_rank_and_a_masked_row_issue_the_same_collectives():
    first, second = on_ranks(collectives, cases=["masked", "text only, opted in"])
    assert first == second and all(first)


def test_on_stock_a_text_only_rank_fails():
    with pytest.raises(RanksFailed, match=r"gloo|nccl|exit codes \[.*-6"):
        on_ranks(collectives, seconds=60, cases=["stock"])
