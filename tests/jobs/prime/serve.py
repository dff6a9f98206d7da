"""Usage: serve.py CHECKPOINT DTYPE MASKS. Runs `vllm serve`, and prints its address once it listens."""

import importlib
import os
import signal
import sys

from tests.support import cpu_engine

cpu_engine.prepare()
os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # vLLM's own routes for what Prime-RL's /update_weights does

from tests.jobs.prime.rollouts import CONTEXT  # noqa: E402
from tests.support import vllm_engine  # noqa: E402

OPTIONS = {
    "max_model_len": CONTEXT,
    "enable_prefix_caching": True,
    "logprobs_mode": "processed_logprobs",
    "enable_return_routed_experts": True,
    "worker_extension_cls": "prime_rl.inference.vllm.worker.filesystem.FileSystemWeightUpdateWorker",
}

if __name__ == "__main__":
    checkpoint, dtype, masks = sys.argv[1:]
    importlib.import_module("tests.support.cpu_engine.worker")
    sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch  # the wheel has no compiled one for a CPU
    with vllm_engine.server(checkpoint, dtype=dtype, return_sampling_mask=masks == "True", **OPTIONS) as address:
        print("ADDRESS", address, flush=True)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pause()
