"""A real engine that sleeps between its refits."""

import pytest

from tests.support import rollouts
from tests.support.rollouts import EXACT, Learner, Request
from tests.support.vllm_images import photo

pytestmark = pytest.mark.vllm
PICTURE = Request(image=(photo(96, 160),))


def test_level_1_keeps_the_encoder():
    llm = rollouts.start("super", enable_sleep_mode=True)
    llm.sleep(level=1)
    llm.wake_up(tags=["weights"])
    llm.wake_up(tags=["kv_cache"])
    assert Learner("super").worst(llm, PICTURE, max_tokens=1) < EXACT
