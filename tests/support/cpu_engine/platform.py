"""vLLM's CPU platform, without its compiled kernels and with the processes that an engine has on a GPU."""

import os
from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        parallel = config.parallel_config
        executor = parallel.distributed_executor_backend
        with mock.patch.dict(os.environ):  # it preloads libraries and spawns, which would repeat every import
            super().check_and_update_config(config)
        os.environ.update(VLLM_DISABLE_SHARED_EXPERTS_STREAM="1", LOCAL_WORLD_SIZE=str(parallel.world_size))
        parallel.distributed_executor_backend = executor
        parallel.worker_cls = f"{__package__}.worker.Worker"
