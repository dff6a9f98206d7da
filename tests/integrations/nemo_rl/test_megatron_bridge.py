"""From a real vLLM engine through our driver to Megatron-Bridge's real model, which must give vLLM's features."""

import pytest
import torch

from nemo_automodel_patch import settings
from tests.integrations.nemo_rl.test_policy import broken
from tests.support import megatron_bridge as bridge
from tests.support import nemo_rl_job as job
from tests.support import nemo_rl_media as media
from tests.support import vllm_checkpoints, vllm_engine, vllm_media
from tests.support.media_files import frames, waveform
from tests.support.omni import IMAGE, SOUND, stock
from tests.support.vllm_images import data_url, logo, phone_photo, url

needs_bridge = pytest.mark.skipif(not bridge.AVAILABLE, reason="needs Megatron-Bridge and megatron-core")
pytestmark = [pytest.mark.vllm, needs_bridge, pytest.mark.usefixtures("local_actors")]
ROUNDING, WRONG = 1e-4, 0.05
CONTEXT = 600


@pytest.fixture(scope="module")
def engine():
    return vllm_engine.start(vllm_checkpoints.toy("nano"), max_model_len=CONTEXT, mm_processor_cache_gb=0)


@pytest.fixture
def model(engine):
    return bridge.build()  # in the engine's process group


def begin(engine, model, gym=True, **generation):
    """A Megatron job, whose worker runs `model` and keeps the embeddings."""
    config = job.MEGATRON | {"generation": {"backend": "vllm", "vllm_cfg": {"max_model_len": CONTEXT} | generation}}
    if gym:
        job.declare_for_gym(config)
    policy = job.policy(media.processor(), config)
    job.vllm_generation([engine[0]]).prepare_for_generation()
    send = policy.worker_group.run_all_workers_sharded_data

    def run(method, data, **options):
        policy.ids, policy.embeddings = data[0]["input_ids"], bridge.embeddings(model, data[0])
        return send(method, data, **options)

    policy.worker_group.run_all_workers_sharded_data = run
    return policy


def gap(policy, engine, requests, token):
    """The largest difference between the features at `token` in Megatron's model, and those of vLLM's encoder."""
    own = vllm_engine.model_of(engine[0])
    items = [feature for request in requests for feature in request.mm_features]
    expected = [vllm_engine.features_of(own, each.modality, each.data) for each in items]
    if items[0].modality == "video":  # vLLM's come with the timestamps' embeddings between them
        (ids,), place = (request.prompt_token_ids for request in requests), items[0].mm_position
        expected = [expected[0][torch.tensor(ids[place.offset :][: place.length]) == IMAGE]]
    return float((policy.embeddings[policy.ids == token] - torch.cat(expected)).abs().max())


def on_gym(engine, urls, response=(6,)):
    content = [{"type": "image_url", "image_url": {"url": each}} for each in urls]
    (output,) = engine[0].chat([{"role": "user", "content": content}], vllm_engine.one_token(), use_tqdm=False)
    return job.gym_rollout([(urls, list(output.prompt_token_ids), list(response))])


def test_images_of_mixed_sizes_shrunk_turned_and_transparent_beside_masked_rows(engine, model, monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    policy, prompts = begin(engine, model), [[url(480, 640), url(640, 300), url(400, 400)]]
    prompts += [[data_url(phone_photo(), "jpeg")], [data_url(logo())]]
    logs = [on_gym(engine, urls) for urls in prompts]
    requests = engine[1].requests[-3:]
    logs += [broken(), on_gym(engine, [url(96, 96)], [SOUND]), on_gym(engine, [url(96, 96)], [IMAGE])]
    assert job.step(policy, job.train_data(logs, pixel_dtype=None))["masked_samples"] == 3
    assert gap(policy, engine, requests, IMAGE) < ROUNDING and policy.protected


def test_stock_gives_other_features_and_fails_on_a_sampled_sound_placeholder(engine, model):
    with stock():
        policy = begin(engine, model)
        job.step(policy, job.train_data([on_gym(engine, [data_url(logo())])], pixel_dtype=None))
        assert gap(policy, engine, engine[1].requests[-1:], IMAGE) > WRONG
        with pytest.raises(ValueError, match="found 1 valid placeholders for 0"):
            job.step(policy, job.train_data([on_gym(engine, [url(512, 512)], [SOUND])], masked=[0]))


def test_a_video(engine, model, tmp_path):
    policy, video = begin(engine, model, video={"num_frames": 5}), frames(5)
    output, _ = vllm_media.generate(*engine, "<video>", video=[(video, {"fps": 1.0, "frames_indices": [*range(5)]})])
    log = media.video_rollout(media.video_prompt(video, tmp_path, 96), output.prompt_token_ids)
    job.step(policy, job.train_data([log], pixel_dtype=None))
    assert gap(policy, engine, engine[1].requests[-1:], IMAGE) < ROUNDING


@pytest.mark.parametrize("installed", [True, False], ids=["with the package", "in workers without it"])
def test_sounds_in_training_mode(engine, model, installed, monkeypatch, caplog):
    encoder = model.sound_model
    if not installed:
        monkeypatch.setattr(type(encoder), "forward", type(encoder).forward.__wrapped__)
    policy, before = begin(engine, model, gym=False), {name: each.clone() for name, each in encoder.named_buffers()}
    batch = media.sound_prompts([waveform(40000)], [waveform(2560, seed=1), waveform(9000, seed=2)])
    job.respond(job.generation(engine[0], vllm_engine.one_token()), batch)
    job.step(policy, job.train_data(batch["message_log"]))
    found = gap(policy, engine, engine[1].requests[-2:], SOUND)
    assert policy.worker_group.received[-1]["sound_clips"].as_tensor().shape[1] == 40000 // 160  # the longest
    assert policy.protected == installed
    if installed:
        assert found < ROUNDING
        torch.testing.assert_close(dict(encoder.named_buffers()), before, rtol=0, atol=0)
    else:
        assert found > WRONG and "NOT FULLY PROTECTED: it lacks the generator's sound" in caplog.text
