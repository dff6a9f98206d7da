"""`parity` against a real engine: healthy stacks agree, and each planted fault is named at its place."""

import contextlib
import json

import pytest
import torch

from tests.support import cpu_engine, parity, vllm_engine
from tests.support.parity import LAYERS, changed

pytestmark = pytest.mark.vllm
VIT = "vision_model.radio_model.model."


@pytest.mark.parametrize(("kind", "dtype"), [("nano", "bfloat16"), ("super", "float32")])
def test_a_healthy_stack_agrees_at_every_stage_and_the_package_gains(kind, dtype):
    chunks = json.dumps({"max_num_batched_tokens": 128})
    tokens = 32 if cpu_engine.release() < (0, 35) else 6  # a step takes ten times as long from there on
    words = "--model", parity.model(kind, dtype), "--tokens", tokens, "--engine-args", chunks
    found = parity.report(parity.dataset(kind), *words)
    assert found["verdict"]["code"] == "agree" and len(found["rows"]) == 4 + (kind == "nano")
    codes = "prompt media encoder embedding layer head decode logprobs"
    assert " ".join(dict.fromkeys(each["code"] for each in found["stages"])) == codes
    errors = found["logprob_error"]
    assert errors["with_package"]["kl"] < (1e-10 if dtype == "float32" else 1e-2)
    assert errors["without_package"]["kl"] > max(errors["with_package"]["kl"], 1e-5)


def scaled(name, factor=1.25):
    return {"tensors": lambda tensors: tensors[name].mul_(factor)}


def replaced(name, change):
    return {"tensors": lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})}


def lora_merged_twice(weight):
    noise = torch.Generator().manual_seed(0)
    left, right = (torch.randn(shape, generator=noise) for shape in ((len(weight), 2), (2, weight.shape[1])))
    return (weight + 0.05 * weight.std() * left @ right).to(weight)


def traded_experts(tensors):
    first, second = (f"{LAYERS}3.mixer.experts.{number}.down_proj.weight" for number in (0, 1))
    tensors[first], tensors[second] = tensors[second], tensors[first]


def without_first_row(weight):
    return weight.index_fill(0, torch.tensor(0), 0)


def without_final_layernorm(tensors):
    for name in [name for name in tensors if "vision_final_layernorm" in name]:
        del tensors[name]


@contextlib.contextmanager
def mamba_state_lost_in_decoding(llm):
    mixer = vllm_engine.model_of(llm).language_model.model.layers[0].mixer

    def forget(module, args):
        if len(args[0]) == 1:
            for state in mixer.kv_cache:
                state.zero_()

    with mixer.register_forward_pre_hook(forget):
        yield


# By name: the verdict's code, layer and part, and how the generator is changed.
FAULTS = {
    "another chat template": (("prompt", None, ""), {"template": "{{ 'a' + messages[0].content }}"}),
    "another mean": (("media", None, "image"), {"config": lambda config: config.update(norm_mean=[0.5] * 3)}),
    "a block of the tower": (("encoder", None, "image"), scaled(f"{VIT}blocks.1.mlp.fc2.weight")),
    "a stale projector": (("encoder", None, "image"), replaced("mlp1.3.weight", lora_merged_twice)),
    "the sound's projector": (("encoder", None, "sound"), scaled("sound_projection.linear2.weight")),
    "the embeddings": (("embedding", None, ""), scaled("language_model.backbone.embeddings.weight", 1.02)),
    "Mamba's D dropped": (("layer", 4, "Mamba"), replaced(f"{LAYERS}4.mixer.D", torch.ones_like)),
    "the router's bias rounded": (
        ("layer", 1, "routing"),
        replaced(f"{LAYERS}1.mixer.gate.e_score_correction_bias", lambda bias: bias.bfloat16().float()),
    ),
    "a wrong LoRA merge": (("layer", 2, "attention"), replaced(f"{LAYERS}2.mixer.o_proj.weight", lora_merged_twice)),
    "two experts traded": (("layer", 3, "experts"), {"tensors": traded_experts}),
    "the final norm": (("head", None, "final norm"), scaled("language_model.backbone.norm_f.weight", 1.05)),
    "the head": (("head", None, "head"), replaced("language_model.lm_head.weight", lora_merged_twice)),
    "Mamba's state lost in decoding": (("decode", None, ""), {"in_engine": mamba_state_lost_in_decoding}),
    "one neuron of the MLP": (("layer", 5, "MLP"), replaced(f"{LAYERS}5.mixer.up_proj.weight", without_first_row)),
    "Super's video embedder": (
        ("encoder", None, "video"),
        replaced(f"{VIT}patch_generator.video_embedder.weight", lambda weight: weight.roll(768, 1)) | {"kind": "super"},
    ),
    "Super's final LayerNorm left out of an export": (
        ("encoder", None, "image"),
        {"tensors": without_final_layernorm, "kind": "super"},
    ),
    "another epsilon": (
        ("layer", 0, "Mamba"),
        {"config": lambda config: config["llm_config"].update(layer_norm_epsilon=1e-2)},
    ),
    "another scale of Super's experts": (
        ("layer", 1, "experts"),
        {"config": lambda config: config["llm_config"].update(routed_scaling_factor=2.5), "kind": "super"},
    ),
}


@pytest.mark.one_vllm
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_in_bfloat16(fault):
    place, how = FAULTS[fault]
    kind = how.get("kind", "nano")
    generator = changed(model := parity.model(kind, "bfloat16"), how.get("tensors"), how.get("config"))
    if "template" in how:
        (generator / "chat_template.jinja").write_text(how["template"])
    words = "--model", model, "--generator-model", generator, "--tokens", 12
    found = parity.report(parity.dataset(kind), *words, in_engine=how.get("in_engine", contextlib.nullcontext))
    verdict = found["verdict"]
    assert (verdict["code"], verdict["layer"], verdict["part"]) == place, verdict
    assert bool(found["checkpoint_differences"]) == ("in_engine" not in how)
    if fault == "another epsilon":
        assert verdict["causes"].startswith("`llm_config.layer_norm_epsilon` is 0.01 for the generator and 1e-05 ")
    if (
        verdict["code"] == "layer" and "tensors" in how
    ):  # each layer gets the engine's input, so the fault does not spread
        assert {each["layer"] for each in found["stages"] if each["differs"]} - {None} == {verdict["layer"]}
