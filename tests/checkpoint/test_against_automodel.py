"""The `automodel` layout, against the real class and adapter of the installed release."""

import json

import pytest
import torch

from nemo_automodel_patch.checkpoint import convert_checkpoint, convert_state_dict
from tests.support import checkpoints
from tests.support.checkpoints import bits, read

pytestmark = pytest.mark.each_release


@pytest.mark.parametrize(
    ("kind", "tower"), [("nano", "legacy"), ("super", "legacy"), ("super", "remote"), ("super", "transformers")]
)
def test_output_loads_strictly_and_equals_what_the_adapter_gives(tmp_path, kind, tower):
    if tower != "legacy" and not checkpoints.knows_split_towers():
        pytest.skip("this release knows only the legacy tower")
    tensors, config = checkpoints.as_released(kind), checkpoints.reference.toy_config(kind)
    if not checkpoints.knows_split_towers():  # nor has it Super's final norm, which is why the composite exists
        tensors = {name: tensor for name, tensor in tensors.items() if "vision_final_layernorm" not in name}
        config["architectures"] = ["NemotronH_Super_Omni_Reasoning_V3"]  # the Super that has none
    if tower == "transformers":
        config["vision_config"]["model_type"] = "radio"
    source = checkpoints.write(tmp_path / "hf", tensors, config)
    if tower == "remote":
        (source / "modeling_radio.py").write_text(checkpoints.REMOTE_TOWER)

    convert_checkpoint(source, tmp_path / "out", "automodel")

    ours, model = read(tmp_path / "out"), checkpoints.automodel_class(source, tower)
    model.load_state_dict(ours, strict=True)
    theirs = model.state_dict_adapter.from_hf(read(source))
    assert bits(ours) == bits({name: theirs[name] for name in model.state_dict()})
    exported = model.state_dict_adapter.to_hf(dict(ours))
    assert bits(exported) == bits(convert_state_dict(ours, "hf")[0])


def test_every_tensor_that_the_adapter_passes_through_is_understood(tmp_path):
    source = checkpoints.released_folder(tmp_path / "hf", "nano")
    theirs = checkpoints.automodel_class(source, "legacy").state_dict_adapter.from_hf(read(source))
    assert bits(convert_state_dict(theirs, "hf")[0]) == bits(read(source))


def test_the_composite_setting_chooses_the_composites_names(tmp_path, monkeypatch):
    source = checkpoints.released_folder(tmp_path / "hf")
    (source / "modeling_radio.py").write_text("raise SystemExit('checkpoint code must not run')")
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_COMPOSITE", "1")
    convert_checkpoint(source, tmp_path / "out", "automodel")
    checkpoints.composite(source).load_state_dict(read(tmp_path / "out"), strict=True)


def test_an_adapter_that_automodel_saved_converts_to_what_its_model_holds(tmp_path):
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    source = checkpoints.released_folder(tmp_path / "hf", "nano")
    model = checkpoints.automodel_class(source, "legacy")
    apply_lora_to_linear_modules(model, PeftConfig(target_modules=["*mixer.q_proj", "*.experts"], dim=2))
    held = {f"base_model.model.{n}": torch.randn_like(t) for n, t in model.state_dict().items() if "lora_" in n}
    assert any("lora_down_A" in name for name in held)
    saved = model.state_dict_adapter.to_hf(dict(held), v4_compatible=True)
    if not any("backbone" in name for name in saved):
        # Before 0.7 it misses the prefix, and leaves every name as the model has it.
        assert saved.keys() == held.keys()
    else:
        assert bits(convert_state_dict(held, "hf")[0]) == bits(saved)
    folder = checkpoints.write(tmp_path / "lora", saved)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2}))
    convert_checkpoint(folder, tmp_path / "out", "automodel")
    assert bits(read(tmp_path / "out")) == bits(held)
