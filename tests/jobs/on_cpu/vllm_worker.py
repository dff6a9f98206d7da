import torch
from cpu_engine import worker

from .device import fake_cuda


class Worker(worker.Worker):
    def init_device(self):
        super().init_device()
        self.device = torch.device("cpu", 0)  # NeMo-RL asks NVML about its index
        fake_cuda()  # vLLM's CPU worker has put in streams that cannot be synchronised
