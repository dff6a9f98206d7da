"""Makes vLLM's official CUDA wheel run a whole engine on a CPU. Call `prepare` before vLLM is imported.

The scheduler, the caches, the model runner, the loaders and the model are vLLM's. Only the compiled kernels for
attention, Mamba and the experts, which that wheel has for a GPU alone, are ours: see kernels.py.
"""

import os
import socket
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

_cache = tempfile.TemporaryDirectory(prefix="vllm-")


def release():
    """The installed vLLM's release, such as (0, 29)."""
    return tuple(map(int, version("vllm").split(".")[:2]))


def prepare():
    """Makes vLLM find our platform, and keeps it off the network and out of the home folder."""
    sys.path.append(str(Path(__file__).with_name("plugin")))
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_CACHE_ROOT=_cache.name, HF_MODULES_CACHE=_cache.name, VLLM_LOGGING_LEVEL="WARNING")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
    # The newer model runner needs Triton, which then runs its kernels in Python, at a tenth of the older one's speed.
    if release() >= (0, 35) or os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    else:  # vLLM then leaves Triton alone, and takes the older runner
        os.environ.update(CUDA_VISIBLE_DEVICES="-1")


def require_isolation():
    """An engine listens on ports without authentication, so it starts only where nothing can reach them."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("A vLLM engine runs only in a network namespace of its own: start with scripts/isolated.")


def platform_name():
    return f"{__name__}.platform.Platform"
