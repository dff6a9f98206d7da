"""Configs in every spelling, and checkpoints whole and damaged."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import nemo_automodel_patch
from nemo_automodel_patch.errors import CheckpointError
from tests.support import checkpoints, reference
from tests.support.composite import fresh, gradients, load, padded, pictures, prompt, slots

pytestmark = pytest.mark.each_release

QKV = "vision_model.radio_model.model.blocks.1.attn.qkv.weight"


def from_pretrained(path, **options):
    return nemo_automodel_patch.NemotronHOmniForCausalLM.from_pretrained(path, **options)


def logits(model):
    torch.manual_seed(0)
    images = pictures((64, 96))
    return model(input_ids=prompt(slots(images))[None], **padded(images)).logits


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(reference.toy_checkpoint("super"), tmp_path / "super")


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "layers",
    [
        {"hybrid_override_pattern": "ME*EM", "mtp_hybrid_override_pattern": "*E"},
        {
            "layers_block_type": ["mamba", "moe", "attention", "moe", "mamba"],
            "mtp_layers_block_type": ["attention", "moe"],
        },
        {"layer_types": ["linear_attention", "moe", "full_attention", "moe", "linear_attention"]},
    ],
)
@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_the_released_spelling_loads_without_its_code(folder, layers, infinity):
    config = reference.toy_config("super")
    del config["llm_config"]["hybrid_override_pattern"]
    config["llm_config"] |= layers | {"time_step_limit": [0.001, infinity], "torch_dtype": "float32"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('the checkpoint code ran')")

    def as_released(tensors):
        for name in list(tensors):
            if "layer_scale" in name or "summary_idxs" in name:
                del tensors[name]
            elif name.startswith("vision_final_layernorm"):
                tensors[f"vision_projector.{name}"] = tensors.pop(name)
        tensors["vision_model.radio_model.input_conditioner.norm_mean"] = torch.ones(3, 1, 1)

    change_tensors(folder, as_released)
    assert torch.equal(logits(from_pretrained(folder)), logits(load()))


def test_the_tower_is_read_from_timm_style_arguments():
    from nemo_automodel_patch.model.config import NemotronHOmniConfig

    teachers = [{"name": name} for name in ("clip", "siglip", "dino", "sam", "sam")]
    args = {"model": "vit_large_patch16_224", "teachers": teachers, "cls_token_per_teacher": True}
    config = NemotronHOmniConfig(vision_config={"args": args | {"register_multiple": 10, "cpe_max_size": 1024}})
    tower = config.vision_config
    assert (tower.hidden_size, tower.num_hidden_layers, tower.max_img_size) == (1024, 24, 1024)
    assert (tower.num_cls_tokens, tower.num_registers) == (4, 6)
    assert config.text_config is config.llm_config is config.get_text_config()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(QKV), f"missing: {QKV}"),
        (lambda tensors: tensors.update({QKV: torch.ones(96, 31)}), rf"{QKV} is stored as \[96, 31\]"),
        (lambda tensors: tensors.update({QKV.replace(".1.", ".2."): torch.ones(96, 32)}), r"blocks\.2\.attn\.qkv"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "stray"),
        (
            lambda tensors: tensors.pop("language_model.backbone.layers.1.mixer.experts.2.up_proj.weight"),
            "experts.2.up",
        ),
        (lambda tensors: [tensors.pop(f"vision_final_layernorm.{leaf}") for leaf in ("weight", "bias")], "final_layer"),
        (
            lambda tensors: tensors["vision_model.radio_model.model.blocks.0.layer_scale1.lambda1"].mul_(2),
            "layer_scale",
        ),
    ],
)
def test_a_faulty_tensor_is_named(folder, change, message):
    change_tensors(folder, change)
    with pytest.raises(CheckpointError, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.pop("text_config"), "not a Nemotron Omni config"),
        (lambda config: config.update(ps_version="v1"), "ps_version"),
        (lambda config: config.update(downsample_ratio=0.4), "downsample_ratio"),
        (lambda config: config.update(vision_hidden_size=64), "vit_hidden_size"),
        (lambda config: config.update(tie_word_embeddings=True), "tie_word_embeddings"),
        (lambda config: config["vision_config"].update(hidden_act="relu"), "hidden_act"),
        (lambda config: config["text_config"].update(layers_block_type=["conv"]), "conv"),
        (lambda config: config["text_config"].update(hidden_size="wide"), "hidden_size"),
    ],
)
def test_an_unsupported_config_is_named(folder, change, message):
    change_config(folder, change)
    with pytest.raises(CheckpointError, match=message):
        from_pretrained(folder)


def test_what_is_not_a_checkpoint_is_refused(folder, tmp_path):
    for path, message in (
        (tmp_path, "config.json is missing"),
        (folder / "config.json", "is not a folder"),
        (str(tmp_path / "absent"), "is not a folder"),
    ):
        with pytest.raises(CheckpointError, match=message):
            from_pretrained(path)
    with pytest.raises(ValueError, match="dtype"):
        from_pretrained(folder, dtype=torch.int8)
    with pytest.raises(TypeError, match="freeze_towers"):
        from_pretrained(folder, freeze_towers=True)


def test_a_hub_name_loads_from_the_hubs_cache(folder, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "hub" / "models--someone--toy", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = from_pretrained("someone/toy")
    assert torch.equal(logits(model), logits(load()))
    with pytest.raises(CheckpointError, match="someone/else"):
        from_pretrained("someone/else")

    model.config.name_or_path = "someone/toy"  # as AutoModel's loader leaves it
    assert type(model)(model.config).mtp is None


def test_without_mtp_tensors_the_head_is_off_and_the_norm_stays(caplog):
    model = load()
    assert "has no MTP tensors" in caplog.text
    assert model.mtp is None
    assert model.vision_projector.vision_final_layernorm is not None
    assert load("nano").vision_projector.vision_final_layernorm is None


def test_the_tensors_bring_the_norm_that_the_config_leaves_out(folder, tmp_path):
    change_config(folder, lambda config: config["text_config"].update(num_nextn_predict_layers=0))
    model = from_pretrained(folder)
    assert torch.equal(logits(model), logits(load()))
    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["text_config"]["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize("kind", ["super", "nano"])
def test_what_was_loaded_is_saved_back_with_its_own_config_and_constants(tmp_path, kind):
    base = checkpoints.released_folder(tmp_path / "base", kind)
    change_config(base, lambda config: config.update(auto_map={"AutoConfig": "own.Config"}, torch_dtype="bfloat16"))
    change_config(base, lambda config: config["llm_config"].update(torch_dtype="bfloat16"))
    original = json.loads((base / "config.json").read_text())
    from_pretrained(base).save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text()) == original
    assert (
        checkpoints.bits(checkpoints.read(base)).items()
        <= checkpoints.bits(checkpoints.read(tmp_path / "saved")).items()
    )

    model = from_pretrained(base, dtype=torch.float32)
    model.config.llm_config.routed_scaling_factor = 1.5
    model.save_pretrained(tmp_path / "changed")
    original["llm_config"] |= {"torch_dtype": "float32", "routed_scaling_factor": 1.5}
    assert json.loads((tmp_path / "changed/config.json").read_text()) == original | {"torch_dtype": "float32"}

    shutil.rmtree(base)
    model.save_pretrained(tmp_path / "orphan")
    assert json.loads((tmp_path / "orphan/config.json").read_text())["model_type"] == original["model_type"]


def test_an_mtp_head_is_saved_and_loaded_whole(tmp_path):
    model = fresh()
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(from_pretrained(tmp_path / "saved").state_dict(), model.state_dict(), atol=0, rtol=0)
    assert from_pretrained(tmp_path / "saved", num_nextn_predict_layers=0).mtp is None

    (shard,) = (tmp_path / "saved").glob("*.safetensors")
    shard.rename(tmp_path / "saved" / "model.safetensors")
    (tmp_path / "saved" / "model.safetensors.index.json").unlink(missing_ok=True)
    change_tensors(tmp_path / "saved", lambda tensors: tensors.pop("language_model.mtp.layers.0.eh_proj.weight"))
    with pytest.raises(CheckpointError, match="eh_proj"):
        from_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("kind", ["super", "nano"])
def test_bfloat16_leaves_the_float32_parameters_exact(kind):
    full, half = load(kind), load(kind, dtype=torch.bfloat16)
    exact = full.state_dict()
    for name, tensor in half.state_dict().items():
        if name.endswith((".A_log", ".D", ".dt_bias", ".e_score_correction_bias", ".num_batches_tracked")):
            torch.testing.assert_close(tensor, exact[name], atol=0, rtol=0)
        else:
            torch.testing.assert_close(tensor, exact[name].bfloat16(), atol=0, rtol=0)
    output = logits(half)
    assert output.dtype == torch.bfloat16
    assert (output - logits(full)).abs().median() < 0.03
    ours, wanted = (gradients(each.vision_projector, logits(each).sum()) for each in (half, full))
    assert ours.keys() == dict(full.vision_projector.named_parameters()).keys()
    for name, gradient in wanted.items():
        assert (ours[name] - gradient).norm() < 0.1 * gradient.norm(), name


def test_saving_keeps_the_tokenizers_files_and_replaces_nothing_unasked(folder, tmp_path):
    (folder / "tokenizer.json").write_text("{}")
    model = from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "tokenizer.json").read_text() == "{}"
    assert str(tmp_path) not in (tmp_path / "saved" / "config.json").read_text()
    with pytest.raises(CheckpointError, match="already exists"):
        model.save_pretrained(folder)
    model.save_pretrained(folder, overwrite=True)
    assert torch.equal(logits(from_pretrained(folder)), logits(model))
