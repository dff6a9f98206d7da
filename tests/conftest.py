import importlib.util
import os
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker, package in (("automodel", "nemo_automodel"), ("vllm", "vllm")):
        if item.get_closest_marker(marker) and importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed; scripts/test installs it")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def fresh_job():
    """A NeMo-RL driver declares its job in the environment, which must not reach the next test."""
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST="9.0", _NEMO_AUTOMODEL_PATCH_JOB=""):
        yield
