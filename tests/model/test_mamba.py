"""The chunked scan against the recurrence that defines it."""

import sys
from types import ModuleType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.composite import fresh


@settings(max_examples=25)
@given(lengths=st.lists(st.integers(1, 70), min_size=1, max_size=4), rate=st.sampled_from([0.01, 1.0, 300.0]))
def test_scan_equals_the_recurrence(lengths, rate):
    from nemo_automodel_patch.model.mamba import scan

    torch.manual_seed(0)
    total = sum(lengths)
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    x, b, c = torch.randn(total, 2, 3, 4), torch.randn(total, 2, 5), torch.randn(total, 2, 5)
    log_decay = -rate * torch.rand(total, 2, 3) ** 4
    inputs = [tensor.double().requires_grad_() for tensor in (x, log_decay, b, c)]
    x, log_decay, b, c = inputs

    expected = []
    for t in range(total):
        if t == 0 or documents[t] != documents[t - 1]:
            state = torch.zeros(2, 3, 4, 5)
        state = log_decay[t].exp()[..., None, None] * state + x[t, ..., None] * b[t, :, None, None]
        expected.append((state * c[t, :, None, None]).sum(-1))
    expected = torch.stack(expected)

    found = scan(*(tensor[None] for tensor in (*inputs, documents)))[0]
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (found, expected)))


@pytest.mark.each_release
def test_the_mixer_finds_documents_where_the_kernels_would():
    mixer, hidden = fresh().language_model.model.layers["0"].mixer, torch.randn(1, 9, 64)
    expected = torch.cat([mixer(document) for document in hidden.split(3, dim=1)], dim=1)
    bounds = torch.tensor([0, 3, 6, 9])
    for packing in (
        {"cu_seqlens": bounds},
        {"cu_seqlens": bounds * 2 // 3, "cu_seqlens_padded": bounds},
        {"seq_idx": torch.tensor([[1, 1, 1, 0, 0, 0, 1, 1, 1]])},
    ):
        torch.testing.assert_close(mixer(hidden, **packing), expected)


@pytest.mark.each_release
def test_off_the_cpu_the_kernels_run_or_nothing_does(monkeypatch):
    mixer = fresh().language_model.model.layers["0"].mixer.to("meta")
    hidden = torch.empty(1, 5, 64, device="meta")
    name = "mamba_ssm.ops.triton.ssd_combined"
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="mamba_ssm"):
        mixer(hidden)

    kernels, calls = ModuleType(name), []
    kernels.mamba_split_conv1d_scan_combined = lambda *args, seq_idx, **kwargs: calls.append(seq_idx) or hidden
    monkeypatch.setitem(sys.modules, name, kernels)
    mixer(hidden, seq_idx=(documents := torch.zeros(1, 5)))
    assert calls == [documents]
