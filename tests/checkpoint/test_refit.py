import shutil

import pytest
import torch
from safetensors.torch import save_file

from nemo_automodel_patch.checkpoint import CheckpointError, convert_state_dict, refit_stream
from tests.support import checkpoint_jobs, checkpoints, reference
from tests.support.checkpoints import FLOAT32, LAYERS, VIT, bits, composite, probe, read
from tests.support.ranks import on_ranks


def refitted_logits(stream, base, folder):
    """transformers' logits once the stream has replaced the base's weights, each under a name that the base has."""
    tensors, fresh = read(base), dict(stream)
    assert fresh.keys() <= tensors.keys()
    shutil.copytree(base, folder)
    save_file(
        {name: t.clone() for name, t in (tensors | fresh).items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return checkpoints.transformers_logits(folder)


@pytest.mark.parametrize(("kind", "lora"), [("super", False), ("nano", False), ("super", True)])
def test_a_refit_turns_transformers_logits_into_the_learners(tmp_path, kind, lora):
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    base = reference.toy_checkpoint(kind)
    learner = composite(base)
    torch.manual_seed(0)
    if lora:
        targets = ["*mixer.q_proj", "*.experts", "*attn.qkv", "*.linear1"]
        assert apply_lora_to_linear_modules(learner, PeftConfig(target_modules=targets, dim=2, alpha=6))
    with torch.no_grad():
        for parameter in (parameter for parameter in learner.parameters() if parameter.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
        expected = learner(**probe()[1]).logits

    stale = checkpoints.transformers_logits(base)
    assert (stale - expected).abs().max() > 0.1
    torch.testing.assert_close(refitted_logits(refit_stream(learner), base, tmp_path / "refitted"), expected)


@pytest.mark.each_release
@pytest.mark.ranks
@pytest.mark.parametrize("ep", [1, 2])
def test_a_sharded_model_is_gathered_one_tensor_at_a_time(ep):
    base = reference.toy_checkpoint("super")
    expected = {n: t for n, t in read(base).items() if "layer_scale" not in n and "summary_idxs" not in n}
    first, second = on_ranks(checkpoint_jobs.refit, folder=base, ep=ep)
    assert list(first["tensors"]) == list(second["tensors"])
    assert bits(first["tensors"]) == bits(second["tensors"]) == bits(expected)
    assert 0 < first["most"] <= max(tensor.numel() for tensor in expected.values())


@pytest.mark.parametrize("layout", ["hf", "prime", "automodel:legacy", "automodel:remote", "automodel:transformers"])
def test_every_layout_streams_the_checkpoint_with_q_k_and_v_fused(layout):
    tensors = checkpoints.as_released("super")
    placed, aside = convert_state_dict(tensors, layout)
    stream = dict(refit_stream(placed | aside, like=tensors))
    assert bits(stream) == bits(tensors)
    assert all(tensor.is_contiguous() for tensor in stream.values())


def test_other_weights_come_first_and_then_each_layer_in_turn():
    names = [f"{LAYERS}.{n}.{leaf}.weight" for leaf in ("norm", "mixer.q_proj") for n in (10, 2, 0)]
    names += ["language_model.mtp.layers.0.norm.weight", "language_model.lm_head.weight", f"{VIT}.blocks.7.norm1.bias"]
    order = [name for name, _ in refit_stream(dict.fromkeys(names, torch.zeros(1)))]
    assert order[:2] == names[-2:]
    assert [name.split(".")[3] for name in order[2:-1]] == ["0", "0", "2", "2", "10", "10"]
    assert order[-1] == names[-3]


def test_part_of_a_state_dict_streams_alone():
    tensors = checkpoints.as_released("super")
    prime, _ = convert_state_dict(tensors, "prime")
    for own, released in (
        ("layers.1.mlp.experts.up", "1.mixer.experts."),
        ("layer.1.attention.attention", "1.attn.qkv"),
    ):
        part = {name: tensor for name, tensor in prime.items() if own in name}
        wanted = {n: t for n, t in tensors.items() if released in n and "mtp" not in n and "down" not in n}
        assert bits(dict(refit_stream(part))) == bits(wanted)
    assert list(refit_stream({})) == []


def test_q_and_k_without_v_are_refused_before_anything_is_sent():
    prime, _ = convert_state_dict(checkpoints.as_released("super"), "prime")
    del prime["model.vision_model.encoder.layer.1.attention.attention.value.bias"]
    with pytest.raises(CheckpointError, match=r"the v that goes with .*layer\.1\.attention\.attention\.query\.bias"):
        refit_stream(prime)


def test_casting_spares_what_must_stay_float32():
    tensors = read(reference.toy_checkpoint("nano"))
    dtypes = {name: tensor.dtype for name, tensor in refit_stream(tensors, dtype=torch.bfloat16)}
    spared = {name for name, tensor in tensors.items() if name.endswith(FLOAT32) or not tensor.is_floating_point()}
    assert dtypes == {name: tensor.dtype if name in spared else torch.bfloat16 for name, tensor in tensors.items()}


def test_a_dora_is_refused_rather_than_left_out():
    from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules

    model = composite(reference.toy_checkpoint("super"))
    apply_lora_to_linear_modules(model, PeftConfig(target_modules=["*mixer.q_proj"], dim=2, use_dora=True))
    with pytest.raises(CheckpointError, match="lora_magnitude"):
        refit_stream(model)
