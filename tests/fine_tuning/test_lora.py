"""LoRAs as AutoModel's real checkpointer saves them, in real PEFT and in AutoModel again."""

import json

import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint
from tests.support import checkpoints, reference
from tests.support.checkpoints import bits, composite, read

pytestmark = [pytest.mark.each_release, pytest.mark.usefixtures("one_rank")]
LANGUAGE = ["*mixer.*_proj", "*.experts"]


def adapted(model, modules):
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    settings = PeftConfig(target_modules=modules, dim=2, alpha=6)
    apply_lora_to_linear_modules(model, settings)
    torch.manual_seed(0)
    return settings, {name: p.data.normal_(std=0.1) for name, p in model.named_parameters() if "lora_" in name}


def save(model, settings, step):
    keeper = checkpoints.checkpointer(step, is_peft=True)
    keeper.save_model(model, str(step), peft_config=settings)
    return keeper


def names_in(step):
    weights = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in read(step / "model")}
    return weights, set(json.loads((step / "model/adapter_config.json").read_text())["target_modules"])


def own_class(kind, folder):
    return checkpoints.automodel_class(checkpoints.released_folder(folder / "released", kind), "legacy")


@pytest.mark.parametrize("kind", ["super", "nano"])
@pytest.mark.parametrize("own", [False, True], ids=["composite", "own class"])
def test_a_lora_has_the_checkpoints_names_resumes_and_gives_equal_logits_in_peft(tmp_path, kind, own):
    base, modules = reference.toy_checkpoint(kind), [*LANGUAGE, "*projector.linear*", "*attn.qkv", "*attn.proj"]
    model, runnable = own_class(kind, tmp_path) if own else composite(base), composite(base)
    settings, trained = adapted(model, modules)
    expected, keeper = bits(trained), save(model, settings, tmp_path / "step")
    in_weights, in_config = names_in(tmp_path / "step")
    assert in_weights == in_config
    assert {f"{module}.weight" for module in in_weights} <= checkpoints.as_released(kind).keys()
    assert any(".experts.3.up_proj" in module for module in in_weights)

    adapted(runnable, modules)  # the own class's tower cannot run here, so the composite computes with its LoRAs
    runnable.load_state_dict({name: tensor.float() for name, tensor in trained.items()}, strict=False)
    convert_checkpoint(tmp_path / "step", tmp_path / "adapter", "transformers", verify=True)
    logits = checkpoints.transformers_logits(base, adapter=tmp_path / "adapter")
    torch.testing.assert_close(logits, runnable(**checkpoints.probe()[1]).logits, atol=1e-4, rtol=0)

    for tensor in trained.values():
        tensor.zero_()
    keeper.load_model(model, str(tmp_path / "step/model"))
    assert bits({name: p for name, p in model.named_parameters() if "lora_" in name}) == expected


def test_stocks_own_saves_have_other_names_and_still_resume_and_convert(tmp_path):
    if checkpoints.knows_split_towers():
        pytest.skip("0.7 gets the names right")
    model = own_class("nano", tmp_path)
    settings, trained = adapted(model, LANGUAGE)
    expected = bits(trained)
    nemo_automodel_patch.revert()
    try:
        keeper = save(model, settings, tmp_path / "stock")
    finally:
        nemo_automodel_patch.apply()
    assert (
        not {f"{name}.weight" for name in names_in(tmp_path / "stock")[0]}
        & read(reference.toy_checkpoint("nano")).keys()
    )
    for tensor in trained.values():
        tensor.zero_()
    keeper.load_model(model, str(tmp_path / "stock/model"))
    assert bits({name: p for name, p in model.named_parameters() if "lora_" in name}) == expected

    save(model, settings, tmp_path / "ours")
    convert_checkpoint(tmp_path / "stock", tmp_path / "converted/model", "hf")
    assert bits(read(tmp_path / "converted/model")) == bits(read(tmp_path / "ours/model"))
    assert names_in(tmp_path / "converted") == names_in(tmp_path / "ours")


def test_a_whole_model_is_not_converted_to_transformers_names(tmp_path):
    with pytest.raises(CheckpointError, match="only a LoRA"):
        convert_checkpoint(reference.toy_checkpoint("super"), tmp_path / "out", "transformers")
