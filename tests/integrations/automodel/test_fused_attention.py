"""NEMO_AUTOMODEL_PATCH_FAST_VISION, on AutoModel's class as its public loader builds it."""

from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import pytest
import torch

from tests.support.composite import TorchOnCpu
from tests.support.omni import assert_same_bits, framed, logits_and_gradients, noise, padded, rows

pytestmark = pytest.mark.each_release

SETTING = "NEMO_AUTOMODEL_PATCH_FAST_VISION"
FUSING_STEP = "nemo_automodel._transformers.infrastructure.enable_radio_vit_fused_attn"
BATCH = {"input_ids": rows(framed(4, 3), framed(6)), **padded((64, 64), (32, 96), (96, 64))}


@pytest.fixture
def toy_model(monkeypatch):
    from nemo_automodel_patch.tools.doctor import toy
    from tests.support.timm_tower import TimmTower

    for module in ("nemo_automodel._transformers.auto_model", toy.MODULE):
        monkeypatch.setattr(import_module(module), "torch", TorchOnCpu())
    model = toy.build(tower=TimmTower)
    model.config.architectures = ["NemotronH_Nano_Omni_Reasoning_V3"]
    return model.eval()


def loaded(like, *, loader_fuses):
    """The model that AutoModel's loader makes for the config of `like`, with its weights. 0.4's does not fuse."""
    from nemo_automodel import NeMoAutoModelForImageTextToText

    with nullcontext() if loader_fuses else mock.patch(FUSING_STEP):
        model = NeMoAutoModelForImageTextToText.from_config(
            like.config, backend=like.backend, use_liger_kernel=False, attn_implementation="sdpa"
        )
    model.load_state_dict(like.state_dict())
    return model.eval()


def fused_calls(model):
    """How often the model's tower calls PyTorch's fused attention for one image."""
    functional = torch.nn.functional
    real = functional.scaled_dot_product_attention
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=real) as fused:
        model.vision_model(noise(1, 3, 32, 32).bfloat16())
    return fused.call_count


def test_the_setting_gives_an_eager_tower_the_bits_of_a_loader_that_fuses(toy_model, monkeypatch):
    expected = loaded(toy_model, loader_fuses=True)
    assert fused_calls(expected) == 2
    assert fused_calls(loaded(toy_model, loader_fuses=False)) == 0

    monkeypatch.setenv(SETTING, "1")
    for loader_fuses in (False, True):
        model = loaded(toy_model, loader_fuses=loader_fuses)
        assert fused_calls(model) == 2
        assert_same_bits(logits_and_gradients(model, **BATCH), logits_and_gradients(expected, **BATCH))


def test_in_report_mode_the_tower_stays_eager(toy_model, report_mode, monkeypatch):
    monkeypatch.setenv(SETTING, "1")
    assert fused_calls(loaded(toy_model, loader_fuses=False)) == 0


def test_the_toy_models_tower_gives_the_loaded_ones_bits(toy_model):
    pixels = noise(1, 3, 64, 96).bfloat16()
    expected = loaded(toy_model, loader_fuses=True).vision_model(pixels).features
    assert torch.equal(toy_model.vision_model(pixels).features, expected)
