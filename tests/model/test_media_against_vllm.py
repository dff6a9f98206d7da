"""From a source to the features in their slots, against vLLM's processor, tower and sound encoder, in float32."""

from unittest import mock

import pytest
import torch

from nemo_automodel_patch.integrations.vllm import captured_record, observe
from nemo_automodel_patch.rollout import reproduce
from tests.support import composite, vllm_checkpoints, vllm_engine
from tests.support.media_files import decoded, waveform
from tests.support.omni import embeddings, stock
from tests.support.vllm_engine import features_of
from tests.support.vllm_media import IMAGE, SOUND, counts, generate

pytestmark = pytest.mark.vllm

SOUNDS = [(waveform(31 * 16000), 16000), (waveform(700, seed=1), 8000)]


@pytest.fixture(scope="module")
def engine():
    llm, core = vllm_engine.start(vllm_checkpoints.toy("nano"), mm_processor_cache_gb=0)
    return llm, core, vllm_engine.model_of(llm)


@pytest.fixture(autouse=True)
def _nothing_rounds(engine):
    """AutoModel casts to bfloat16 between an encoder and its projection, whatever its dtype."""
    with mock.patch.object(torch, "bfloat16", torch.float32):
        yield


def assert_close(found, expected):
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_composites_video_is_vllms(engine):
    llm, core, theirs = engine
    videos = [decoded(3), decoded(1, 80, 48, seed=1), decoded(4, 64, 64, seed=2)]
    outputs, items = zip(*(generate(llm, core, "a<video>", video=[video]) for video in videos), strict=True)
    ids = torch.tensor([[token for output in outputs for token in output.prompt_token_ids]])
    lengths = [length for output in outputs for length in counts(output, IMAGE)]
    made = reproduce(videos, lengths, observe(llm, modality="video"))
    media = {"pixel_values": made.pixel_values, "imgs_sizes": made.imgs_sizes, "num_frames": made.num_frames}
    found = composite.backbone_input(composite.load("nano").train(), input_ids=ids, **media)["inputs_embeds"]
    expected = torch.cat([features_of(theirs, "video", item) for (item,) in items])
    if len(expected) > sum(lengths):  # before 0.36, the embeddings of the timestamps stand between the features
        expected = expected[torch.cat([torch.tensor(output.prompt_token_ids[1:]) for output in outputs]) == IMAGE]
    assert_close(found[ids == IMAGE], expected)


@pytest.fixture(scope="module")
def heard(engine):
    """The arguments of `forward` for two sounds, and vLLM's items."""
    llm, core, _ = engine
    output, items = generate(llm, core, "a<so_embedding>b<so_embedding>", audio=SOUNDS)
    settings = captured_record(output).sounds[0].settings
    made = reproduce(SOUNDS, counts(output, SOUND), settings)
    media = {"sound_features": made.sound_features, "sound_attention_mask": made.sound_attention_mask}
    return {"input_ids": torch.tensor([output.prompt_token_ids]), **media}, items


def test_the_composites_sound_is_vllms_in_training_mode(engine, heard):
    inputs, items = heard
    found = composite.backbone_input(composite.load("nano").train(), **inputs)["inputs_embeds"]
    assert_close(
        found[inputs["input_ids"] == SOUND], torch.cat([features_of(engine[2], "audio", each) for each in items])
    )


@pytest.mark.parametrize("training", [False, True])
def test_automodels_sound_is_vllms_only_with_the_patch(engine, heard, training):
    from transformers import PretrainedConfig

    from nemo_automodel_patch.tools.doctor import toy

    (inputs, items), theirs = heard, engine[2]
    config, width = PretrainedConfig(**vllm_checkpoints.TOY_SOUND), theirs.sound_encoder.config.llm_hidden_size
    with mock.patch.multiple(toy, _sound_config=lambda: config, WIDTH=width):
        model = toy.build(sound=True).float()
    model.sound_encoder.load_state_dict(theirs.sound_encoder.encoder.state_dict())
    model.sound_projection.load_state_dict(theirs.sound_encoder.projection.state_dict())
    expected, slots = torch.cat([features_of(theirs, "audio", each) for each in items]), inputs["input_ids"] == SOUND
    found, _ = embeddings(model.train(training), **inputs)
    assert_close(found[slots], expected)
    found.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.sound_encoder.parameters())
    with stock():
        wrong = embeddings(model.train(training), **inputs)[0][slots][:375]  # the first clip, which it places rightly
    assert (wrong - expected[:375]).norm() / expected[:375].norm() > 0.1
