import itertools
import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint, convert_state_dict, plan, validate
from nemo_automodel_patch.checkpoint.layouts import ALL, HF
from tests.support import checkpoints, reference
from tests.support.checkpoints import INDEX, LAYERS, VIT, bits, read

LAYOUTS = ["hf", "prime", "automodel:legacy", "automodel:remote", "automodel:transformers"]
PEFT = "base_model.model."
NORM = "vision_final_layernorm"


def through(source, layouts, folder, **options):
    for step, layout in enumerate(layouts):
        convert_checkpoint(source, source := folder / f"step-{step}", layout, **options)
    return source


@pytest.mark.parametrize("kind", ["super", "nano"])
@pytest.mark.parametrize("writer", ["released", "transformers"])
def test_every_route_gives_back_every_name_dtype_and_byte(tmp_path, kind, writer):
    source = (
        checkpoints.released_folder(tmp_path / "hf", kind) if writer == "released" else reference.toy_checkpoint(kind)
    )
    for number, route in enumerate(itertools.permutations(LAYOUTS[1:], 2)):
        folder = tmp_path / str(number)
        assert bits(read(through(source, [*route, route[0], "hf"], folder))) == bits(read(source)), route
        assert bits(read(folder / "step-2")) == bits(read(folder / "step-0")), route


@pytest.mark.parametrize("kind", ["super", "nano"])
def test_transformers_finds_every_weight_and_gives_the_same_logits(tmp_path, kind):
    source = reference.toy_checkpoint(kind)
    back = through(source, ["automodel", "prime", "hf"], tmp_path, shard_bytes=100_000)
    assert torch.equal(checkpoints.transformers_logits(back), checkpoints.transformers_logits(source))


def test_so_it_does_for_a_folder_that_a_trainer_wrote_without_our_files(tmp_path):
    source = reference.toy_checkpoint("super")
    config = json.loads((source / "config.json").read_text())
    trained = checkpoints.write(tmp_path / "trained", read(through(source, ["prime"], tmp_path / "start")), config)
    back = through(trained, ["hf"], tmp_path, base=source)
    assert torch.equal(checkpoints.transformers_logits(back), checkpoints.transformers_logits(source))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_and_memory_agree(tmp_path, layout):
    source = checkpoints.released_folder(tmp_path / "hf")
    report = convert_checkpoint(source, tmp_path / "out", layout)
    tensors = read(source)
    placed, aside = convert_state_dict(tensors, layout)
    assert bits(placed) == bits(read(tmp_path / "out"))
    assert tuple(aside) == report.set_aside
    assert bits(convert_state_dict(placed | aside, "hf", like=tensors)[0]) == bits(tensors) == bits(read(source))


@pytest.mark.parametrize("kind", ["super", "nano"])
def test_the_released_sizes_pass_every_check(kind):
    shapes = reference.released_shapes()[kind]
    tensors = {name: torch.empty(shape, device="meta", dtype=torch.bfloat16) for name, shape in shapes.items()}
    groups = plan.group(tensors)
    validate.check_shapes(groups, reference.RELEASED[kind])
    validate.check_complete(groups, reference.RELEASED[kind])
    for layout in (ALL[1], ALL[-1]):
        there = {o.name: torch.empty(o.shape, device="meta") for o in plan.outputs(groups, layout)}
        assert {o.name: list(o.shape) for o in plan.outputs(plan.group(there), HF, shapes)} == shapes


@settings(max_examples=25)
@given(
    experts=st.integers(1, 12),
    inner=st.sampled_from([1, 3, 255, 256, 257, 600]),
    width=st.sampled_from([1, 7, 256, 300]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    layout=st.sampled_from(LAYOUTS[1:3]),
)
def test_any_bit_pattern_survives_stacking(experts, inner, width, dtype, layout):
    noise = torch.Generator().manual_seed(0)
    size = (experts, inner, width * dtype.itemsize)
    matrices = torch.randint(256, size, dtype=torch.uint8, generator=noise).view(dtype)  # NaNs of all payloads too
    tensors = {f"{LAYERS}.0.mixer.experts.{n}.up_proj.lora_B.weight": matrix for n, matrix in enumerate(matrices)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        back = through(checkpoints.write(folder / "in", tensors, shards=1), [layout, "hf"], folder)
        assert bits(read(back)) == bits(tensors)
        if layout != "prime":
            (stack,) = read(folder / "step-0").values()
            assert bits({"": stack}) == bits({"": matrices.transpose(1, 2).contiguous()})


def test_shards_keep_to_their_size_and_the_index_describes_them(tmp_path):
    from safetensors.torch import load_file

    out = through(checkpoints.released_folder(tmp_path / "hf"), ["prime"], tmp_path, shard_bytes=40_000)
    shards, index = {f.name: load_file(f) for f in out.glob("*.safetensors")}, json.loads((out / INDEX).read_text())
    sizes = [(len(tensors), sum(t.nbytes for t in tensors.values())) for tensors in shards.values()]
    assert len(shards) > 5
    assert all(size <= 40_000 or count == 1 for count, size in sizes)
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    assert index["metadata"]["total_size"] == sum(size for _, size in sizes)


def test_both_names_of_the_final_norm_come_back_if_they_agree(tmp_path):
    tensors = checkpoints.as_released("super")
    tensors |= {f"{NORM}.{leaf}": tensors[f"vision_projector.{NORM}.{leaf}"] for leaf in ("weight", "bias")}
    source = checkpoints.write(tmp_path / "hf", tensors, reference.toy_config("super"))
    assert bits(read(through(source, ["prime", "automodel", "hf"], tmp_path))) == bits(tensors)
    with pytest.raises(CheckpointError, match="two names with different values"):
        convert_state_dict(tensors | {f"{NORM}.bias": tensors[f"{NORM}.bias"] + 1}, "prime")


def lora(*modules):
    base, noise = checkpoints.as_released("nano"), torch.Generator().manual_seed(0)
    tensors = {}
    for module in modules:
        outputs, inputs = base[f"{module}.weight"].shape
        tensors[f"{PEFT}{module}.lora_A.weight"] = torch.randn(2, inputs, generator=noise)
        tensors[f"{PEFT}{module}.lora_B.weight"] = torch.randn(outputs, 2, generator=noise)
    return tensors


def test_a_lora_converts_under_its_prefix_with_its_config(tmp_path):
    modules = [f"{LAYERS}.0.mixer.in_proj", "mlp1.1", f"{VIT}.blocks.0.attn.qkv", "sound_projection.linear1"]
    modules += [f"{LAYERS}.1.mixer.experts.{expert}.up_proj" for expert in range(4)]
    source = checkpoints.write(tmp_path / "lora", lora(*modules))
    (source / "adapter_config.json").write_text(json.dumps({"r": 2, "target_modules": [*modules, "q_proj"]}))

    back = through(source, ["automodel:remote", "hf", "prime", "hf"], tmp_path)

    assert bits(read(back)) == bits(read(source))
    assert sorted(file.name for file in back.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    assert json.loads((back / "adapter_config.json").read_text())["target_modules"] == [*modules, "q_proj"]
    assert f"{PEFT}language_model.model.layers.1.mixer.experts.lora_gate_and_up_B" in read(tmp_path / "step-0")
    prime = read(tmp_path / "step-2")
    assert f"{PEFT}model.language_model.layers.0.mamba.in_proj.lora_A.weight" in prime
    targets = json.loads((tmp_path / "step-2/adapter_config.json").read_text())["target_modules"]
    assert {name.removeprefix(PEFT).partition(".lora_")[0] for name in prime} <= set(targets)


def test_a_fused_lora_splits_into_the_same_update_and_three_unlike_ones_do_not_fuse():
    fused = lora(f"{VIT}.blocks.0.attn.qkv")
    split, _ = convert_state_dict(fused, "prime")
    stem = f"{PEFT}model.vision_model.encoder.layer.0.attention.attention"
    updates = [
        split[f"{stem}.{p}.lora_B.weight"] @ split[f"{stem}.{p}.lora_A.weight"] for p in ("query", "key", "value")
    ]
    down, up = fused.values()
    torch.testing.assert_close(torch.cat(updates), up @ down)
    split[f"{stem}.key.lora_A.weight"] += 1
    with pytest.raises(CheckpointError, match="cannot be fused"):
        convert_state_dict(split, "hf")
