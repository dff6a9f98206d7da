import os
from unittest import mock

import pytest

from nemo_automodel_patch import settings


@pytest.fixture(autouse=True)
def fresh_job():
    """A driver declares its job in the environment."""
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST="9.0"):
        settings.set_job("")
        yield


@pytest.fixture(scope="session")
def model():
    from nemo_automodel_patch.integrations.automodel import toy

    return toy.build(sound=True)
