"""vLLM's real encoders after a load or a refit, against transformers' model with the same checkpoint."""

import asyncio
import functools
import re

import pytest
import torch

from nemo_automodel_patch.errors import CheckpointError
from tests.support import vllm_model
from tests.support.omni import stock
from tests.support.reference import toy_checkpoint, toy_config
from tests.support.vllm_frontend import prompt, tower_input
from tests.support.vllm_images import photo
from tests.support.vllm_model import build, embed, refit, weights

pytestmark = pytest.mark.vllm
ROUNDING = 0.02  # bfloat16 against float32, at this size
BLOCK = "vision_model.radio_model.model.blocks.1."


@functools.cache
def front_end(kind):
    """Its config, and one image as it sends it."""
    llm, _ = vllm_model.start(kind)
    return llm.llm_engine.vllm_config, llm.renderer.render_cmpl([prompt([photo(96, 160)])])[0]["mm_kwargs"]["image"][0]


def reference(kind):
    from transformers import NemotronH_Omni_Reasoning_V3

    return NemotronH_Omni_Reasoning_V3.from_pretrained(toy_checkpoint(kind), dtype=torch.float32)


def features(kind, tensors, **options):
    config, item = front_end(kind)
    refit(model := build(config, **options), tensors)
    return embed(model, item)


def gap(kind, tensors, model=None, **options):
    pixels = tower_input(front_end(kind)[1]).float()
    patches = torch.nn.functional.unfold(pixels, 16, stride=16)[0].T
    with torch.no_grad():
        expected = (model or reference(kind)).get_image_features(patches, torch.tensor([[6, 10]])).pooler_output
    expected = torch.cat(list(expected)).reshape(15, -1)
    return float((features(kind, tensors, **options) - expected).norm() / expected.norm())


def vision(kind):
    return {name: tensor for name, tensor in weights(kind).items() if not name.startswith("sound")}


def has_own_norm():
    return hasattr(build(front_end("super")[0]), "vision_final_layernorm")


def test_a_healthy_load_does_not_change_by_a_bit():
    with stock():
        before = features("nano", vision("nano"), dummy=False)
    assert torch.equal(features("nano", vision("nano"), dummy=False), before)
    assert torch.equal(features("nano", vision("nano"), dummy=True), before)


def test_layer_scales_are_right_after_a_dummy_load():
    with stock():
        assert gap("nano", vision("nano")) > 0.1
    assert gap("nano", vision("nano")) < ROUNDING


@pytest.mark.parametrize(
    "name", [f"{BLOCK}ls2", f"{BLOCK}ls2.gamma", "vision_model.encoder.layer.1.layer_scale2.lambda1"]
)
def test_a_layer_scale_that_is_sent_is_used(name):
    model, scale = reference("nano"), torch.linspace(-2, 2, 32).bfloat16()
    model.vision_model.encoder.layer[1].layer_scale2.lambda1.data = scale.float()
    assert gap("nano", vision("nano"), model) > 0.1
    assert gap("nano", {name: scale} | vision("nano"), model) < ROUNDING


@pytest.mark.parametrize("prefix", ["vision_projector.", ""])
def test_supers_final_norm_is_applied_under_either_name(prefix):
    tensors = {name.replace("vision_projector.", prefix): tensor for name, tensor in vision("super").items()}
    with stock():
        before = features("super", tensors, dummy=False)
        is_right = gap("super", tensors, dummy=False) < ROUNDING
    assert is_right == bool(prefix and has_own_norm())
    assert gap("super", tensors) < ROUNDING and torch.equal(features("super", tensors), before) == is_right


@pytest.mark.parametrize(
    "name",
    ["vision_projector.linear1.weight", "multi_modal_projector.norm.weight", "mlp1.7.weight", "audio_tower.bias"],
)
def test_a_tensor_that_vllm_would_drop_is_an_error(name):
    tensors = vision("nano") | {name: torch.ones(3)}
    if not name.startswith("mlp1"):
        with stock():
            features("nano", tensors)
    with pytest.raises(CheckpointError, match=f"no place for 1 encoder tensor, and would generate without: {name}"):
        features("nano", tensors)


def test_the_tower_under_transformers_names_is_loaded_or_refused():
    own = {name: tensor.bfloat16() for name, tensor in reference("nano").state_dict().items()}
    tensors = {name: each for name, each in vision("nano").items() if not name.startswith("vision_model.")}
    tensors |= {name: each for name, each in own.items() if name.startswith("vision_model.")}
    if not has_own_norm():
        with stock():
            assert gap("nano", tensors) > 0.5
        with pytest.raises(CheckpointError, match=r"no place for \d+ encoder tensors"):
            features("nano", tensors)
        return
    assert gap("nano", tensors) < ROUNDING
    del tensors[next(name for name in tensors if re.fullmatch(r"vision_model.*\.(k_proj|key)\.weight", name))]
    with pytest.raises(CheckpointError, match=r"never given 1 of its .* vision_model.encoder.layer.0.attention.qkv"):
        features("nano", tensors)


def test_what_vllm_takes_from_its_config_may_be_sent(warnings):
    extra = ["vision_model.radio_model.input_conditioner.norm_mean", "vision_model.summary_idxs", "mtp.norm.weight"]
    assert gap("nano", vision("nano") | dict.fromkeys(extra, torch.ones(3))) < ROUNDING and not warnings()


@pytest.mark.parametrize(
    "absent", [f"{BLOCK}mlp.fc1.bias", "mlp1.3.weight", "vision_projector.vision_final_layernorm.bias"]
)
def test_an_incomplete_refit_is_an_error_when_it_ends_and_not_before(absent):
    (config, item), tensors = front_end("super"), vision("super")
    last = {absent: tensors.pop(absent)}
    refit(model := build(config), tensors, finish=False)
    for ending in (lambda: refit(model, {}), lambda: embed(model, item)):
        with pytest.raises(CheckpointError, match=r"image encoder was never given 1 of its \d+ tensors"):
            ending()
    refit(model, last)
    assert torch.equal(embed(model, item), features("super", vision("super")))


def test_sound_is_accounted_for_and_may_be_left_out_whole(warnings):
    from transformers import PretrainedConfig

    sound = PretrainedConfig(**toy_config("nano")["sound_config"], sampling_rate=16000)
    tensors = {name: each for name, each in weights("nano").items() if not name.endswith("_proj.bias")}
    features("nano", tensors, sound=sound)
    assert not warnings()
    features("nano", vision("nano"), sound=sound)
    assert "no weights for its sound encoder" in warnings()
    with pytest.raises(CheckpointError, match=r"without: sound_tower\.bias"):
        features("nano", tensors | {"sound_tower.bias": torch.ones(3)}, sound=sound)
    del tensors[next(name for name in tensors if name.endswith("running_var"))]
    refit(model := build(front_end("nano")[0], sound=sound), tensors)  # a job without sound goes on
    with pytest.raises(CheckpointError, match=r"sound encoder was never given 1 of .*running_var"):
        model.sound_encoder(torch.zeros(1, 64, 8))


def test_the_language_models_weights_pass_through_one_at_a_time():
    model, order = build(front_end("nano")[0]), []
    model.language_model.load_weights = lambda given: order.extend(f"load {name}" for name, _ in given)
    model.load_weights(order.append(f"send {name}") or (f"language_model.{name}", torch.ones(1)) for name in "ab")
    assert order == ["send a", "load a", "send b", "load b"]


class TestTheEncoderCache:
    def trained(self):
        return vision("nano") | {"mlp1.3.weight": 2 * vision("nano")["mlp1.3.weight"]}

    def after_refits(self, *refits):
        """The features of one image after each refit."""
        from vllm import SamplingParams

        llm, core = vllm_model.start("nano")
        for core.next_weights in refits:
            llm.collective_rpc("update_weights")
            llm.generate(prompt([photo(96, 160)]), SamplingParams(max_tokens=1), use_tqdm=False)
        return core

    def test_it_is_reset_after_a_refit_that_changed_the_encoder_and_only_then(self):
        with stock():
            first, second = self.after_refits(vision("nano"), self.trained()).features
        assert second is first
        core = self.after_refits(vision("nano"), vision("nano"), self.trained())
        first, same, second = core.features
        assert same is first and torch.equal(second, 2 * first) and len(core.cache) == 1

    def test_running_requests_keep_their_features_and_later_ones_get_new_ones(self):
        from vllm import SamplingParams

        async def main():
            llm, core = vllm_model.start("nano", asynchronous=True)
            for number, core.next_weights in enumerate((vision("nano"), self.trained())):
                await llm.collective_rpc("update_weights")
                core._waiting.put_nowait = lambda request: None  # the engine never finishes it
                await llm.add_request(str(number), prompt([photo(96, 160)]), SamplingParams(max_tokens=1))
            return core

        core = asyncio.run(main())
        assert torch.equal(core.features[1], 2 * core.features[0]) and len(core.cache) == 2
        assert core.requests[1].mm_features[0].data is None  # the pixels are not sent again
