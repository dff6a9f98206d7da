import pytest


@pytest.fixture(autouse=True)
def _each_test_is_a_job(fresh_job):
    pass


@pytest.fixture
def local_actors():
    from tests.support import nemo_rl_job as job

    for name in ("algorithms.grpo", "environments.nemo_gym", "models.generation.vllm.vllm_worker"):
        job.rl(name)
    with job.local_ray():
        yield


@pytest.fixture(scope="session")
def model():
    from nemo_automodel_patch.tools.doctor import toy

    return toy.build(sound=True)
