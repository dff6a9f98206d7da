"""Lets NeMo-RL's processes run on a CPU. Each environment calls `start` from a .pth file.

No logic of NeMo-RL, AutoModel, Megatron, vLLM or Gym is replaced: only the device, its kernels and Ray's dashboard.
"""

import gc
import importlib
import sys
import typing

from .imports import after_import, provide_empty


def start(kind):
    """`kind` names the environment: "driver", "gym", "vllm", "automodel" or "megatron"."""
    gc.set_threshold(100_000)  # most of a toy job is imports, and the default spends a third of those collecting
    provide_empty("wandb", "mlflow", "swanlab")  # NeMo-RL and Gym import these trackers, and the recipes have them off
    after_import("ray._private.node", _drop_dashboard)
    for package in ("nemo_rl", "nemo_gym", "megatron.core"):
        after_import(package, _lend_newer_typing)
    if kind not in ("driver", "gym"):
        after_import("torch", lambda _: importlib.import_module(f"{__name__}.device").swap())
        after_import("ray", lambda _: importlib.import_module("torch"))  # the swap must come before Ray's threads
    if kind == "megatron":
        importlib.import_module(f"{__name__}.megatron").start()


def _drop_dashboard(node):
    """Even when it is off, the dashboard's process starts and asks the clouds' metadata servers."""
    node.Node.start_api_server = lambda *_, **__: None


def _lend_newer_typing(_):
    """NeMo-RL is written for Python 3.13. Before 3.12, pydantic refuses typing's own TypedDict."""
    if sys.version_info < (3, 12):
        import typing_extensions

        typing.TypedDict, typing.override = typing_extensions.TypedDict, typing_extensions.override
