"""Attention within sequences: by PyTorch's variable-length kernel, and where that is absent or refuses."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_automodel_patch.model.attention import Sequences, attend_within
from tests.support.flash import flash_on_the_cpu
from tests.support.omni import noise


def one_by_one(q, k, v, sequences, causal=False):
    heads = zip(*(each.float().transpose(0, 1).split(sequences.lengths, dim=1) for each in (q, k, v)), strict=True)
    outputs = [F.scaled_dot_product_attention(*own, is_causal=causal, enable_gqa=True) for own in heads]
    return torch.cat(outputs, dim=1).transpose(0, 1).to(q.dtype)


def results(attend, lengths, shared_heads=4, device="cpu", **options):
    shapes = [(sum(lengths), heads, 8) for heads in (4, shared_heads, shared_heads)]
    qkv = [noise(*shape, seed=seed).to(device).requires_grad_() for seed, shape in enumerate(shapes)]
    output = attend(*qkv, Sequences(lengths, qkv[0].device), **options)
    return [output, *torch.autograd.grad(output, qkv, noise(*output.shape).to(device))]


def assert_near(found, expected):
    """Each lies within a few steps of bfloat16, which has 8 bits."""
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-6 * max(theirs.abs().max().item(), 1))


@pytest.mark.parametrize("kernel", [True, False])
@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=1), st.sampled_from([4, 2]), st.booleans())
def test_each_sequence_attends_to_itself_alone(kernel, lengths, shared_heads, causal):
    run = partial(results, lengths=lengths, shared_heads=shared_heads, causal=causal)
    with flash_on_the_cpu() if kernel else nullcontext([None]) as calls:
        assert_near(run(attend_within), run(one_by_one))
    assert len(calls) == 1


def test_it_never_asks_for_the_kernel_that_plans_for_each_size():
    """PyTorch takes cuDNN's on an H100 where there is no window."""
    with flash_on_the_cpu() as calls:
        results(attend_within, [3, 5])
    assert (calls[0]["window_size_left"], calls[0]["window_size_right"]) == (5, 5)


def test_a_kernel_that_refuses_is_asked_once(warnings):
    with flash_on_the_cpu(RuntimeError("FlashAttention only supports Ampere GPUs or newer")) as calls:
        for lengths in ([3, 5], [2, 7, 1]):
            assert_near(results(attend_within, lengths), results(one_by_one, lengths))
    assert len(calls) == warnings().count("Ampere") == 1


def test_running_out_of_memory_is_no_refusal():
    with flash_on_the_cpu(torch.OutOfMemoryError()), pytest.raises(torch.OutOfMemoryError):
        results(attend_within, [3, 5])


@pytest.mark.cuda
@pytest.mark.parametrize(("causal", "shared_heads"), [(False, 4), (True, 2)])
def test_the_real_kernel(causal, shared_heads, warnings):
    run = partial(results, lengths=[1, 300, 300, 17, 1025], shared_heads=shared_heads, device="cuda", causal=causal)
    assert_near(run(attend_within), run(one_by_one))
    assert not warnings()
