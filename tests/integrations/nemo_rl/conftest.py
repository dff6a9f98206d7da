import pytest


@pytest.fixture(autouse=True)
def _each_test_is_a_job(fresh_job):
    pass


@pytest.fixture(scope="session")
def model():
    from nemo_automodel_patch.cli import toy

    return toy.build(sound=True)
