"""A real engine's encoders after a load or a refit, against transformers' model with the same checkpoint."""

import asyncio
import functools
import re
from unittest import mock

import pytest
import torch

from nemo_automodel_patch.errors import CheckpointError
from tests.support import rollouts, vllm_checkpoints
from tests.support.cpu_engine import release
from tests.support.media_files import decoded, waveform
from tests.support.omni import stock
from tests.support.reference import toy_checkpoint
from tests.support.rollouts import EXACT, Learner, Request, sample, trained
from tests.support.vllm_checkpoints import saved, toy
from tests.support.vllm_engine import features_of, model_of, refit, start, tower_input
from tests.support.vllm_images import photo

pytestmark = pytest.mark.vllm
ROUNDING = 0.02  # bfloat16 against float32, at this size
BLOCK = "vision_model.radio_model.model.blocks.1."
PICTURE, VIDEO = Request(image=(photo(96, 160),)), Request(video=(decoded(2),))
SOUND = Request(audio=((waveform(4000), 16000),))


def weights(kind):
    return vllm_checkpoints.weights(kind, torch.bfloat16)


def engine(kind, dummy=True):
    """An engine in bfloat16, before its first refit."""
    options = {"load_format": "dummy"} if dummy else {}
    return start(toy(kind, "bfloat16"), dtype="bfloat16", max_model_len=256, **options)[0]


@functools.cache
def item():
    """The picture, as a front end sends it."""
    return engine("nano").renderer.render_cmpl([PICTURE.prompt()])[0]["mm_kwargs"]["image"][0]


@functools.cache
def reference(kind):
    from transformers import NemotronH_Omni_Reasoning_V3

    return NemotronH_Omni_Reasoning_V3.from_pretrained(toy_checkpoint(kind), dtype=torch.float32)


def features(kind, tensors, **options):
    refit(llm := engine(kind, **options), tensors)
    return features_of(model_of(llm), "image", item())


def gap(found, model):
    patches = torch.nn.functional.unfold(tower_input(item()).float(), 16, stride=16)[0].T
    with torch.no_grad():
        expected = model.get_image_features(patches, torch.tensor([[6, 10]])).pooler_output
    expected = torch.cat(list(expected)).reshape(15, -1)
    return float((found - expected).norm() / expected.norm())


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def refused(match):
    from vllm.exceptions import VLLMValidationError

    return pytest.raises(VLLMValidationError, match=f"(?s)refuses this request: .*{match}")


def test_a_healthy_load_does_not_change_by_a_bit():
    with stock():
        before = features("nano", weights("nano"), dummy=False)
    assert torch.equal(features("nano", weights("nano"), dummy=False), before)
    assert torch.equal(features("nano", weights("nano"), dummy=True), before)


def test_layer_scales_are_right_after_a_dummy_load():
    with stock():
        assert gap(features("nano", weights("nano")), reference("nano")) > 0.1
    assert gap(features("nano", weights("nano")), reference("nano")) < ROUNDING


@pytest.mark.parametrize(
    "name", [f"{BLOCK}ls2", f"{BLOCK}ls2.gamma", "vision_model.encoder.layer.1.layer_scale2.lambda1"]
)
def test_a_layer_scale_that_is_sent_is_used(name):
    model, scale = reference.__wrapped__("nano"), torch.linspace(-2, 2, 32).bfloat16()
    model.vision_model.encoder.layer[1].layer_scale2.lambda1.data = scale.float()
    assert gap(features("nano", weights("nano")), model) > 0.1
    assert gap(features("nano", {name: scale} | weights("nano")), model) < ROUNDING


@pytest.mark.parametrize("prefix", ["vision_projector.", ""])
def test_supers_final_norm_is_applied_under_either_name(prefix):
    """The engine starts from a checkpoint, since stock leaves the layer scales wrong after a dummy load."""
    tensors = {name.replace("vision_projector.", prefix): tensor for name, tensor in weights("super").items()}
    folder = saved(tensors).parent
    for path in toy("super", "bfloat16").glob("*.[jp]*"):
        (folder / path.name).write_bytes(path.read_bytes())

    def loaded():
        return features_of(model_of(start(folder, dtype="bfloat16", max_model_len=256)[0]), "image", item())

    with stock():
        before = loaded()
    is_right = gap(before, reference("super")) < ROUNDING
    assert is_right == bool(prefix and release() >= (0, 35))
    assert torch.equal(after := loaded(), before) == is_right and gap(after, reference("super")) < ROUNDING
    assert torch.equal(features("super", tensors), after)


@pytest.mark.parametrize(
    "name",
    [
        "vision_projector.linear1.weight",
        "multi_modal_projector.norm.weight",
        "mlp1.7.weight",
        "audio_tower.bias",
        "sound_tower.bias",
    ],
)
def test_a_tensor_that_vllm_would_drop_is_an_error(name):
    tensors = weights("nano") | {name: torch.ones(3)}
    if not name.startswith("mlp1"):
        with stock():
            features("nano", tensors)
    with pytest.raises(CheckpointError, match=f"no place for 1 encoder tensor, and would generate without: {name}"):
        features("nano", tensors)


def test_the_tower_under_transformers_names_is_loaded_or_refused():
    own = {name: tensor.bfloat16() for name, tensor in reference("nano").state_dict().items()}
    tensors = without(weights("nano"), "^vision_model") | without(own, "^(?!vision_model)")
    if release() < (0, 35):
        with stock():
            assert gap(features("nano", tensors), reference("nano")) > 0.5
        with pytest.raises(CheckpointError, match=r"no place for \d+ encoder tensors"):
            features("nano", tensors)
        return
    for way in ("in place", "layerwise"):
        refit(llm := engine("nano"), tensors, way)
        assert gap(features_of(model_of(llm), "image", item()), reference("nano")) < ROUNDING
    with pytest.raises(CheckpointError, match=r"never given 1 of its .* vision_model.encoder.layer.0.attention.qkv"):
        features("nano", without(tensors, r"vision_model.*\.0\..*\.(k_proj|key)\.weight"))


def test_what_vllm_takes_from_its_config_may_be_sent(warnings):
    extra = ["vision_model.radio_model.input_conditioner.norm_mean", "vision_model.summary_idxs", "mtp.norm.weight"]
    found = features("nano", weights("nano") | {name: torch.ones(3) for name in extra})
    assert gap(found, reference("nano")) < ROUNDING and not warnings()


@pytest.mark.parametrize(
    "absent", [f"{BLOCK}mlp.fc1.bias", "mlp1.3.weight", "vision_projector.vision_final_layernorm.bias"]
)
def test_an_incomplete_refit_is_an_error_when_it_ends_and_no_image_is_taken_until_it_is_whole(absent):
    llm, tensors = engine("super"), weights("super")
    last, fault = {absent: tensors.pop(absent)}, r"image encoder was never given 1 of its \d+ tensors"
    llm.collective_rpc("load_buckets", args=(str(saved(tensors)),))
    for request in (PICTURE, VIDEO):
        with refused(fault):
            sample(llm, request)
    with pytest.raises(CheckpointError, match=fault):
        refit(llm, {})
    with refused(fault):
        sample(llm, PICTURE)
    refit(llm, last)
    assert sample(llm, PICTURE, max_tokens=1)[0].finished
    assert torch.equal(features_of(model_of(llm), "image", item()), features("super", weights("super")))


@pytest.mark.parametrize("name", ["1.weight", "attn.qkv.weight", "attention.qkv.weight"])
def test_a_tensor_that_a_loader_accepts_and_does_not_write_is_an_error(name):
    """The fault that vLLM has with its projector in a layerwise reload, in any other loader."""
    model = model_of(llm := engine("nano", dummy=False))
    tensors = {**dict(model.mlp1.named_parameters()), **dict(model.vision_model.named_parameters())}
    lost = [tensor for own, tensor in tensors.items() if own == name or (own.endswith(name) and "qkv" in name)]
    if not lost:
        pytest.skip("this vLLM spells the name in the other way")
    before = [tensor.detach().clone() for tensor in lost]
    llm.llm_engine.model_executor.collective_rpc("load_buckets", args=(str(saved(trained("nano", 0))),))
    for tensor, old in zip(lost, before, strict=True):
        tensor.data.copy_(old)
    with pytest.raises(CheckpointError, match=rf"for its image encoder, but holds other values: \S*{name}"):
        refit(llm, {})
    with refused("holds other values"):
        sample(llm, PICTURE)


@pytest.mark.parametrize("leaf", ["weight", "bias"])
def test_a_tensor_that_a_layerwise_refit_leaves_out_is_an_error_if_vllm_clears_it(monkeypatch, leaf):
    allocate = torch.empty_strided  # new memory may hold anything, even the old values
    monkeypatch.setattr(torch, "empty_strided", lambda *args, **kwargs: allocate(*args, **kwargs).fill_(3))
    whole = features("nano", weights("nano"), dummy=False)

    def partly():
        refit(llm := engine("nano", dummy=False), without(weights("nano"), f"{BLOCK}mlp.fc1.{leaf}"), "layerwise")
        return features_of(model_of(llm), "image", item())

    with stock():
        is_kept = torch.equal(partly(), whole)
    assert is_kept == (leaf == "bias" and release() >= (0, 29))
    if is_kept:
        assert torch.equal(partly(), whole)
    else:
        with pytest.raises(CheckpointError, match=rf"never given 1 of its .*\.1\.mlp\.fc1\.{leaf}"):
            partly()


def test_a_refit_that_writes_straight_into_the_parameters_counts():
    tensors = trained("nano", 0, "mlp1")
    refit(source := rollouts.start("nano"), tensors)
    own = {name: parameter.detach().clone() for name, parameter in model_of(source).mlp1.named_parameters("mlp1")}
    llm = rollouts.start("nano", load_format="dummy")
    with pytest.raises(CheckpointError, match="never given 3 of"):
        refit(llm, without(tensors, "^mlp1"))
    with refused("never given 3 of"):
        sample(llm, PICTURE)
    with torch.no_grad():
        llm.collective_rpc("refit_by_reload", args=(str(saved(own)), False))
    assert Learner("nano", tensors).worst(llm, PICTURE, max_tokens=1) < EXACT


def test_a_model_that_is_refitted_without_the_engines_knowledge_gets_new_features():
    llm, tensors = rollouts.start("nano"), trained("nano", 0, "mlp1")
    sample(llm, PICTURE, max_tokens=1)
    model_of(llm).load_weights(tensors.items())
    assert Learner("nano", tensors).worst(llm, PICTURE, max_tokens=1) < EXACT


def test_an_encoder_that_is_left_out_whole_is_a_warning_until_it_is_needed(warnings):
    refit(llm := engine("nano"), without(weights("nano"), "^sound"))
    assert "no weights for its sound encoder" in warnings() and sample(llm, PICTURE, max_tokens=1)[0].finished
    with refused("sound encoder was never given"):
        sample(llm, SOUND)


async def answer(llm, request, name, **options):
    return [output async for output in llm.generate(request.prompt(), rollouts.sampling(**options), name)][-1]


def test_a_sound_whose_encoder_lacks_its_buffers_is_refused_and_the_engine_goes_on():
    tensors = vllm_checkpoints.weights("nano")

    async def main():
        llm = rollouts.start("nano", asynchronous=True, load_format="dummy")
        await llm.collective_rpc("refit_in_place", args=(str(saved(without(tensors, "running_"))),))
        with refused(r"sound encoder was never given 4 of .*running_var"):
            await answer(llm, SOUND, "refused")
        picture = await answer(llm, PICTURE, "picture", max_tokens=1)
        await llm.collective_rpc("refit_in_place", args=(str(saved(without(tensors, "^(?!.*running_)"))),))
        return picture, await answer(llm, SOUND, "sound", max_tokens=1)

    assert max(map(Learner("nano").gap, (PICTURE, SOUND), asyncio.run(main()))) < EXACT


def test_the_language_models_weights_pass_through_one_at_a_time():
    model, order = model_of(engine("nano")), []
    model.language_model.load_weights = lambda given: order.extend(f"load {name}" for name, _ in given)
    model.load_weights(order.append(f"send {name}") or (f"language_model.{name}", torch.ones(1)) for name in "ab")
    assert order == ["send a", "load a", "send b", "load b"]


class TestTheEncoderCache:
    def encodings(self, *refits):
        """How often the picture has been encoded after each refit, when it is sent once after each."""
        llm, counted = rollouts.start("nano"), []
        with mock.patch.object(model_of(llm), "embed_multimodal", wraps=model_of(llm).embed_multimodal) as encode:
            for tensors in refits:
                refit(llm, tensors)
                sample(llm, PICTURE, max_tokens=1)
                counted.append(encode.call_count)
        return counted

    def test_it_is_reset_after_a_refit_that_changed_the_encoder_and_only_then(self):
        refits = [trained("nano", 0, parts) for parts in ("language_model", "language_model", "mlp1")]
        with stock():
            assert self.encodings(*refits) == [1, 1, 1]
        assert self.encodings(*refits) == [1, 1, 2]

    def test_running_requests_keep_their_features_and_later_ones_get_new_ones(self):
        tensors, request = trained("nano", 0, "mlp1"), Request(image=(photo(180, 280),))
        llm = rollouts.start("nano", max_num_batched_tokens=32)
        llm.llm_engine.add_request("running", llm.renderer.render_cmpl([request.prompt()])[0], rollouts.sampling())
        assert not llm.llm_engine.step()  # it has stopped in the middle of the image
        llm.collective_rpc("refit_in_place", args=(str(saved(tensors)),))
        while llm.llm_engine.has_unfinished_requests():
            outputs = llm.llm_engine.step()
        assert Learner("nano").gap(request, outputs[0]) < EXACT
        assert Learner("nano", tensors).worst(llm, request, max_tokens=1) < EXACT
