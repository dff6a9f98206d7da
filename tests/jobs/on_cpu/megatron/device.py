"""Megatron asks more of "cuda" than AutoModel does: random states, events, tensor types and a second memory."""

import collections
import sys

import torch

from ..device import MEMORY, Idle, OnCpu, answer


def swap(_):
    _extend_the_mode()
    answer(torch.cuda, device_count=1, max_memory_allocated=0, max_memory_reserved=0, ipc_collect=None)
    answer(torch.cuda, memory_stats=collections.defaultdict(int), mem_get_info=(MEMORY, MEMORY))
    answer(torch.cuda, is_current_stream_capturing=False, get_device_capability=(9, 0), default_stream=Idle())
    torch.cuda.Event = Idle
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = _random_state, _set_random_state
    torch.cuda.set_device = lambda index: answer(torch.cuda, current_device=index)
    # Only this module insists on a GPU. The others would reach for kernels.
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"] == "megatron.bridge.training.initialize"

    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda *args, backend=None, pg_options=None, **options: new_group(*args, **options)


def _extend_the_mode():
    plain, backward = OnCpu.__torch_function__, torch.autograd._engine_run_backward

    def dispatch(mode, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0].clone()  # an offload keeps this copy, and frees the original's storage
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return args[0].type().replace("torch.", "torch.cuda.")
        if function is torch.distributed.all_to_all_single:  # Megatron makes lists of the splits only on a GPU
            for name in ("input_split_sizes", "output_split_sizes"):
                if kwargs.get(name) is not None:
                    kwargs[name] = kwargs[name].tolist()
        return plain(mode, function, types, args, kwargs)

    def backward_on_cpu(*args, **options):
        """A mode is off inside the call that it handles, and Megatron recomputes activations inside `backward`."""
        with OnCpu():
            return backward(*args, **options)

    OnCpu.__torch_function__, torch.autograd._engine_run_backward = dispatch, backward_on_cpu


def _random_state(*_, **__):
    return torch.get_rng_state()


def _set_random_state(state, *_, **__):
    torch.set_rng_state(state)


def use_cpu_random_state(module):
    module._get_cuda_rng_state, module._set_cuda_rng_state = _random_state, _set_random_state


def allow_packing(mixer):
    answer(mixer, is_causal_conv1d_min_version=True)  # our scan has its own convolution


def drop_fused_kernels(module):
    """The import of a checkpoint goes by the provider's defaults, which no recipe can change."""
    check = module.TransformerConfig.__post_init__

    def unfused(config):
        config.apply_rope_fusion = config.moe_permute_fusion = config.gradient_accumulation_fusion = False
        check(config)

    module.TransformerConfig.__post_init__ = unfused
