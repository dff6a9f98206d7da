"""PyTorch in place of the GPU kernels that Prime-RL's Nemotron-H calls, for one packed row."""

import functools
import importlib
from itertools import pairwise

import torch
import torch.nn.functional as F

from . import device


def _by_sample(function, starts, *rows):
    """Applies `function` to each packed sample's part of the `rows`, whose first axis is the token."""
    return torch.cat([function(*(row[start:stop] for row in rows)) for start, stop in pairwise(starts.tolist())])


def attend(queries, keys, values, starts, *_, causal):
    def one(*heads):
        attended = F.scaled_dot_product_attention(*(x.movedim(1, 0) for x in heads), is_causal=causal, enable_gqa=True)
        return attended.movedim(0, 1)

    return _by_sample(one, starts, queries, keys, values)


def convolve(x, weight, bias, activation, cu_seqlens):
    assert activation == "silu"

    def one(tokens):
        windows = F.pad(tokens.float(), (0, 0, weight.shape[1] - 1, 0)).unfold(0, weight.shape[1], 1)
        return F.silu((windows * weight.float()).sum(-1) + bias.float())

    return _by_sample(one, cu_seqlens, x[0])[None].to(x.dtype), None


def scan(x, dt, A, B, C, *, D, seq_idx, dt_bias, dt_limit=(0.0, float("inf")), **_):
    def one(inputs, steps, writes, reads):
        decay = (steps * A).double().cumsum(0).T
        past = torch.ones(len(inputs), len(inputs), dtype=torch.bool).tril()
        weights = (decay[:, :, None] - decay[:, None, :]).where(past, -torch.inf).float().exp()
        overlap = torch.einsum("tgn,sgn->gts", reads, writes).repeat_interleave(len(A) // reads.shape[1], dim=0)
        return torch.einsum("hts,shp->thp", weights * overlap, inputs * steps[..., None]) + inputs * D.float()[:, None]

    starts = F.pad(seq_idx[0].unique_consecutive(return_counts=True)[1].cumsum(0), (1, 0))
    steps = F.softplus(dt[0].float() + dt_bias.float()).clamp(*dt_limit)
    return _by_sample(one, starts, x[0].float(), steps, B[0].float(), C[0].float())[None].to(x.dtype).contiguous()


def clip_gradients(parameters, max_norm, ep_enabled):
    assert not ep_enabled
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm).full_tensor()


def on_one_rank(run_experts):
    return lambda *arguments: run_experts(*arguments[:-1], arguments[-1].long())


KERNELS = {
    "tilelang": {"jit": lambda **_: lambda kernel: kernel},  # for other models, which are only imported
    "flash_attn": {"flash_attn_varlen_func": attend},
    "fla.modules.conv": {"causal_conv1d": convolve},
    "fla.ops.utils": {"prepare_sequence_ids": lambda starts: torch.repeat_interleave(starts.diff().long())},
    "mamba_ssm.ops.triton.ssd_combined": {"mamba_chunk_scan_combined": scan},
    "torchtitan.distributed.utils": {"clip_grad_norm_": clip_gradients},
    "torchtitan.distributed.expert_parallel": {"expert_parallel": on_one_rank},
}


@functools.cache
def provide():
    for module, functions in KERNELS.items():
        vars(importlib.import_module(module)).update(functions)
    device.swap()
    device.answer(torch.cuda, max_memory_reserved=0, get_device_capability=(8, 0))
    start_group, count = torch.distributed.init_process_group, torch.histc
    torch.distributed.init_process_group = lambda *given, device_id, **options: start_group(*given, **options)
    torch.histc = lambda values, **options: count(values.float(), **options).to(values.dtype)  # a CPU's takes no ints
