"""Makes "cuda" mean the CPU, and "nccl" mean gloo. `torch.cuda.is_available()` stays False."""

import contextlib
import functools
import threading
from types import SimpleNamespace

import torch
import torch.distributed.device_mesh
import torch.multiprocessing.reductions
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
MEMORY = 2**20  # so little that a toy's refit takes several buckets


class OnCpu(TorchFunctionMode):
    """Sends to the CPU whatever a torch function would put on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.device and args and _is_gpu(args[0]):
            return CPU
        if function is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], CPU, *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def _is_gpu(value):
    return type(value) is int or (isinstance(value, str | torch.device) and str(value).startswith("cuda"))


class Idle:
    """A CUDA stream or event. Work on a CPU is done when its call returns, so there is nothing to wait for."""

    cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    synchronize = record = wait = wait_stream = wait_event = __init__

    def record_event(self, *_):
        return Idle()


def answer(module, **answers):
    """Replaces each of the module's named functions by one that returns the given value."""
    for name, value in answers.items():
        setattr(module, name, lambda *_, _value=value, **__: _value)


def fake_cuda():
    answer(torch.cuda, synchronize=None, empty_cache=None, set_device=None, reset_peak_memory_stats=None)
    answer(torch.cuda, current_device=0, memory_allocated=0, memory_reserved=0, get_device_name="CPU")
    answer(torch.cuda, stream=contextlib.nullcontext(), current_stream=Idle())
    answer(torch.cuda, get_device_properties=SimpleNamespace(total_memory=8 * MEMORY, major=9, minor=0))
    answer(torch.cuda.nvtx, range_push=None, range_pop=None)
    torch.cuda.Stream = Idle
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})


def swap():
    fake_cuda()
    _use_gloo()
    _send_tensors_by_value()

    # A mode belongs to one thread, and Ray runs an asynchronous actor in another.
    begin = threading.Thread._bootstrap_inner

    def begin_on_cpu(thread):
        with OnCpu():
            begin(thread)

    threading.Thread._bootstrap_inner = begin_on_cpu
    OnCpu().__enter__()


def _use_gloo():
    init_group, init_mesh = torch.distributed.init_process_group, torch.distributed.device_mesh.init_device_mesh

    @functools.wraps(init_group)
    def gloo_group(backend=None, *args, **options):
        return init_group("gloo", *args, **options)

    def cpu_mesh(device_type, *args, **options):
        return init_mesh("cpu", *args, **options)

    torch.distributed.init_process_group = gloo_group
    torch.distributed.init_device_mesh = torch.distributed.device_mesh.init_device_mesh = cpu_mesh


def _send_tensors_by_value():
    """A CUDA IPC handle holds the tensor itself. As an array, since a tensor that Megatron pickles needs Megatron."""
    ipc = torch.multiprocessing.reductions
    ipc.rebuild_cuda_tensor = lambda array, *_: torch.from_numpy(array)
    ipc.reduce_tensor = lambda tensor: (ipc.rebuild_cuda_tensor, (tensor.numpy(), *[None] * 6))
