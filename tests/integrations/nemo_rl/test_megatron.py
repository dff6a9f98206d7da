"""Learners whose workers run without the package: what they are sent, and what the driver checks in their place."""

import logging

import pytest
import torch

from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.integrations.nemo_rl.batches import FIELDS
from tests.integrations.nemo_rl.test_policy import broken, healthy, renamed_processor, shrunk
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_job import IMAGE, message, sent
from tests.support.omni import SOUND, framed, stock
from tests.support.vllm_images import photo

EACH = pytest.mark.parametrize("config", [job.MEGATRON, job.FORCE_HF], ids=["Megatron", "force_hf"])


def start(config=job.MEGATRON):
    return job.gym_policy(config)


def totals(batch):
    """All that Megatron-Bridge's model compares: its placeholders, and its features."""
    sizes = batch["imgs_sizes"].as_tensor()
    return int((batch["input_ids"] == IMAGE).sum()), 0 if sizes is None else int(sizes.prod(1).sum()) // 1024


@EACH
def test_a_healthy_batch_is_stocks_bit_for_bit(config):
    def received():
        policy = start(config)
        two = [message(framed(300, 300), images=[photo(480, 640, 1), photo(480, 640, 2)]), message([6], "assistant")]
        job.step(policy, job.train_data([healthy(), two]))
        return [job.as_tensors(each) for each in policy.worker_group.received]

    with stock():
        expected = received()
    torch.testing.assert_close(received(), expected, rtol=0, atol=0)


@EACH
def test_a_shrunk_image_is_repaired_and_counted(config):
    with stock():
        assert totals(sent(start(config), job.train_data([shrunk()]))) == (494, 768)
    policy = start(config)
    assert job.step(policy, job.train_data([shrunk()])) == {"geometry_reproduced": 1, "repaired": 1}
    assert all(totals(each) == (494, 494) and not set(FIELDS) & set(each) for each in policy.worker_group.received)


def test_images_that_trade_sizes_are_refused_although_the_totals_agree():
    with stock():
        log = [message(framed(768, 300), images=[]), message([6], "assistant")]
        log[0] |= {key: value for key, value in message([], images=[photo(480, 640)]).items() if key != "token_ids"}
        log.insert(1, message([], images=[photo(768, 1024)]))
        assert totals(sent(start(), job.train_data([log]))) == (1068, 1068)
    with pytest.raises(AlignmentError, match="sample 0, turn 0, image 0: 768 placeholders"):
        job.step(start(), job.train_data([log]))


@EACH
def test_a_masked_row_loses_its_images_and_their_placeholders(config, monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    policy = start(config)
    data = job.train_data([healthy(), broken(), healthy(), broken()], masked=[3])
    ids = data["input_ids"].clone()
    assert job.step(policy, data) == {"geometry_reproduced": 2, "masked": 3, "masked_samples": 1}
    for batch in policy.worker_group.received:
        assert totals(batch) == (600, 600) and batch["sample_mask"].tolist() == [1, 0, 1, 0]
        assert len(batch["pixel_values"].as_tensor()) == len(batch["num_frames"].as_tensor()) == 2
        assert torch.equal(batch["input_ids"][::2], ids[::2])
    assert torch.equal(data["input_ids"], ids)


def test_a_sampled_placeholder_is_named_or_masked(monkeypatch):
    def data():
        return job.train_data([[healthy()[0], message([6, IMAGE], "assistant")], healthy()])

    with stock():
        assert totals(sent(start(), data())) == (601, 600)
    with pytest.raises(AlignmentError, match=r"(?s)sample 0: 1 placeholder outside of any image.*list `<image>` in"):
        job.step(start(), data())
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    assert totals(sent(start(), data())) == (300, 300)


@pytest.mark.parametrize("pictured", [True, False], ids=["an image row", "a text row"])
def test_a_sampled_sound_placeholder_is_named_and_never_reaches_the_model(pictured, tmp_path, monkeypatch):
    def data(**options):
        prompt = healthy()[0] if pictured else message([5])
        return job.train_data([[prompt, message([6, SOUND], "assistant")], healthy()], **options)

    with pytest.raises(AlignmentError, match="sample 0: 1 placeholder outside of any sound") as raised:
        job.step(start(), data())
    assert "list `<so_embedding>` in" in raised.value.remedy and "<image>" not in str(raised.value)
    with monkeypatch.context() as allowed:
        allowed.setenv(settings.MAX_MASKED, "0.5")
        counted = job.step(start(), data())
    assert [name for name in counted if name.endswith("masked")] == ["masked" if pictured else "sounds/masked"]
    assert SOUND not in sent(start(), data(masked=[0]))["input_ids"]
    assert SOUND in sent(start(job.FORCE_HF), data())["input_ids"]  # it looks for them only in a batch with sound
    deaf = job.gym_policy(job.MEGATRON, renamed_processor(tmp_path, "nemotron_h_omni"))  # Super has no `sound_config`
    assert SOUND in sent(deaf, data())["input_ids"]


@pytest.mark.parametrize("config", [job.MEGATRON, {}], ids=["Megatron", "AutoModel"])
def test_a_videos_sound_that_gym_left_behind_is_refused(config):
    """With `use_audio_in_video`, vLLM adds a sound's placeholders to the prompt."""
    policy = start(config)
    prompt = message(framed(300) + framed(27, token=SOUND), images=[photo(480, 640)])
    with pytest.raises(AlignmentError, match=r"27 placeholders .*, but no clip") as caught:
        job.step(policy, job.train_data([[prompt, message([6], "assistant")]]))
    assert caught.value.code == "media-missing"


def test_a_sampled_placeholder_passes_where_a_later_release_marks_it_as_text():
    policy = start()
    data = job.train_data([[healthy()[0], message([6, IMAGE], "assistant")]])
    data["media_token_validity_mask"] = (data["input_ids"] == IMAGE) & (data["token_mask"] == 0)
    assert job.step(policy, data) == {"geometry_reproduced": 1}


@pytest.mark.parametrize("config", [job.MEGATRON, {}], ids=["Megatron", "AutoModel"])
def test_ppos_log_probs_come_without_masks_and_leave_the_verdict_to_the_step(config, model):
    policy = start(config)
    overlong = [message(framed(300)[:4]), message([6], "assistant")]
    data = job.train_data([healthy(), overlong, broken()], masked=[1])
    policy.get_logprobs(type(data)({key: data[key] for key in data if not key.endswith(("_mask", "_logprobs"))}))
    (batch,) = policy.worker_group.received
    if config:
        assert totals(batch.select_indices([0, 2])) == (300, 300)
    else:
        assert job.forward(model, batch).logits.isfinite().all()
        alone = job.forward(model, sent(policy, job.train_data([healthy()]))).lm["inputs_embeds"][0]
        assert torch.equal(job.forward(model, batch).lm["inputs_embeds"][0, : len(alone)], alone)
    with pytest.raises(AlignmentError, match=r"1 of 3 samples .* Sample 2"):
        policy.train(data, None, gbs=3)


def test_another_generator_keeps_the_processors_pixels_and_is_named(caplog):
    policy = start(job.MEGATRON | {"generation": {"backend": "megatron"}})
    assert "NOT FULLY PROTECTED: it lacks the generator's pixels" in caplog.text
    assert job.step(policy, job.train_data([healthy()])) == {"count_matched": 1}
    with pytest.raises(AlignmentError, match="494 placeholders"):
        job.step(policy, job.train_data([shrunk()]))


def test_every_job_says_how_far_it_is_protected(caplog):
    with caplog.at_level(logging.INFO, "nemo_rl.images"):
        start(job.MEGATRON | {"generation": {"backend": "vllm"}})
    assert "learner: Megatron, generator: vllm, rollouts: Gym" in caplog.text
    assert "no   strict insertion" in caplog.text and "\nPREDICTED: full protection" in caplog.text


def test_a_policy_without_a_processor_is_said_to_be_unprotected(tmp_path, warnings):
    (tmp_path / "config.json").write_text('{"model_type": "nemotron_h_omni"}')
    job.step(job.policy(None, job.MEGATRON | {"model_name": str(tmp_path)}), job.train_data([healthy()]))
    assert "without a processor, so its images are NOT protected" in warnings()


def test_the_weights_are_gathered_after_each_step_where_megatron_would_wait(monkeypatch):
    def gathers(config):
        policy = start(config)
        for _ in range(2):
            job.step(policy, job.train_data([healthy()]))
        return policy.worker_group.workers[0].gathers

    assert gathers(job.MEGATRON) == 2
    assert gathers(job.MEGATRON_WITHOUT_OVERLAP) == gathers({}) == 0
    with stock():
        assert gathers(job.MEGATRON) == 0
    later = job.rl("models.policy.lm_policy").Policy  # as in the releases that gather for themselves
    monkeypatch.setattr(later, "sync_params_before_refit", None, raising=False)
    assert gathers(job.MEGATRON) == 0


def test_value_models_and_teachers_get_the_pixels_and_stocks_fields():
    """Each shards its batch itself. A teacher's has no loss masks, and is flattened in the actor that collects it."""
    start()
    flat, _ = job.flatten([shrunk(), broken()])
    data = type(flat)(input_ids=flat["token_ids"], **flat.get_multimodal_dict())
    (batch,) = data.shard_by_batch_size(1)
    assert totals(batch) == (494, 494) and batch.keys() == {"input_ids", "pixel_values", "imgs_sizes", "num_frames"}


def test_ppos_log_probs_know_a_sampled_placeholder_for_text(model):
    policy = job.gym_policy()
    data = job.train_data([[healthy()[0], message(framed(2), "assistant")]])
    policy.get_logprobs(type(data)({key: data[key] for key in data if not key.endswith(("_mask", "_logprobs"))}))
    without_masks = job.forward(model, policy.worker_group.received[-1]).logits
    assert torch.equal(without_masks, job.forward(model, sent(policy, data)).logits)
