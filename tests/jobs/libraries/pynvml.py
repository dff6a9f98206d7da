"""NVML for GPUs that are not there. NeMo-RL names its refit socket by the UUID, and sizes its buckets by the memory."""

import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


nvmlShutdown = nvmlInit


def nvmlDeviceGetHandleByIndex(index):
    return index or 0


def nvmlDeviceGetUUID(handle):
    return f"GPU-on-cpu-{os.environ['JOB_ID']}-{handle}"


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=2**20, free=2**20, used=0)
