"""What Prime-RL's trainer writes. The names here were taken from its runs, and from its code for its own Omni class."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed import checkpoint as dcp

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint
from tests.support import checkpoints
from tests.support.checkpoints import bits, read

LAYERS = "language_model.backbone.layers."
# Its own class's name for a module in a broadcast, and the released one.
MODULES = {
    "0.mamba.in_proj": "0.mixer.in_proj",
    "2.mixer.q_proj": "2.mixer.q_proj",
    "1.mixer.shared_expert.up_proj": "1.mixer.shared_experts.up_proj",
    **{f"1.mixer.experts.{n}.down_proj": f"1.mixer.experts.{n}.down_proj" for n in range(4)},
}


@pytest.fixture
def base(tmp_path):
    checkpoints.released_folder(tmp_path / "base")
    return tmp_path / "base"


def broadcast(folder, base, *, own_class=True, **options):
    """Writes a LoRA of rank 2 and scale 4. Returns each weight's update."""
    weights, tensors, updates = read(base), {}, {}
    for own, released in MODULES.items():
        rows, columns = weights[f"{LAYERS}{released}.weight"].shape
        module = f"model.language_model.layers.{own}" if own_class else LAYERS + released
        down, up = torch.randn(2, columns), torch.randn(rows, 2)
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        updates[f"{LAYERS}{released}.weight"] = 4 * up @ down
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 8.0, "bias": "none"}
    config["target_modules"] = ["experts", "in_proj", "q_proj", "up_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    (folder / "STABLE").touch()
    return updates


@pytest.mark.parametrize("own_class", [True, False], ids=["its class", "our class"])
def test_a_broadcast_lora_converts_and_merges(base, tmp_path, own_class):
    updates = broadcast(tmp_path / "step_1", base, own_class=own_class)
    convert_checkpoint(tmp_path / "step_1", tmp_path / "hf", "hf", verify=True)
    modules = sorted(LAYERS + name for name in MODULES.values())
    assert read(tmp_path / "hf").keys() == {f"base_model.model.{m}.lora_{ab}.weight" for m in modules for ab in "AB"}
    assert json.loads((tmp_path / "hf/adapter_config.json").read_text())["target_modules"] == modules

    convert_checkpoint(tmp_path / "step_1", tmp_path / "merged", "hf", merge=True, rounding="nearest")
    expected = {name: each + updates[name].to(each) if name in updates else each for name, each in read(base).items()}
    torch.testing.assert_close(read(tmp_path / "merged"), expected, atol=0.13, rtol=0.02)


def test_the_weights_of_a_lora_run_stand_for_their_lora(base, tmp_path):
    checkpoints.released_folder(step := tmp_path / "step_1")
    broadcast(step / "lora_adapters", base)
    convert_checkpoint(step, tmp_path / "out", "hf")
    assert all(".lora_" in name for name in read(tmp_path / "out"))


def test_a_merge_does_not_lose_what_was_trained_in_full(base, tmp_path):
    broadcast(tmp_path / "step_1", base, modules_to_save=["lm_head"])
    with pytest.raises(CheckpointError, match=r"also trained \['lm_head'\] in full"):
        convert_checkpoint(tmp_path / "step_1", tmp_path / "merged", "hf", merge=True)


def held_by_our_class(tensors):
    renames = [
        ("language_model.backbone.embeddings", "model.language_model.embed_tokens"),
        ("language_model.backbone.norm_f", "model.language_model.norm"),
        ("language_model.backbone", "model.language_model"),
        ("language_model.lm_head", "lm_head"),
        *((f"{n}.mixer.", f"{n}.{kind}.") for n, kind in enumerate(["mamba", "mlp", "self_attn", "mlp", "mamba"])),
        (".gate.weight", ".router.gate"),
        (".gate.e_score", ".router.e_score"),
        ("shared_experts", "shared_expert"),
        ("vision_", "model.vision_"),
        *((f"mlp1.{n}", f"model.vision_projector.{name}") for n, name in ((0, "norm"), (1, "linear1"), (3, "linear2"))),
    ]
    held = {}
    for name, tensor in tensors.items():
        if not any(part in name for part in (".mtp.", ".experts.", "input_conditioner", "summary_idxs")):
            for old, new in renames:
                name = name.replace(old, new, 1)
            held[name] = tensor
    for layer in (1, 3):
        for own, released in (("w1", "up_proj"), ("w2", "down_proj")):
            experts = [tensors[f"{LAYERS}{layer}.mixer.experts.{n}.{released}.weight"] for n in range(4)]
            held[f"model.language_model.layers.{layer}.mlp.experts.{own}"] = torch.stack(experts)
        held[f"model.language_model.layers.{layer}.mlp.experts.w3"] = torch.empty(0)
    return held


def test_the_state_for_resuming_converts_without_its_optimiser(base, tmp_path):
    state = {"model": held_by_our_class(read(base)), "optimizers": {"exp_avg": torch.ones(3)}, "progress": {"step": 4}}
    dcp.save({"app": state}, checkpoint_id=tmp_path / "step_4/trainer")
    convert_checkpoint(tmp_path / "step_4", tmp_path / "out", "hf", base=base, verify=True)
    assert bits(read(tmp_path / "out")) == bits(read(base))

    state["model"]["model.language_model.layers.2.self_attn.q_proj.lora_A.0"] = torch.ones(2, 64)
    dcp.save({"app": state}, checkpoint_id=tmp_path / "step_5/trainer")
    with pytest.raises(CheckpointError, match="resuming a LoRA run"):
        convert_checkpoint(tmp_path / "step_5", tmp_path / "other", "hf", base=base)
