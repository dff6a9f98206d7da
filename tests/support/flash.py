"""Lets PyTorch's real `varlen_attn` run on a CPU. Only the two CUDA kernels under it are replaced, by their meaning."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from nemo_automodel_patch.model import attention


def masked(q, k, v, bounds, causal, scale=None, window_size_left=-1, window_size_right=-1, **_):
    """Attention over the whole row in float32, with a mask for the sequences and the window."""
    places = torch.arange(len(q))
    owners, ahead = torch.bucketize(places, bounds, right=True), places - places[:, None]
    allowed = (owners == owners[:, None]) & (ahead <= 0 if causal else True)
    allowed &= (-ahead <= window_size_left) | (window_size_left < 0)
    allowed &= (ahead <= window_size_right) | (window_size_right < 0)
    heads = (each.float().transpose(0, 1) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads, allowed, scale=scale, enable_gqa=True).transpose(0, 1).to(q.dtype)


@contextmanager
def flash_on_the_cpu(refusal=None):
    """A list that gets the options of each call of the forward kernel."""
    pytest.importorskip("torch.nn.attention.varlen")
    calls = []

    def forward(q, k, v, bounds, _, longest, __, dropout, causal, debug, **options):
        calls.append(options)
        if refusal:
            raise refusal
        assert bounds.dtype == torch.int32 and bounds.diff().max() == longest and bounds[-1] == len(q)
        output = masked(q, k, v, bounds, causal, **options).contiguous()
        return output, torch.zeros(q.shape[1], len(q)), *(torch.zeros(2) for _ in range(3))

    def backward(gradient, q, k, v, out, lse, bounds, _, __, ___, dropout, causal, *state, **options):
        return torch.func.vjp(lambda *qkv: masked(*qkv, bounds, causal, **options), q, k, v)[1](gradient)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.multiple(attention, _KERNEL_DEVICES={"cpu"}, _refused={}),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
