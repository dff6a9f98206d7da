"""A LoRA trains or the job stops, also where other code takes its layer's weight without calling the layer."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.automodel import bad_rows
from tests.support import checkpoints, composite, vision_models
from tests.support.omni import stock
from tests.support.vision_models import TOYS, batch_of, run

pytestmark = pytest.mark.each_release


def adapted(model, **chosen):
    """Returns the layers that got a LoRA, by name."""
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    apply_lora_to_linear_modules(model.train(), PeftConfig(dim=2, use_triton=False, **chosen))
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def kernel(projected, conv_weight, conv_bias, dt_bias, A, *, headdim, outproj_weight, outproj_bias=None, **others):
    """In place of `mamba_ssm`'s, which needs a GPU. Like that, it projects only if it is given a weight."""
    inner = projected[..., : len(A) * headdim].tanh()
    return inner if outproj_weight is None else F.linear(inner, outproj_weight, outproj_bias)


@pytest.fixture
def fused_kernel(monkeypatch):
    module = SimpleNamespace(mamba_split_conv1d_scan_combined=kernel)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", module)


def test_the_composites_mixer_trains_its_output_off_the_cpu(fused_kernel):
    mixer = composite.fresh().language_model.model.layers["0"].mixer
    layers = adapted(mixer, target_modules=["*_proj"])
    mixer.to("meta")(torch.empty(1, 8, 64, device="meta")).sum().backward()
    assert {name for name, layer in layers.items() if layer.lora_B.weight.grad is not None} == {"in_proj", "out_proj"}


@pytest.mark.parametrize("mode", ["enforce", "report"])
def test_automodels_own_class_computes_the_merged_model_and_stock_the_base(fused_kernel, tmp_path, mode, request):
    model = checkpoints.automodel_class(checkpoints.released_folder(tmp_path / "base", "nano"), "legacy").float()
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    layers, ids = adapted(model, target_modules=["*mixer.out_proj"]), torch.arange(40, 52)[None]
    for layer in layers.values():
        torch.nn.init.normal_(layer.lora_B.weight, std=0.01)
    with stock():
        base = model(input_ids=ids).logits
        before = {layer: layer.weight.data for layer in layers.values()}
        for layer in layers.values():
            layer.weight.data = layer.weight + layer.scale * layer.lora_B.weight @ layer.lora_A.weight
        merged = model(input_ids=ids).logits
        for layer, weight in before.items():
            layer.weight.data = weight
    assert not base.requires_grad and (merged - base).abs().max() > 1e-3

    if mode == "report":
        counted = request.getfixturevalue("report_mode")
        assert torch.equal(model(input_ids=ids).logits, base) and counted == {("repair", "forward", "dead-lora"): 1}
        return
    found = model(input_ids=ids).logits
    torch.testing.assert_close(found, merged)
    found.sum().backward()
    assert all(layer.lora_B.weight.grad.any() for layer in layers.values())


@pytest.mark.parametrize("name", TOYS)
def test_a_checked_model_stops_exactly_if_a_layer_is_used_and_its_lora_is_not(name):
    if name == "qwen2.5-omni" and pytest.importorskip("transformers").__version__.startswith("5.18"):
        pytest.skip("with this transformers, AutoModel's own forward fails on any image")
    model, batch = vision_models.build(name), batch_of(name, [(16, 16)])
    layers = adapted(model, match_all_linear=True, use_memory_efficient_lora=False)
    for layer in layers.values():
        layer.weight.requires_grad_()
    with stock():
        run(model, batch).sum().backward()
    dead = [key for key, layer in layers.items() if layer.weight.grad is not None and layer.lora_B.weight.grad is None]
    assert bool(dead) == (name == "gemma4-moe")
    if not dead:
        run(model, batch)
        return
    with torch.no_grad():
        run(model, batch)
    with pytest.raises(UnsupportedUpstreamError, match=rf'first on `{dead[0]}`(.|\n)*add "\*moe.gate.proj"'):
        run(model, batch)
    model = vision_models.build(name)
    assert adapted(model, exclude_modules=["*moe.gate.proj"]).keys() == layers.keys() - set(dead)
    run(model, batch)


def test_a_lora_on_the_head_stops_a_recipe_whose_loss_takes_the_heads_weight():
    from nemo_automodel.components.loss.linear_ce import FusedLinearCrossEntropy
    from nemo_automodel.components.loss.masked_ce import MaskedCrossEntropy

    class Recipe(SimpleNamespace):
        def load_checkpoint(self):
            pass

    def set_up(loss, **chosen):
        model = composite.fresh()
        adapted(model, **chosen)
        Recipe(model_parts=[model], processor=None, loss_fn=loss).load_checkpoint()

    bad_rows.install(SimpleNamespace(BaseRecipe=Recipe), Edits())
    set_up(MaskedCrossEntropy(), match_all_linear=True)
    set_up(FusedLinearCrossEntropy(), exclude_modules=["*lm_head"])
    with pytest.raises(UnsupportedUpstreamError, match=r"`language_model.lm_head`: FusedLinearCrossEntropy takes"):
        set_up(FusedLinearCrossEntropy(), match_all_linear=True)
