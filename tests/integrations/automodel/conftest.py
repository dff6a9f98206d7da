import pytest


@pytest.fixture(scope="session")
def omni():
    """AutoModel's real Omni class at toy size, with attention, MLP and expert layers, video and sound."""
    from nemo_automodel_patch.tools.doctor import toy

    return toy.build(layers="*-E", sound=True)
