"""Lets Prime-RL's processes run on a CPU. Each environment calls `start` from a .pth file.

No file of Prime-RL is edited. What is replaced is the device, five kernels, and packages that this path never calls.
"""

import functools
import gc
import importlib
import inspect
import os
import sys
from types import ModuleType
from unittest import mock

from . import _lend_newer_typing
from .imports import after_import, provide_empty

# Imported by Prime-RL or by verifiers, and not called in these jobs, except for the kernels in `prime_kernels`.
UNCALLED = (
    *("aiohttp", "anthropic", "deep_ep", "dion", "fla", "flash_attn", "gepa", "grpc", "mamba_ssm", "math_verify"),
    *("mcp", "modelexpress", "prime_cli", "prime_runs", "prime_sandboxes", "prime_tunnel", "ring_flash_attn"),
    *("pynvml", "tilelang", "torchao", "torchtitan", "uvicorn", "vllm", "wandb", "wandb_gql", "wandb_workspaces"),
)


@functools.cache  # a virtual environment runs its .pth files twice
def start(kind):
    """`kind` names the environment: "trainer", which the orchestrator shares, or "inference"."""
    gc.set_threshold(100_000)
    _lend_newer_typing(None)
    if kind == "inference":
        after_import("vllm", _skip_worker_patches)
        return
    provide_empty(*UNCALLED, importer=("prime_rl", "verifiers", "on_cpu"))
    for first in ("prime_rl._compat", "prime_rl.configs.shared"):
        after_import(first, lambda _: importlib.import_module(f"{__name__}_kernels").provide())
    after_import("prime_rl.trainer.models.nemotron_h.modeling_nemotron_h", _scan_packed_rows)
    after_import("prime_rl.trainer.perf", _report_no_utilisation)
    if os.environ.get("JOB_DTYPE") == "float32":
        after_import("prime_rl.trainer.model", _compute_in_float32)
    if stand_in := os.environ.get("JOB_STAND_IN"):
        after_import("prime_rl.trainer.models", lambda _: importlib.import_module(stand_in))


def _skip_worker_patches(_):
    """The workers' package patches vLLM 0.26 for other models as it is imported. Its loaders run unchanged."""
    package = importlib.import_module("prime_rl.inference.vllm")
    workers = sys.modules[f"{package.__name__}.worker"] = ModuleType(f"{package.__name__}.worker")
    workers.__path__ = [os.path.join(path, "worker") for path in package.__path__]


def _scan_packed_rows(module):
    """Prime-RL resets Mamba's state between packed samples only for weights on a GPU."""
    with mock.patch("torch.cuda.is_available", return_value=True):
        module._patch_mamba2_use_triton_ssd()
    mixer = module.NemotronHMamba2Mixer
    mixer.forward = inspect.getclosurevars(mixer.forward).nonlocals["_varlen_mamba_forward"]


def _report_no_utilisation(module):
    """It would divide by the GPU's peak."""
    module.PerfCounter._mfu_from_tps = lambda *_: 0.0


def _compute_in_float32(module):
    """Prime-RL trains a vision model in bfloat16 alone, whose rounding would hide a small mismatch."""
    import torch

    policy = module.MixedPrecisionPolicy
    module.DTYPE_MAP["bfloat16"] = torch.float32
    module.MixedPrecisionPolicy = lambda **_: policy(param_dtype=torch.float32, reduce_dtype=torch.float32)
    sys.modules["prime_rl.trainer.weights"].gather_weights_on_master.__defaults__ = (torch.float32,)
