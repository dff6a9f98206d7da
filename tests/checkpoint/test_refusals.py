"""Bad input gets an error that names it, before anything is written."""

import json
import os

import pytest
import torch

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint, convert_state_dict
from tests.support import checkpoints, reference
from tests.support.checkpoints import INDEX, LAYERS, VIT, read

SHARD = "model-00001-of-00002.safetensors"
EXPERT = LAYERS + ".1.mixer.experts.{}.up_proj.weight"
Q = f"{LAYERS}.2.mixer.q_proj.weight"


@pytest.fixture
def source(tmp_path):
    return checkpoints.released_folder(tmp_path / "hf")


def refusal(source, to="automodel"):
    before = sorted(os.listdir(source.parent))
    with pytest.raises(CheckpointError) as caught:
        convert_checkpoint(source, source.parent / "new" / "out", to)
    assert sorted(os.listdir(source.parent)) == before
    return str(caught.value)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def having(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize("to", ["hf", "automodel", "prime"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (having("surprise.weight", zeros(2)), ["1 key unknown to the hf layout", "surprise.weight"]),
        (having(f"{LAYERS}.0.mixer.typo.weight", zeros(2)), ["unknown", "mixer.typo"]),
        (having("language_model.model.norm.weight", zeros(64)), ["unknown", "language_model.model.norm"]),
        (having(EXPERT.format("01"), zeros(24, 16)), ["unknown", "experts.01"]),
        (having("\x1b[2Jname", zeros(2)), [r"\x1b[2Jname"]),
        (without(EXPERT.format(1)), ["1 tensor missing", EXPERT.format(1)]),
        (without(".experts.3."), ["6 tensors missing", EXPERT.format(3)]),
        (without(f"{LAYERS}.1.mixer.experts."), ["missing", EXPERT.format("*")]),
        (without(f"{LAYERS}.4."), ["missing", f"{LAYERS}.4.mixer.A_log"]),
        (without("blocks.1.attn.qkv.bias"), ["missing", "blocks.1.attn.qkv.bias"]),
        (without("lm_head"), ["missing", "lm_head.weight"]),
        (having(EXPERT.format(4), zeros(24, 16)), ["5 experts, not of 4"]),
        (having(EXPERT.format(0), zeros(16, 24)), [EXPERT.format(0), "[16, 24]", "[24, 16]"]),
        (having(EXPERT.format(2), zeros(24, 16, dtype=torch.int16)), [EXPERT.format(2), "I16", "BF16"]),
        (having(Q, zeros(64, 32)), [f"{Q} is [64, 32], not [64, 64]"]),
        (having(f"{VIT}.blocks.0.attn.qkv.weight", zeros(93, 32)), ["[93, 32], not [96, 32]"]),
        (having(f"{LAYERS}.0.mixer.q_proj.weight", zeros(64, 64)), ["as another kind", "0.mixer.q_proj"]),
        (having(f"{LAYERS}.9.norm.weight", zeros(64)), ["config.json does not have", "9.norm"]),
        (having(Q + "_scale", zeros(1)), ["quantised", "q_proj.weight_scale"]),
        (having(Q, zeros(64, 64, dtype=torch.float8_e4m3fn)), ["quantised", Q, "F8_E4M3"]),
        (having(Q, zeros(64, 32, dtype=torch.uint8)), ["quantised", f"{Q} is U8"]),
        (lambda tensors: {"a.weight": zeros(1), "b.weight": zeros(1)}, ["not Nemotron Omni weights"]),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, change, words, to):
    tensors = change(checkpoints.as_released("super"))
    message = refusal(checkpoints.write(tmp_path / "hf", tensors, reference.toy_config("super")), to)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without(".experts.3."), ["missing", EXPERT.format(3)]),
        (having(f"{LAYERS}.2.norm.weight", zeros(63)), ["is [63], not [64]"]),
    ],
)
def test_without_a_config_the_other_tensors_decide(tmp_path, change, words):
    tensors = change(checkpoints.as_released("super"))
    message = refusal(checkpoints.write(tmp_path / "hf", tensors))
    assert all(word in message for word in words)
    with pytest.raises(CheckpointError) as caught:
        convert_state_dict(tensors, "prime")
    assert all(word in str(caught.value) for word in words)


@pytest.mark.parametrize(
    ("change", "words"), [(lambda t: t[:3], "3 experts, not of 4"), (lambda t: t.transpose(1, 2), "[16, 24] in the HF")]
)
def test_a_short_or_transposed_stack(tmp_path, change, words):
    tensors, _ = convert_state_dict(checkpoints.as_released("super"), "prime")
    name = "model.language_model.layers.1.mlp.experts.up_proj"
    config = reference.toy_config("super")
    del config["llm_config"]["num_nextn_predict_layers"]  # whose head this layout does not hold
    folder = checkpoints.write(tmp_path / "prime", tensors | {name: change(tensors[name])}, config)
    assert words in refusal(folder, "hf")


def test_trained_layer_scales_are_not_quietly_set_aside(tmp_path):
    tensors = checkpoints.as_released("super")
    tensors |= {f"{VIT}.blocks.{n}.layer_scale1.lambda1": zeros(32) + 0.5**n for n in range(2)}
    source = checkpoints.write(tmp_path / "hf", tensors)
    assert "1 layer scale other than 1" in refusal(source, "prime")
    assert convert_checkpoint(source, tmp_path / "out", "hf").tensors == len(tensors)


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}, "modelopt FP8"),
        ("config.json", {"llm_config": {"quantization_config": {"quant_method": "gptq"}}}, "gptq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_a_quantised_checkpoint_is_refused_by_name(source, file, content, name):
    (source / file).write_text(json.dumps(content))
    assert f"quantised ({name})" in refusal(source)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[2,'), "does not add up"),
        (lambda data: data.replace(b'"shape"', b'"shape ', 1), "not valid JSON"),
        (lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"PK\x03\x04" + bytes(64), "pickle"),
    ],
)
def test_a_damaged_shard(source, damage, words):
    (source / SHARD).write_bytes(damage((source / SHARD).read_bytes()))
    message = refusal(source)
    assert words in message and SHARD in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda homes: homes.pop(Q), f"{Q} is in the file, but is not listed"),
        (lambda homes: homes.update(ghost=SHARD), "ghost is listed, but is not in the file"),
        (lambda homes: homes.update(dict.fromkeys(list(homes)[:2], SHARD)), "is listed, but is not in the file"),
        (lambda homes: homes.update(ghost="gone.safetensors"), "gone.safetensors is missing"),
        (lambda homes: homes.update(ghost="../hf/" + SHARD), "outside the folder"),
        (lambda homes: homes.update(ghost="/" + SHARD), "outside the folder"),
        (lambda homes: homes.update(ghost="pytorch_model.bin"), "pickle"),
        (lambda homes: homes.update(ghost=1), "no weight_map"),
        (lambda homes: homes.clear(), "does not list"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(source, change, words):
    edit_json(source / INDEX, lambda index: change(index["weight_map"]))
    assert words in refusal(source)


def test_shards_without_an_index_must_be_all_there_and_hold_each_tensor_once(source):
    (source / INDEX).unlink()
    assert convert_checkpoint(source, source.parent / "out", "hf", dry_run=True).tensors == len(read(source))
    os.link(source / SHARD, source / "copy.safetensors")
    assert "stored twice" in refusal(source)
    for name in (SHARD, "copy.safetensors"):
        (source / name).unlink()
    assert "only 1 of 2 shards" in refusal(source)


def test_a_folder_of_pickles(tmp_path):
    (source := tmp_path / "old").mkdir()
    assert "no safetensors files" in refusal(source)
    torch.save({Q: zeros(1)}, source / "pytorch_model.bin")
    assert "pickle file" in refusal(source) and "pytorch_model.bin" in refusal(source)
    assert "is a file" in refusal(source / "pytorch_model.bin")
    assert "does not exist" in refusal(source / "nowhere")


@pytest.mark.parametrize(("content", "words"), [("{", "not valid JSON"), ("[]", "not a JSON object")])
def test_a_damaged_config(source, content, words):
    (source / "config.json").write_text(content)
    assert f"config.json is {words}" in refusal(source)


@pytest.mark.parametrize("lost", ["set-aside.tensors", "conversion.json"])
def test_a_lost_side_file_is_not_a_quiet_loss(source, lost):
    convert_checkpoint(source, source.parent / "prime", "prime")
    (source.parent / "prime" / lost).unlink()
    assert f"{lost} is missing" in refusal(source.parent / "prime", "hf")


def test_an_unknown_layout(source):
    with pytest.raises(ValueError, match="unknown layout 'megatron'"):
        convert_checkpoint(source, source.parent / "out", "megatron")
