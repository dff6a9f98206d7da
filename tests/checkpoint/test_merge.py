"""`convert --merge`, against PEFT's own merge."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint, write
from nemo_automodel_patch.cli.main import main
from tests.fine_tuning.test_lora import LANGUAGE, adapted, save
from tests.support import checkpoints, reference
from tests.support.checkpoints import bits, read

pytestmark = pytest.mark.usefixtures("one_rank")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def adapter(tmp_path):
    """As AutoModel's checkpointer saves it, on the language model, its experts, the tower and the projector."""
    model = checkpoints.composite(reference.toy_checkpoint("super"))
    settings, _ = adapted(model, [*LANGUAGE, "*projector.linear*", "*attn.qkv", "*attn.proj", "*mlp.fc1"])
    save(model, settings, tmp_path / "step")
    return tmp_path / "step/model"


def change(adapter, **options):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | options))


def by_peft(base, adapter, dtype):
    """PEFT's merge over plain linear layers that hold the base's weights under their own names."""
    from peft import PeftModel

    weights, model = read(base), torch.nn.Module()
    for name in (name for name, weight in weights.items() if weight.dim() == 2 and name.endswith(".weight")):
        *path, leaf, _ = name.split(".")
        parent = model
        for part in path:
            parent = getattr(parent, part, None) or parent.add_module(part, torch.nn.Module()) or getattr(parent, part)
        parent.add_module(leaf, torch.nn.Linear(*weights[name].shape[::-1], bias=False, dtype=dtype))
    model.load_state_dict(weights, strict=False)
    change(adapter, task_type=None)
    return weights | PeftModel.from_pretrained(model, adapter).merge_and_unload().state_dict()


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_equals_pefts_merge_and_other_tensors_keep_their_bytes(adapter, tmp_path, dtype, rslora):
    base = shutil.copytree(reference.toy_checkpoint("super"), tmp_path / "base")
    save_file(
        {name: each.to(dtype) if each.dim() == 2 else each for name, each in read(base).items()},
        base / "model.safetensors",
    )
    config = (base / "config.json").read_text().replace('"dtype": "float32"', f'"dtype": "{str(dtype)[6:]}"')
    (base / "config.json").write_text(config)
    change(adapter, use_rslora=rslora)
    with mock.patch.object(write, "_CHUNK_BYTES", 1000):  # which cuts rows in two
        words = [adapter, tmp_path / "merged", "--to", "hf", "--base", base, "--merge", "--verify"]
        assert main(["convert", *map(str, words)]) == 0
    found, before, expected = read(tmp_path / "merged"), read(base), by_peft(base, adapter, dtype)
    adapted_ = {name.removeprefix("base_model.model.").partition(".lora_")[0] + ".weight" for name in read(adapter)}
    assert {name for name in before if bits(found)[name] != bits(before)[name]} == adapted_
    assert any(".experts." in name for name in adapted_) and any("attn.qkv" in name for name in adapted_)
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if dtype == torch.bfloat16 else 1e-7)
    assert (tmp_path / "merged/config.json").read_bytes() == (base / "config.json").read_bytes()


def test_transformers_gives_the_merged_folder_the_logits_that_peft_gives_the_adapter(adapter, tmp_path):
    base = reference.toy_checkpoint("super")
    convert_checkpoint(adapter, tmp_path / "for-peft", "transformers")
    convert_checkpoint(adapter, tmp_path / "split", "automodel:remote")  # stacked experts, and q, k and v apart
    for number, source in enumerate((adapter, tmp_path / "split")):
        convert_checkpoint(source, merged := tmp_path / f"merged-{number}", "hf", base=base, merge=True)
        expected = checkpoints.transformers_logits(base, adapter=tmp_path / "for-peft")
        torch.testing.assert_close(checkpoints.transformers_logits(merged), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_bias": True}, {"bias": "all"}, {"init_lora_weights": "pissa"}, {"new": 1}],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_is_not_implemented_is_refused(adapter, tmp_path, options):
    change(adapter, **options)
    with pytest.raises(CheckpointError, match=f"does not implement:\n  {next(iter(options))} ="):
        convert_checkpoint(adapter, tmp_path / "merged", "hf", base=reference.toy_checkpoint("super"), merge=True)


@pytest.mark.parametrize("fault", ["no base", "another base", "another rank", "half a pair", "a NaN", "no adapter"])
def test_what_cannot_be_merged_is_named_and_nothing_is_written(adapter, tmp_path, fault):
    base, tensors = (
        reference.toy_checkpoint("nano" if fault == "another base" else "super"),
        load_file(adapter / WEIGHTS),
    )
    first = next(name for name in tensors if "o_proj" in name)
    tensors[first] *= torch.nan if fault == "a NaN" else 1
    save_file(
        {name: each for name, each in tensors.items() if (name, fault) != (first, "half a pair")}, adapter / WEIGHTS
    )
    change(adapter, r=3 if fault == "another rank" else 2, base_model_name_or_path="/gone")
    words = {
        "no base": "--base",
        "another base": "do not give",
        "another rank": "at rank 3",
        "a NaN": "no numbers",
    }
    words |= {"half a pair": "not just A and B", "no adapter": "other tensors than a LoRA's"}
    source = base if fault == "no adapter" else adapter
    with pytest.raises(CheckpointError, match=words[fault]):
        convert_checkpoint(source, tmp_path / "merged", "hf", base=None if fault == "no base" else base, merge=True)
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("form", ["hf", "automodel:remote", "transformers"])
def test_an_adapter_is_not_merged_twice_in_any_form_but_another_may_follow(adapter, tmp_path, form):
    convert_checkpoint(adapter, tmp_path / "merged", "prime", base=reference.toy_checkpoint("super"), merge=True)
    convert_checkpoint(tmp_path / "merged", once := tmp_path / "once", "hf")
    convert_checkpoint(adapter, tmp_path / "same", form)
    save_file({name: 2 * each for name, each in read(adapter).items()}, adapter / WEIGHTS)
    convert_checkpoint(adapter, tmp_path / "both", "hf", base=once, merge=True)
    for base in (once, tmp_path / "both"):
        with pytest.raises(CheckpointError, match="already holds the adapter"):
            convert_checkpoint(tmp_path / "same", tmp_path / "twice", "hf", base=base, merge=True)


def test_the_merged_folder_has_the_runs_chat_template(adapter, tmp_path):
    base = shutil.copytree(reference.toy_checkpoint("super"), tmp_path / "base")
    for folder in (base, adapter):
        (folder / "chat_template.jinja").write_text(folder.name)
    convert_checkpoint(adapter, tmp_path / "merged", "hf", base=base, merge=True)
    assert (tmp_path / "merged/chat_template.jinja").read_text() == adapter.name


@pytest.mark.each_release
def test_experts_of_a_scaled_rank_give_the_trained_model_merged_and_in_peft(tmp_path):
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    model = checkpoints.composite(base := reference.toy_checkpoint("super")).eval()
    settings = PeftConfig(target_modules=LANGUAGE, dim=4, alpha=8, moe_rank_scaling=True)
    apply_lora_to_linear_modules(model, settings)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.1)
    save(model, settings, step := tmp_path / "step")
    trained = model(**checkpoints.probe()[1]).logits

    convert_checkpoint(step, tmp_path / "for-peft", "transformers")
    convert_checkpoint(step, tmp_path / "renamed", "hf")
    in_peft = checkpoints.transformers_logits(base, adapter=tmp_path / "for-peft")
    torch.testing.assert_close(in_peft, trained, atol=1e-4, rtol=0)
    for source in (step, tmp_path / "for-peft", tmp_path / "renamed"):
        convert_checkpoint(source, tmp_path / "merged", "hf", base=base, merge=True, overwrite=True)
        torch.testing.assert_close(checkpoints.transformers_logits(tmp_path / "merged"), trained, atol=1e-4, rtol=0)
    expected = by_peft(base, tmp_path / "renamed", torch.float32)
    torch.testing.assert_close(read(tmp_path / "merged"), expected, rtol=0, atol=1e-7)

    change(tmp_path / "for-peft", rank_pattern=None)  # as release 0.3 wrote it
    with pytest.raises(CheckpointError, match="convert the training step itself"):
        convert_checkpoint(tmp_path / "for-peft", tmp_path / "wrong", "hf", base=base, merge=True)


def test_a_base_whose_shard_is_cut_is_named(tmp_path, warnings):
    base = checkpoints.released_folder(tmp_path / "base")
    shard = min(base.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-8])
    convert_checkpoint(reference.toy_checkpoint("super"), tmp_path / "out", "hf", base=base)
    assert "are left out" in warnings() and f"{shard} is truncated" in warnings()


def test_a_destination_whose_links_lead_in_a_circle_is_refused(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "out")
    with pytest.raises(CheckpointError, match="links that point to each other"):
        convert_checkpoint(reference.toy_checkpoint("super"), tmp_path / "out", "hf")
