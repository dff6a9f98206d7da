import gc
import importlib.util
import logging
import os
import sys
from unittest import mock

import pytest
from hypothesis import settings

from tests.support import cpu_engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # the default spends a third of AutoModel's import on collecting


def pytest_configure(config):
    """All but the CUDA tests compare results on the CPU, and must do the same on a machine that has a GPU."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # transformers calls these packages' kernels if it can import them, even on CPU tensors.
        sys.modules.update(mamba_ssm=None, causal_conv1d=None)
    os.environ["HF_HUB_OFFLINE"] = "1"  # the one test that downloads a model lifts this
    if importlib.util.find_spec("vllm"):
        cpu_engine.prepare()


def pytest_unconfigure():
    gc.collect = lambda *_: 0  # at exit, vLLM 0.36.0 collects for each engine, which would take minutes


def pytest_itemcollected(item):
    if item.get_closest_marker("each_release"):
        item.add_marker("automodel")
    if item.get_closest_marker("one_vllm"):
        item.add_marker("vllm")


def pytest_runtest_setup(item):
    for marker, package in (("automodel", "nemo_automodel"), ("vllm", "vllm")):
        if item.get_closest_marker(marker) and importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed; scripts/test installs it")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and `-m cuda`")


@pytest.fixture(autouse=True)
def _no_engine_process_is_left():
    yield
    if vllm_engine := sys.modules.get("tests.support.vllm_engine"):
        vllm_engine.stop_asynchronous()


@pytest.fixture(autouse=True)
def _logging_keeps_its_levels():
    """Importing vLLM's server raises the levels of the root logger and of its handlers, pytest's among them."""
    yield
    logging.root.setLevel(logging.WARNING)
    for handler in logging.root.handlers:
        handler.setLevel(logging.NOTSET)


@pytest.fixture
def fresh_job():
    """A NeMo-RL driver declares its job in the environment, which must not reach the next test."""
    from nemo_automodel_patch import reporting

    reporting.performed.clear()
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST="9.0", _NEMO_AUTOMODEL_PATCH_JOB=""):
        yield


@pytest.fixture
def report_mode(monkeypatch):
    """Switches to report mode, and returns what it counts, by (verb, kind, cause)."""
    from nemo_automodel_patch import reporting

    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_MODE", "report")
    reporting._cases.clear()
    yield reporting.totals
    reporting.totals.clear()


@pytest.fixture
def warnings(caplog):
    """Returns the text of the warnings that this test has caused, also of those that are given once in a process."""
    from nemo_automodel_patch.errors import warn_once

    warn_once.cache_clear()
    return lambda: "\n".join(each.getMessage() for each in caplog.records if each.name == "nemo_automodel_patch")


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    """Before 0.7, AutoModel loads a LoRA only inside a process group."""
    import torch

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
