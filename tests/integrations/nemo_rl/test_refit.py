"""The composite through the real NeMo-RL's weight refit."""

import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import nemo_automodel_patch
from tests.support import nemo_rl_job as job
from tests.support.reference import toy_checkpoint

pytestmark = pytest.mark.skipif(not job.REAL, reason="needs the real NeMo-RL")


def test_a_refit_sends_the_towers_q_k_and_v_fused(monkeypatch):
    for name in ("setup", "checkpoint"):  # the refit uses neither, and they accept one AutoModel commit only
        monkeypatch.setitem(sys.modules, f"nemo_rl.models.automodel.{name}", mock.MagicMock())
    worker = job.rl("models.policy.workers.dtensor_policy_worker_v2")
    model = nemo_automodel_patch.NemotronHOmniForCausalLM.from_pretrained(toy_checkpoint("super"))

    sent = dict(worker.dtensor_params_generator(model, torch.float32))
    stored = load_file(toy_checkpoint("super") / "model.safetensors")
    fused = [name for name in stored if name.endswith("attn.qkv.weight")]
    assert fused and all(torch.equal(sent[name], stored[name]) for name in fused)
