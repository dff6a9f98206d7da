import pytest


def _installed(folder, layout):
    from tests.support import prime_stand_in  # not at the top: it imports Triton, which vLLM's tests must set up first

    with prime_stand_in.installed(folder, getattr(prime_stand_in, layout)) as module:
        yield module


@pytest.fixture
def august(tmp_path):
    yield from _installed(tmp_path, "AUGUST")


@pytest.fixture
def later(tmp_path):
    yield from _installed(tmp_path, "LATER")
