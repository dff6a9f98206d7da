import pytest

from tests.support import cpu_engine


@pytest.fixture
def _on_one_vllm():
    if cpu_engine.release() >= (0, 29):
        pytest.skip("this does not depend on vLLM's release, so it runs on the oldest alone")
