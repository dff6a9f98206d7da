"""vLLM's platform in a job: that of tests/support/cpu_engine, with a worker that NeMo-RL can ask about its GPU."""

import torch
from cpu_engine import kernels, platform, require_isolation

require_isolation()
vars(torch.ops._C).update(kernels.BY_VLLMS_NAME)


class Platform(platform.Platform):
    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.parallel_config.worker_cls = "on_cpu.vllm_worker.Worker"
