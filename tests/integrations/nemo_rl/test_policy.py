"""The driver: errors that name their place, masking, metrics, and the jobs that must be left alone."""

import json
import logging

import pytest
import torch
from PIL import Image

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl.batches import FIELDS
from nemo_automodel_patch.integrations.nemo_rl.generator import ASK
from tests.support import nemo_rl_job as job
from tests.support.device_reads import DeviceReads
from tests.support.nemo_rl_job import message
from tests.support.omni import framed, stock
from tests.support.vllm_images import data_url, encoded, phone_photo, photo


def healthy():
    return [message(framed(300), images=[photo(480, 640)]), message([6], "assistant")]


def shrunk():
    return [message(framed(494), images=[photo(768, 1024)]), message([6], "assistant")]


def broken():
    """No grid of its second turn's second image has 7 tokens."""
    return [*healthy(), message(framed(300, 7), images=[photo(480, 640)] * 2), message([6], "assistant")]


def test_an_error_names_sample_turn_and_image_before_any_worker_is_called():
    policy = job.gym_policy()
    with pytest.raises(AlignmentError, match="sample 1, turn 1, image 1: 7 placeholders") as caught:
        job.step(policy, job.train_data([healthy(), broken()]))
    (misfit,) = caught.value.misfits
    assert (misfit.sample, misfit.turn, misfit.item, caught.value.code) == (1, 1, 1, "impossible-count")
    assert not policy.worker_group.received


def test_a_misfit_that_no_note_knows_is_placed_by_its_ids():
    with stock():
        logs = [broken()]
    with pytest.raises(AlignmentError, match=r"sample 0, turn 1, image 1: 7 placeholders at 610\.\.616"):
        job.step(job.gym_policy(), job.train_data(logs))


def test_masking_takes_the_sample_out_of_every_call_and_is_counted_once(model, monkeypatch, caplog):
    monkeypatch.setenv(settings.MAX_MASKED, "0.25")
    policy, data = job.gym_policy(), job.train_data([healthy(), broken(), shrunk(), broken()], masked=[3])
    assert job.step(policy, data) == {"geometry_reproduced": 2, "repaired": 1, "masked": 3, "masked_samples": 1}
    for sent in (data, *policy.worker_group.received):
        assert sent["sample_mask"].tolist() == [1, 0, 1, 0]
    assert "sample 1, turn 1, image 1" in caplog.text
    seen = job.forward(model, policy.worker_group.received[-1])
    assert seen.logits.isfinite().all()
    alone = job.forward(model, job.sent(policy, job.train_data([shrunk()]))).lm["inputs_embeds"][0]
    beside_masked = seen.lm["inputs_embeds"][2]
    assert torch.equal(beside_masked[: len(alone)], alone)
    assert job.step(policy, job.train_data([healthy()])) == {"geometry_reproduced": 1}


def test_the_run_stops_when_too_much_is_masked(monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "0.25")
    policy, data = job.gym_policy(), job.train_data([healthy(), broken(), healthy()])
    with pytest.raises(AlignmentError, match=rf"1 of 3 samples .* more than {settings.MAX_MASKED}=0\.25 allows"):
        job.step(policy, data)
    assert data["sample_mask"].all()


@pytest.mark.parametrize("share", ["5%", "2", "-0.1", "nan"])
def test_a_bad_share_stops_the_job_at_its_start(monkeypatch, share):
    monkeypatch.setenv(settings.MAX_MASKED, share)
    with pytest.raises(ValueError, match="must be a share from 0 to 1"):
        job.gym_policy()


def test_a_megatron_teacher_neither_sees_our_field_nor_switches_us_off():
    student, teacher = job.gym_policy(), job.policy(config=job.MEGATRON, init_optimizer=False)
    data = job.train_data([shrunk()])
    teacher.get_logprobs(data)
    assert "image_record" in data and not set(FIELDS) & teacher.worker_group.received[0].keys()
    assert job.step(student, data)["repaired"] == 1


@pytest.mark.parametrize("processor", [None, job.OTHER], ids=["text only", "another model"])
def test_other_jobs_are_neither_asked_nor_checked(processor):
    policy = job.policy(processor, workers=[object()])
    assert job.step(policy, job.train_data([[message(framed(4)), message([6], "assistant")]])) == {}
    assert not settings.job()


def test_the_stand_in_processor_is_transformers_own():
    module = pytest.importorskip("transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni")
    for size in [
        (300, 300),
        (400, 900),
        (1080, 1920),
        (90, 130),
        (2160, 3840),
        (480, 640),
        (640, 480),
        (512, 512),
        (768, 1024),
        (1024, 1024),
        (1536, 2048),
    ]:
        made = module.NemotronH_Omni_Reasoning_V3ImageProcessor()([photo(*size)], return_tensors="pt")
        real = torch.nn.functional.fold(made["pixel_values"].T, (made["image_grid_hw"][0] * 16).tolist(), 16, stride=16)
        torch.testing.assert_close(job.NANO([photo(*size)], "<image>")["pixel_values"][0], real, rtol=0, atol=1e-5)


@pytest.fixture
def changed_upstream(monkeypatch):
    """A NeMo-RL that renamed a function which we wrap."""
    grpo = job.rl("algorithms.grpo")
    nemo_automodel_patch.revert()
    with monkeypatch.context() as changes:
        changes.delattr(grpo, "refit_policy_generation")
        nemo_automodel_patch.apply()
        yield
        nemo_automodel_patch.revert()
    nemo_automodel_patch.apply()


def test_a_patch_that_cannot_be_applied_stops_omni_jobs_only(changed_upstream):
    with pytest.raises(UnsupportedUpstreamError, match=r"nemo-rl-refit is failed \(`refit_policy_generation` is gone"):
        job.policy()
    assert job.policy(job.OTHER).cfg


def renamed_processor(folder=None, model_type=None):
    processor = type("MultimodalProcessor", (job.Processor,), {"tokenizer": job.Tokenizer()})()
    if folder is not None:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        processor.tokenizer.name_or_path = str(folder)
    return processor


@pytest.mark.parametrize("experts", [128, None], ids=["Omni", "the dense Nano VL"])
def test_omni_is_known_by_what_its_config_holds_under_any_label(tmp_path, experts, caplog):
    text = {"hybrid_override_pattern": "M*E", "n_routed_experts": experts}
    label = {"model_type": "NemotronH_Nano_VL_V2", "architectures": ["NemotronH_Nano_VL_V2"]}
    (tmp_path / "config.json").write_text(json.dumps(label | {"llm_config": text, "vision_config": {"patch_size": 16}}))
    processor = type(job.OTHER)()
    processor.tokenizer = job.Tokenizer()
    processor.tokenizer.name_or_path = str(tmp_path)
    with caplog.at_level(logging.INFO, "nemo_rl.images"):
        policy = job.gym_policy({"model_name": str(tmp_path)}, processor)

    upright, exif = photo(480, 640), Image.Exif()
    exif[0x0112] = 3
    source = data_url(encoded(upright.rotate(180), exif=exif))
    log = [message(framed(300), images=[source], processor=processor), message([6], "assistant")]
    job.step(policy, job.train_data([log]))
    found = policy.worker_group.received[-1]["pixel_values"].as_tensor()
    assert torch.equal(found, job.NANO([upright], "<image>")["pixel_values"].bfloat16()) == bool(experts)
    assert ("learner: the checkpoint's own code" in caplog.text) == bool(experts)  # AutoModel goes by the label


def test_a_bad_setting_stops_the_job_at_its_start(monkeypatch):
    monkeypatch.setenv(settings.FEATURE_CACHE_MB, "2GB")
    with pytest.raises(ValueError, match=settings.FEATURE_CACHE_MB):
        job.gym_policy()


def test_ids_that_were_cut_inside_an_image_are_not_repaired():
    def cut(slots):
        return job.train_data([[message(framed(slots)[:-2], images=[photo(768, 1024)]), message([6], "assistant")]])

    with pytest.raises(
        AlignmentError, match=r"(?s)image 0: it cannot be made to fit 494 placeholders.*truncation"
    ) as caught:
        job.step(job.gym_policy(), cut(494))
    assert caught.value.code == "truncated"


def respond_with(prompt_ids, batch, answer=True):
    generation = job.generation(job.scripted_engine(prompt_ids), None)
    if not answer:
        run = generation.worker_group.run_all_workers_sharded_data
        generation.worker_group.run_all_workers_sharded_data = lambda method, data, **_: run(
            method, [type(each)({key: each[key] for key in each if key != ASK}) for each in data]
        )
    job.respond(generation, batch)
    return job.train_data(batch["message_log"])


def test_a_conversation_that_the_engine_read_differently_is_refused():
    policy, batch = job.plain_policy(), job.plain_prompts([([photo(480, 640)], "w3")])
    batch["message_log"][0].append(message([7, 8]))
    data = respond_with([*framed(300)[1:-1], 3, 7, 9], batch)
    with pytest.raises(
        AlignmentError, match=r"sample 0, turn 0: from token 304 the engine has \[9\], the learner \[8\]"
    ):
        job.step(policy, data)


def test_a_worker_that_does_not_report_its_prompt_is_refused():
    policy = job.plain_policy()
    data = respond_with([5], job.plain_prompts([([photo(480, 640)], "w3")]), answer=False)
    with pytest.raises(AlignmentError) as caught:
        job.step(policy, data)
    assert caught.value.code == "not-reported"


def test_a_worker_with_another_version_of_the_package_is_named(monkeypatch):
    """The worker reads its version when it is asked; the driver read its own at import."""
    job.gym_policy()
    driver = nemo_automodel_patch.__version__
    monkeypatch.setattr(nemo_automodel_patch, "__version__", "0.0.1")
    with pytest.raises(
        UnsupportedUpstreamError, match=f"worker 0 in .*: it has version 0.0.1, and the driver {driver}"
    ):
        job.gym_policy()


def test_a_worker_reads_its_device_once(model):
    batch = job.sent(job.gym_policy(), job.train_data([healthy(), shrunk()]))
    with DeviceReads(only="nemo_automodel_patch") as reads:
        job.model_forward(model, batch)
    assert reads.calls == ["cpu"]


@pytest.mark.parametrize("learner", job.LEARNERS.values(), ids=job.LEARNERS)
def test_a_rollout_that_went_around_the_patch_stops_the_job_or_is_masked(learner, monkeypatch):
    policy = job.gym_policy(learner)
    with stock():
        around = healthy()
    with pytest.raises(AlignmentError, match="Sample 1: Nothing shows that the image is the generator's") as caught:
        job.step(policy, job.train_data([healthy(), around]))
    assert caught.value.code == "not-reported"
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    metrics = job.step(policy, job.train_data([healthy(), around]))
    assert metrics == {"geometry_reproduced": 1, "masked": 1, "masked_samples": 1}


def test_a_megatron_job_that_cannot_be_protected_stops_at_its_first_image(changed_upstream):
    job.declare_for_gym(job.MEGATRON)
    policy = job.policy(config=job.MEGATRON)
    assert job.step(policy, job.train_data([[message([5]), message([6], "assistant")]])) == {}
    with pytest.raises(UnsupportedUpstreamError, match="`refit_policy_generation` is gone"):
        job.step(policy, job.train_data([shrunk()]))


@pytest.mark.parametrize("learner", job.LEARNERS.values(), ids=job.LEARNERS)
def test_a_policy_whose_method_was_renamed_is_protected(learner, monkeypatch):
    cls = job.rl("models.policy.lm_policy").Policy
    with stock():
        monkeypatch.setattr(cls, "get_top_logits", cls.get_logprobs, raising=False)
        monkeypatch.delattr(cls, "get_topk_logits")
        cls.__abstractmethods__ = frozenset()
    try:
        policy = job.gym_policy(learner)
        turned = [message(framed(300), images=[data_url(phone_photo())]), message([6], "assistant")]
        assert job.step(policy, job.train_data([turned])) == {"geometry_reproduced": 1, "repaired": 1}
        with pytest.raises(AlignmentError, match="7 placeholders"):
            policy.get_top_logits(job.train_data([broken()]))
    finally:
        with stock():
            monkeypatch.undo()


@pytest.mark.parametrize(("model_type", "features"), [("nemotron_h_omni", 494), (None, 494), ("internvl_chat", 768)])
def test_a_processor_of_a_new_name_is_known_by_its_config_or_else_its_tokens(tmp_path, model_type, features):
    processor = renamed_processor(model_type and tmp_path, model_type)
    policy = job.gym_policy(processor=processor)
    log = [message(framed(494), images=[photo(768, 1024)], processor=processor), message([6], "assistant")]
    assert job.sent(policy, job.train_data([log]))["imgs_sizes"].as_tensor().prod() // 1024 == features


def test_rollouts_that_come_before_the_engines_were_asked_stop_the_job():
    job.declare_for_gym({})
    job.policy(config={"generation": {"backend": "vllm"}})
    with pytest.raises(UnsupportedUpstreamError, match="before vLLM's engines could be asked"):
        job.train_data([healthy()])


def test_a_policy_on_gym_that_is_given_no_processor_loads_one(monkeypatch):
    """As in NeMo-RL's distillation loop. Gym's actor has one all the same, and sends sources."""
    monkeypatch.setattr("nemo_automodel_patch.integrations.nemo_rl.policy.load_processor", lambda config: job.NANO)
    assert job.step(job.gym_policy(processor=None), job.train_data([shrunk()]))["repaired"] == 1


def test_a_batch_whose_pixels_were_never_made_stops_when_it_is_sharded():
    job.gym_policy(job.MEGATRON)
    log = healthy()
    with stock():  # as if NeMo-RL had found another way to flatten
        data = job.train_data([[{key: value for key, value in each.items() if key != "media_sources"} for each in log]])
    with pytest.raises(AlignmentError, match="its pixels were never made"):
        data.shard_by_batch_size(1)
