"""The fast path against each tower's own `forward`, alone and inside AutoModel's class."""

import copy
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from nemo_automodel_patch.integrations.automodel.fast_tower import fast_encoder
from tests.support.composite import TorchOnCpu, assert_same_gradients, gradients
from tests.support.omni import assert_same_bits, framed, logits_and_gradients, noise, padded, rows, stock, tiles
from tests.support.towers import KINDS, SIZES, attention_calls, fused_calls, tower_of, trained_tower
from tests.support.vllm_images import photo

pytestmark = pytest.mark.each_release

SETTING = "NEMO_AUTOMODEL_PATCH_FAST_VISION"
FUSING_STEP = "nemo_automodel._transformers.infrastructure.enable_radio_vit_fused_attn"


def images(dtype=torch.float32, sizes=SIZES):
    return [noise(3, *size, seed=seed).to(dtype) for seed, size in enumerate(sizes)]


def one_by_one(tower, pictures):
    return [tower(picture[None]).features[0] for picture in pictures]


def results(tower, encode):
    features = torch.cat(list(encode(images(next(tower.parameters()).dtype))))
    return {"features": features.detach()} | gradients(tower, (features * noise(*features.shape)).sum())


def blocks_of(tower):
    return tower.radio_model.model.blocks if hasattr(tower, "radio_model") else tower.encoder.layer


def wrap_blocks(tower):
    apply_activation_checkpointing(tower, check_fn=set(blocks_of(tower)).__contains__)


def wrap_parts(tower):
    parts = {part for block in blocks_of(tower) for part in block.children()}
    apply_activation_checkpointing(tower, check_fn=parts.__contains__)


def own_checkpointing(tower):
    if hasattr(tower, "radio_model"):
        tower.radio_model.model.grad_checkpointing = True
    else:
        tower.gradient_checkpointing_enable({"use_reentrant": False})
        tower.train()  # its switch does nothing otherwise


def peft_lora(tower):
    peft = pytest.importorskip("peft")
    targets = [name for name, module in tower.named_modules() if isinstance(module, nn.Linear) and "video" not in name]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), tower)


def automodels_lora(tower):
    lora = pytest.importorskip("nemo_automodel.components._peft.lora", exc_type=ImportError)
    for layer in [module for module in blocks_of(tower).modules() if isinstance(module, nn.Linear)]:
        nn.init.normal_(lora.patch_linear_module(layer, dim=2, use_triton=False).lora_B.weight, std=0.1)


def as_built(tower):
    pass


@pytest.mark.parametrize("change", [as_built, wrap_blocks, wrap_parts, own_checkpointing, peft_lora, automodels_lora])
@pytest.mark.parametrize("kind", KINDS)
def test_features_and_gradients_are_the_towers_own(kind, change, warnings):
    tower = tower_of(kind)
    change(tower)
    tower.double()  # the key's bias has no true gradient, so in float32 two machines' rounding would be compared
    names, expected = list(tower.state_dict()), results(tower, partial(one_by_one, tower))
    assert_same_gradients(results(tower, fast_encoder(tower)), expected)
    assert list(tower.state_dict()) == names and not warnings()
    assert_same_bits(results(tower, partial(one_by_one, tower)), expected)


@pytest.mark.parametrize("change", [wrap_blocks, own_checkpointing])
@pytest.mark.parametrize("kind", KINDS)
def test_checkpointing_still_recomputes(kind, change):
    tower = tower_of(kind)
    change(tower)
    with attention_calls() as calls:
        features = fast_encoder(tower)(images(sizes=SIZES[:1]))
        forward = len(calls)
        features[0].sum().backward()
    assert len(calls) == 2 * forward == 2 * len(blocks_of(tower))


def test_in_bfloat16_a_trained_tower_is_as_near_to_float32_as_stock_and_nearer_than_with_eager_attention():
    """Trained weights attend unevenly, so they show a change of attention's rounding that random ones hide."""
    tower, eager_tower = trained_tower().bfloat16(), trained_tower(attn_implementation="eager").bfloat16()
    picture = torch.from_numpy(np.array(photo(224, 336))).permute(2, 0, 1)
    pictures = [(picture / 64 - 2).bfloat16()]
    exact = one_by_one(copy.deepcopy(tower).float(), [pictures[0].float()])[0]
    encoders = fast_encoder(tower), partial(one_by_one, tower), partial(one_by_one, eager_tower)
    fast, fused, eager = (float((encode(pictures)[0] - exact).norm()) for encode in encoders)
    assert fast == pytest.approx(fused, rel=0.2)  # not equality: a kernel may sum in another order for another layout
    assert 0 < fast < eager


@pytest.mark.parametrize("kind", KINDS)
def test_the_towers_that_stand_for_stock_have_fused_attention(kind):
    assert fused_calls(tower_of(kind, layers=3)) == 3


class TestAutoModelsLoader:
    @pytest.fixture
    def toy_model(self, monkeypatch):
        from nemo_automodel_patch.tools.doctor import timm_tower, toy

        for module in ("nemo_automodel._transformers.auto_model", toy.MODULE):
            monkeypatch.setattr(import_module(module), "torch", TorchOnCpu())
        model = toy.build(tower=timm_tower.TimmTower)
        model.config.architectures = ["NemotronH_Nano_Omni_Reasoning_V3"]
        return model.eval()

    def loaded_tower(self, like):
        """The tower that AutoModel's public loader makes for the config of the model `like`, with its weights."""
        from nemo_automodel import NeMoAutoModelForImageTextToText

        with stock():
            model = NeMoAutoModelForImageTextToText.from_config(
                like.config, backend=like.backend, use_liger_kernel=False, attn_implementation="sdpa"
            )
        model.vision_model.load_state_dict(like.vision_model.state_dict())
        return model.vision_model.eval()

    def test_attention_is_fused_because_of_one_step_of_the_loader(self, toy_model):
        assert fused_calls(self.loaded_tower(toy_model)) == 2
        with mock.patch(FUSING_STEP):
            assert fused_calls(self.loaded_tower(toy_model)) == 0

    def test_the_toy_models_tower_gives_the_loaded_ones_bits(self, toy_model):
        towers = toy_model.vision_model, self.loaded_tower(toy_model)
        assert_same_bits(*(results(tower, partial(one_by_one, tower)) for tower in towers))

    @pytest.mark.parametrize("loader", [nullcontext, partial(mock.patch, FUSING_STEP)], ids=["whole", "as before 0.5"])
    def test_the_fast_path_takes_the_loaded_tower(self, toy_model, loader, warnings):
        with loader():
            tower = self.loaded_tower(toy_model).double()
        assert_same_gradients(results(tower, fast_encoder(tower)), results(tower, partial(one_by_one, tower)))
        assert not warnings()


@pytest.mark.parametrize("kind", KINDS)
def test_without_gradients_it_holds_one_images_activations_at_a_time(kind):
    tower = tower_of(kind)
    with torch.no_grad(), attention_calls() as calls:
        torch.testing.assert_close(list(fast_encoder(tower)(images())), one_by_one(tower, images()))
    assert {len(lengths) for lengths in calls} == {1}


def test_a_copy_runs_its_own_weights():
    tower = tower_of("timm")
    fast_encoder(tower)
    other = copy.deepcopy(tower)
    nn.init.zeros_(blocks_of(other)[0].attn.proj.weight)
    torch.testing.assert_close(fast_encoder(other)(images()), one_by_one(other, images()))


STRANGE = {
    "a `gate`": lambda vit: setattr(vit.blocks[1].attn, "gate", nn.Identity()),
    "of the class ResPostBlock": lambda vit: setattr(
        vit.blocks[1], "__class__", type("ResPostBlock", (nn.Module,), {})
    ),
    "replaced a `forward`": lambda vit: setattr(vit.blocks[0].attn, "forward", lambda tokens, **_: tokens),
    "a hook or an FSDP unit": lambda vit: vit.blocks.register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("words", STRANGE)
def test_a_tower_that_may_compute_something_else_is_left_alone(words, warnings):
    tower = tower_of("timm")
    STRANGE[words](tower.radio_model.model)
    assert fast_encoder(tower) is None and "forward" not in vars(tower)
    assert words in warnings()


INPUTS = {
    "sizes": {"input_ids": rows(framed(4, 3), framed(6)), **padded((64, 64), (32, 96), (96, 64))},
    "tiles": {"input_ids": rows(framed(8)), **tiles(1, 0, 1)},
    "video": {"input_ids": rows(framed(4, 4)), "pixel_values_videos": noise(3, 3, 64, 64)},
}


class TestInAutoModel:
    @pytest.fixture(params=["timm", "transformers"])
    def model(self, request, monkeypatch):
        from nemo_automodel_patch.tools.doctor import timm_tower, toy

        monkeypatch.setenv(SETTING, "1")
        if request.param == "timm":
            return toy.build(tower=timm_tower.TimmTower)
        return toy.build(tower=pytest.importorskip("transformers.models.radio").RadioModel)

    @pytest.mark.parametrize("inputs", INPUTS)
    def test_only_the_last_bits_change(self, model, inputs, warnings):
        found = logits_and_gradients(model, **INPUTS[inputs])
        with stock():
            expected = logits_and_gradients(model, **INPUTS[inputs])
        assert found.keys() == expected.keys() and not warnings()
        for name in expected.keys() - {name for name in expected if name.endswith("k_proj.bias")}:  # those are 0
            assert (found[name] - expected[name]).float().norm() < 0.05 * expected[name].float().norm(), name

    def test_switched_off_again_the_bits_are_stocks(self, model, monkeypatch):
        model(**INPUTS["sizes"])
        monkeypatch.delenv(SETTING)
        found = logits_and_gradients(model, **INPUTS["sizes"])
        with stock():
            assert_same_bits(found, logits_and_gradients(model, **INPUTS["sizes"]))

    def test_with_the_cache_only_new_images_pass(self, model, monkeypatch, warnings):
        monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB", "1")
        model.vision_model.requires_grad_(False)
        first = {"input_ids": rows(framed(4)), "imgs_sizes": [(64, 64)]}
        first["pixel_values"] = INPUTS["sizes"]["pixel_values"][:1]
        prefix = model.vision_model.config.num_cls_tokens + model.vision_model.config.num_registers
        with attention_calls() as calls:
            found = [model(**inputs).logits for inputs in (first, INPUTS["sizes"], INPUTS["sizes"])]
        assert calls == [[prefix + 16]] * 2 + [[prefix + 12], [prefix + 24]] * 2
        assert torch.equal(found[1], found[2]) and not warnings()


def test_an_unknown_tower_gives_stocks_bits_and_one_warning(omni, warnings):
    with mock.patch.dict("os.environ", {SETTING: "1"}):
        omni(**INPUTS["sizes"])
        found = logits_and_gradients(omni, **INPUTS["sizes"])
    with stock():
        assert_same_bits(found, logits_and_gradients(omni, **INPUTS["sizes"]))
    assert warnings().count("runs as on stock") == 1
