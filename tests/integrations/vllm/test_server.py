"""A render reply that is sent on to `/inference/v1/generate` of a real `vllm serve`, as docs/rollout.md advises."""

import copy

import pytest
import requests
import torch

from nemo_automodel_patch import rollout
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.vllm import read_render_reply
from tests.support import media_files, rollouts, vllm_images
from tests.support.cpu_engine import release
from tests.support.omni import stock
from tests.support.rollouts import EXACT, Learner
from tests.support.vllm_checkpoints import toy
from tests.support.vllm_engine import server, start

pytestmark = pytest.mark.vllm

A, B, C = (vllm_images.url(180, 280, seed) for seed in range(3))
SOUND = media_files.sound_file("WAV", 16000, 1)


def serve(**options):
    return server(toy("nano"), max_model_len=rollouts.CONTEXT, **options)


@pytest.fixture(scope="module")
def address():
    with serve() as address:
        yield address


def message(modality, *urls):
    content = [{"type": f"{modality}_url", f"{modality}_url": {"url": url}} for url in urls]
    return {"model": "toy", "messages": [{"role": "user", "content": content}], "max_tokens": 1}


def render(address, modality, *urls):
    return requests.post(f"{address}/v1/chat/completions/render", json=message(modality, *urls)).json()


def generate(address, reply):
    sampling = {"max_tokens": 1, "logprobs": 1, "ignore_eos": True}
    return requests.post(f"{address}/inference/v1/generate", json=reply | {"sampling_params": sampling}, timeout=60)


def gap(address, reply, media=None):
    if media is None:
        made = read_render_reply(reply, rollouts.settings("nano")["image"])
        media = {"pixel_values": made.pixel_values, "imgs_sizes": made.imgs_sizes}
    (choice,) = generate(address, reply).json()["choices"]
    sampled = torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]])
    return float((Learner("nano").logprobs(reply["token_ids"], choice["token_ids"], media) - sampled).abs().max())


def test_images_and_sound_are_generated_from(address):
    assert gap(address, render(address, "image", A, B)) < EXACT
    reply = render(address, "audio", media_files.url("audio", SOUND))
    made = rollout.reproduce([SOUND], [reply["token_ids"].count(27)], rollouts.settings("nano")["sound"])
    media = {"sound_features": made.sound_features, "sound_attention_mask": made.sound_attention_mask}
    assert gap(address, reply, media) < EXACT


def test_stock_loses_its_engine_before_0_35():
    with stock(), serve() as address:
        assert generate(address, render(address, "image", A)).status_code == (200 if release() >= (0, 35) else 500)


def test_an_image_may_come_at_two_sizes_and_in_chat_requests_between_them(address):
    with serve(mm_processor_cache_gb=0) as other:  # a second renderer, which has not seen the image
        alone, shrunk = render(other, "image", A), render(other, "image", A, B, C)
    for reply in (alone, shrunk, alone, shrunk):
        assert gap(address, reply) < EXACT
        assert requests.post(f"{address}/v1/chat/completions", json=message("image", A)).status_code == 200


def test_data_that_do_not_fit_their_range_are_refused_and_the_engine_goes_on(address):
    reply = render(address, "image", vllm_images.url(64, 64))
    mixed = copy.deepcopy(reply)
    mixed["features"]["kwargs_data"] = render(address, "image", vllm_images.url(64, 128))["features"]["kwargs_data"]
    refusal = generate(address, mixed)
    assert refusal.status_code == 400 and "placeholders, but its data give" in refusal.text
    assert gap(address, reply) < EXACT


@pytest.fixture
def rust_is_set(monkeypatch):
    from vllm import envs

    envs.disable_envs_cache()  # an engine in this process has frozen them
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    yield
    envs.disable_envs_cache()


@pytest.mark.skipif("release() < (0, 36)", reason="the Rust front end takes no pictures for this model")
def test_the_rust_front_end_gets_its_text_answered_and_its_pictures_refused(rust_is_set):
    picture, text = message("image", A), message("image") | {"messages": [{"role": "user", "content": "q"}]}
    with serve() as address:
        replies = [requests.post(f"{address}/v1/chat/completions", json=body, timeout=60) for body in (picture, text)]
    assert [reply.status_code for reply in replies] == [500, 200]


def test_an_llm_keeps_its_python_front_end_when_the_rust_one_is_set(rust_is_set):
    llm, core = start(toy("nano"), max_model_len=rollouts.CONTEXT)
    assert Learner("nano").worst(llm, rollouts.Request(image=(vllm_images.photo(96, 160),)), max_tokens=1) < EXACT
    (request,) = core.requests
    request.mm_features[0].identifier = request.mm_features[0].mm_hash  # as a front end without this package names it
    with pytest.raises(UnsupportedUpstreamError, match="Fix: start the server with VLLM_USE_RUST_FRONTEND=0"):
        llm.llm_engine.engine_core.add_request(request)
