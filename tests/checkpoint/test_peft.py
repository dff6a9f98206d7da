"""LoRAs that real PEFT made on transformers' class, and others whose names are not the checkpoint's."""

import json

import pytest
import torch

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint, convert_state_dict
from tests.support import checkpoints, reference
from tests.support.checkpoints import LAYERS, VIT, bits, read

STACKS = ["experts.up_proj", "experts.down_proj"]
ATTENTION = r"language_model.*\.[qv]_proj"
RECIPES = {
    "both stacks": {"target_modules": ATTENTION, "target_parameters": STACKS},
    "the first stack": {"target_modules": ATTENTION, "target_parameters": STACKS[:1]},
    "the second stack": {"target_modules": ATTENTION, "target_parameters": STACKS[1:], "use_rslora": True},
    "q and v of every encoder": {"target_modules": ["q_proj", "v_proj"]},
    "the projectors": {"target_modules": ["linear_1", "linear_2", "fc1", "o_proj", "in_proj"]},
    "ranks of their own": {
        "target_modules": ATTENTION,
        "target_parameters": STACKS,
        "rank_pattern": {"experts.up_proj": 1, "v_proj": 3},
        "alpha_pattern": {"q_proj": 9},
    },
    "modules in full": {"target_modules": ["lm_head", "in_proj"], "modules_to_save": ["multi_modal_projector"]},
}


def trained_by_peft(kind, folder, recipe):
    """Saves the adapter, and returns its model's logits."""
    from peft import LoraConfig, get_peft_model
    from transformers import NemotronH_Omni_Reasoning_V3

    torch.manual_seed(0)
    model = NemotronH_Omni_Reasoning_V3.from_pretrained(reference.toy_checkpoint(kind), dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=4, **RECIPES[recipe])).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
        model.save_pretrained(folder)
        return model(**checkpoints.probe()[0], use_cache=False).logits


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ["super", "nano"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_merges_into_the_base_that_it_names_and_gives_pefts_logits(tmp_path, kind, recipe):
    expected = trained_by_peft(kind, tmp_path / "lora", recipe)
    report = convert_checkpoint(tmp_path / "lora", tmp_path / "merged", "hf", merge=True, verify=True)
    assert report.base == reference.toy_checkpoint(kind)
    torch.testing.assert_close(checkpoints.transformers_logits(tmp_path / "merged"), expected, atol=1e-4, rtol=0)


def test_it_converts_to_the_checkpoints_names_and_back(tmp_path):
    expected = trained_by_peft("super", tmp_path / "lora", "both stacks")
    convert_checkpoint(tmp_path / "lora", tmp_path / "hf", "hf", verify=True)
    options = json.loads((tmp_path / "hf/adapter_config.json").read_text())
    assert f"{LAYERS}.1.mixer.experts.3.up_proj" in options["target_modules"] and "target_parameters" not in options
    for source in ("hf", "lora"):
        convert_checkpoint(tmp_path / source, back := tmp_path / f"{source}-back", "transformers", verify=True)
        assert bits(read(back)) == bits(read(tmp_path / "lora"))
        assert torch.equal(checkpoints.transformers_logits(reference.toy_checkpoint("super"), adapter=back), expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("recipe", ["ranks of their own", "modules in full"])
def test_what_new_names_would_change_is_only_merged(tmp_path, recipe):
    trained_by_peft("super", tmp_path / "lora", recipe)
    with pytest.raises(CheckpointError, match="Fix: add --merge"):
        convert_checkpoint(tmp_path / "lora", tmp_path / "hf", "hf")


def random_lora(base, modules):
    weights, noise, factors = read(base), torch.Generator().manual_seed(0), {}
    for module in modules:
        outputs, inputs = weights[f"{module}.weight"].shape
        factors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(2, inputs, generator=noise)
        factors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(outputs, 2, generator=noise)
    return factors


def merged(adapter, base):
    convert_checkpoint(adapter, out := adapter.with_suffix(".merged"), "hf", base=base, merge=True)
    return bits(read(out))


def test_our_own_output_for_peft_merges_with_what_was_set_aside(tmp_path):
    base = checkpoints.released_folder(tmp_path / "base")
    modules = [f"{LAYERS}.1.mixer.experts.{expert}.down_proj" for expert in range(4)]
    modules += ["language_model.mtp.layers.0.mixer.q_proj", f"{VIT}.blocks.0.attn.qkv", "mlp1.1"]
    adapter = checkpoints.write_adapter(tmp_path / "lora", random_lora(base, modules), r=2, lora_alpha=2)
    assert convert_checkpoint(adapter, tmp_path / "for-peft", "transformers").set_aside
    assert merged(tmp_path / "for-peft", base) == merged(adapter, base)


@pytest.mark.parametrize("tower", ["remote", "transformers"])
def test_automodels_mix_of_hf_names_and_the_towers_own_is_read(tmp_path, tower):
    base = checkpoints.released_folder(tmp_path / "base")
    others = random_lora(base, [f"{LAYERS}.2.mixer.q_proj", "mlp1.1"])
    fused = random_lora(base, [f"{VIT}.blocks.0.attn.qkv", f"{VIT}.blocks.1.mlp.fc1"])
    apart = {name: each.clone() for name, each in convert_state_dict(fused, f"automodel:{tower}")[0].items()}
    plain = checkpoints.write_adapter(tmp_path / "plain", others | fused, r=2, lora_alpha=2)
    mixed = checkpoints.write_adapter(tmp_path / "mixed", others | apart, r=2, lora_alpha=2)
    assert merged(mixed, base) == merged(plain, base)
