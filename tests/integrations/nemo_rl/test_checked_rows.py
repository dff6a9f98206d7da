"""Qwen and Gemma jobs on the driver, with transformers' real processors, and its models as the workers'."""

import io
import json
import logging

import numpy as np
import pytest
import torch
from PIL import Image

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl.batches import FIELDS, without_our_fields
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_checked import CLOSE, IMAGE, OPEN, Checkpoint
from tests.support.omni import stock
from tests.support.vllm_images import data_url, logo, phone_photo, photo

LEARNERS = pytest.mark.parametrize("learner", [{}, job.MEGATRON], ids=["automodel", "megatron"])
WIDE, SQUARE = photo(60, 200), photo(100, 100)


@pytest.fixture(scope="module", params=["qwen2.5-vl", "gemma4"])
def checkpoint(request, tmp_path_factory):
    return Checkpoint(request.param, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def learner_model(checkpoint):
    return checkpoint.model()


def logits(model, data):
    media = {
        name: value
        for name, value in without_our_fields(data).get_multimodal_dict(as_tensors=True).items()
        if value is not None
    }
    with torch.no_grad():
        return model(input_ids=data["input_ids"], use_cache=False, **media).logits


def with_ids(log, ids):
    """The rollout with another prompt."""
    ids = torch.as_tensor(ids)
    return [log[0] | {"token_ids": ids, "mm_token_type_ids": (ids == IMAGE).long()}, log[1]]


def changed(checkpoint, fault):
    log = checkpoint.rollout([WIDE, SQUARE])
    ids = log[0]["token_ids"].tolist()
    if fault == "traded":
        return with_ids(log, checkpoint.rollout([SQUARE, WIDE])[0]["token_ids"])
    if fault == "lost":
        return [{key: value for key, value in log[0].items() if not hasattr(value, "as_tensor")}, log[1]]
    return with_ids(log, {"short": ids[:5] + ids[6:], "long": ids[:6] + ids[5:], "cut": ids[:-4]}[fault])


FAULTS = {"short": "resized", "long": "resized", "cut": "truncated", "traded": "reordered", "lost": "media-missing"}


@LEARNERS
def test_workers_get_stocks_batch_and_the_step_is_counted(checkpoint, learner, warnings, caplog):
    def run():
        policy = checkpoint.policy(learner)
        logs = [checkpoint.rollout(images) for images in ([WIDE, SQUARE], [data_url(logo())])]
        logs += [checkpoint.rollout([WIDE], max_length=5), [job.message([2, 3]), job.message([6], "assistant")]]
        return job.step(policy, job.train_data(logs, masked=[2])), policy.worker_group.received

    with stock():
        _, before = run()
    with caplog.at_level(logging.INFO, "nemo_rl.images"):
        metrics, after = run()
    assert metrics == {"count_matched": 3} and not warnings() and "\nPROTECTED" in caplog.text
    for ours, theirs in zip(after, before, strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in ours.items():
            pair = [each.as_tensor() if hasattr(each, "as_tensor") else each for each in (value, theirs[name])]
            assert torch.equal(*pair), name


@LEARNERS
def test_repairs_are_counted_for_the_rows_that_train(checkpoint, learner):
    policy = checkpoint.policy(learner)
    awkward = [data_url(phone_photo()), SQUARE, Image.open(io.BytesIO(logo()))]
    data = job.train_data([checkpoint.rollout(awkward) for _ in range(3)], masked=[1])
    assert job.step(policy, data) == {"count_matched": 6, "repaired": 4}


@LEARNERS
@pytest.mark.parametrize("fault", FAULTS)
def test_a_misfit_stops_the_job_before_any_worker(checkpoint, learner, fault):
    policy = checkpoint.policy(learner)
    with pytest.raises(AlignmentError, match="1 of 2 samples") as raised:
        job.step(policy, job.train_data([checkpoint.rollout([SQUARE]), changed(checkpoint, fault)]))
    assert (raised.value.code, raised.value.misfits[0].sample) == (FAULTS[fault], 1)
    assert not policy.worker_group.received


def test_stock_trains_on_rows_that_traded_their_images(checkpoint, learner_model):
    wide, square = checkpoint.rollout([WIDE]), checkpoint.rollout([SQUARE])
    policy = checkpoint.policy()
    data = job.train_data([with_ids(wide, square[0]["token_ids"]), with_ids(square, wide[0]["token_ids"])])
    media = without_our_fields(data).get_multimodal_dict(as_tensors=True)
    positions = torch.arange(data["input_ids"].shape[1]).expand(2, -1)
    assert learner_model(input_ids=data["input_ids"], position_ids=positions, **media).logits.isfinite().all()
    with pytest.raises(AlignmentError, match="2 of 2 samples"):
        job.step(policy, data)


@pytest.mark.parametrize("by", ["nemo-rl", "us"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_masked_row_stops_no_model_and_moves_no_neighbour(checkpoint, learner_model, fault, by, monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "0.5" if by == "us" else "0")
    policy = checkpoint.policy()
    data = job.train_data([changed(checkpoint, fault), checkpoint.rollout([SQUARE])], masked=[0] * (by != "us"))
    ids = data["input_ids"].clone()
    assert job.step(policy, data).get("masked_samples", 0) == (by == "us")
    assert data["sample_mask"].tolist() == [0, 1] and torch.equal(data["input_ids"], ids)

    with stock():
        alone = logits(learner_model, job.train_data([checkpoint.rollout([SQUARE])]))[0]
    for received in policy.worker_group.received:
        assert received["sample_mask"].tolist() == [0, 1]
        torch.testing.assert_close(logits(learner_model, received)[1, : len(alone)], alone)
        # A rank that had an image keeps one.
        assert (received["pixel_values"].slice([0]).as_tensor() is None) == (fault == "lost")


def test_a_batch_of_only_masked_misfits_becomes_text(checkpoint, learner_model):
    policy = checkpoint.policy()
    job.step(policy, job.train_data([changed(checkpoint, "cut")], masked=[0]))
    assert logits(learner_model, policy.worker_group.received[-1]).isfinite().all()
    sent = policy.worker_group.received[-1]
    assert IMAGE not in sent["input_ids"] and sent.get_multimodal_dict(as_tensors=True).get("pixel_values") is None


@pytest.mark.parametrize("response", [[6, IMAGE], [OPEN, IMAGE, IMAGE, CLOSE]], ids=["loose", "framed"])
@pytest.mark.parametrize("masks", [True, False], ids=["grpo", "ppo"])
def test_a_sampled_placeholder_never_stops_a_run(checkpoint, learner_model, response, masks):
    def batch():
        return job.train_data([checkpoint.rollout([WIDE], response), checkpoint.rollout([SQUARE])])

    with pytest.raises(ValueError, match="do not match"):
        logits(learner_model, batch())
    policy = checkpoint.policy()
    beside_images, as_text = batch(), job.train_data([checkpoint.rollout([], response)])
    for data, masked in ((beside_images, 1), (as_text, 0)):
        policy.get_logprobs(type(data)({k: v for k, v in data.items() if masks or not k.endswith("_mask")}))
        metrics = policy.train(data, None, gbs=len(data["input_ids"]))["all_mb_metrics"]
        assert metrics["images/masked_samples"] == [masked] and data["sample_mask"][0] == 1 - masked
    assert all(logits(learner_model, each).isfinite().all() for each in policy.worker_group.received)
    assert all(torch.equal(each["input_ids"], as_text["input_ids"]) for each in policy.worker_group.received[2:])


def test_odd_rows_that_stock_gets_right_pass(checkpoint):
    policy, log = checkpoint.policy(), checkpoint.rollout([WIDE, SQUARE])
    unframed = with_ids(log, [token for token in log[0]["token_ids"].tolist() if token not in (OPEN, CLOSE)])
    among_labels = [job.message([2]), log[0] | {"role": "assistant", "generation_logprobs": log[0]["token_ids"] * 0.0}]
    spelled_out = [job.message([2, OPEN, IMAGE, CLOSE]), job.message([6], "assistant")]
    assert job.step(policy, job.train_data([unframed, among_labels, spelled_out])) == {"count_matched": 4}


@pytest.mark.parametrize("form", ["sound", "no geometry"])
def test_an_unknown_form_gets_one_warning_and_runs(checkpoint, form, warnings):
    policy, log = checkpoint.policy(), changed(checkpoint, "short")
    if form == "sound":
        log[0]["input_features"] = log[0].pop("pixel_values")
    log[0] = {key: value for key, value in log[0].items() if key not in ("image_grid_thw", "image_position_ids")}
    data = job.train_data([log, log])
    assert job.step(policy, data) == {} and warnings().count("are not checked") == 1
    assert torch.equal(policy.worker_group.received[-1]["input_ids"], data["input_ids"])


def test_another_generator_keeps_stocks_pictures(checkpoint):
    before = checkpoint.prompt([data_url(phone_photo())])["message_log"][0]
    checkpoint.policy(generator="sglang")
    after = checkpoint.prompt([data_url(phone_photo())])["message_log"][0]
    assert torch.equal(before["pixel_values"].as_tensor(), after["pixel_values"].as_tensor())


def test_a_teacher_without_a_processor_gets_no_field_of_ours(checkpoint):
    checkpoint.policy()
    data, teacher = job.train_data([checkpoint.rollout([WIDE])]), job.policy(None, init_optimizer=False)
    teacher.get_logprobs(data)
    assert teacher.worker_group.received[0].keys() == data.keys() - set(FIELDS) != data.keys()


def test_a_config_that_cannot_be_read_runs_as_on_stock(checkpoint, tmp_path, warnings):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": checkpoint.config.model_type}))
    policy = checkpoint.policy({"model_name": str(tmp_path)})
    assert job.step(policy, job.train_data([changed(checkpoint, "short")])) == {}
    assert "NOT PROTECTED" in warnings() and not settings.job()


def test_a_changed_nemo_rl_runs_as_on_stock(checkpoint, warnings, monkeypatch):
    grpo = job.rl("algorithms.grpo")
    with stock(), monkeypatch.context() as changes:
        changes.delattr(grpo, "refit_policy_generation")
        nemo_automodel_patch.apply()
        assert job.step(checkpoint.policy(), job.train_data([changed(checkpoint, "short")])) == {}
        nemo_automodel_patch.revert()
    assert "NOT PROTECTED" in warnings() and "`refit_policy_generation` is gone" in warnings()


def test_a_family_that_is_turned_off_is_left_alone(checkpoint, warnings, monkeypatch, caplog):
    before = checkpoint.prompt([data_url(phone_photo())])["message_log"][0]
    monkeypatch.setenv(settings.FAMILIES_OFF, "gemma4" if "gemma" in checkpoint.config.model_type else "qwen-vl")
    with caplog.at_level(logging.INFO, "nemo_rl.images"):
        policy = checkpoint.policy()
        assert job.step(policy, job.train_data([changed(checkpoint, "short")])) == {}
    after = checkpoint.prompt([data_url(phone_photo())])["message_log"][0]
    assert after.keys() == before.keys() and not warnings() and "nemo-automodel-patch" not in caplog.text
    assert torch.equal(before["pixel_values"].as_tensor(), after["pixel_values"].as_tensor())


def test_a_policy_without_a_processor_gets_a_warning(checkpoint, warnings):
    policy = job.policy(None, {"model_name": str(checkpoint.folder)})
    assert job.step(policy, job.train_data([checkpoint.rollout([WIDE])])) == {}
    assert "built without a processor" in warnings()


def test_a_fine_tuning_row_is_named_by_its_index(checkpoint, monkeypatch):
    policy, processors = checkpoint.policy(generator=None), job.rl("data.processors")
    monkeypatch.setattr(processors, "get_formatted_message_log", lambda messages, *args, **options: messages)
    row = {"task_name": "", "messages": changed(checkpoint, "short")}
    data = job.train_data([processors.sft_processor(row, None, checkpoint.processor, 1000, 41)["message_log"]])
    with pytest.raises(AlignmentError, match="sample 0 is row 41 of the dataset"):
        policy.train(data, None, gbs=1)


@pytest.mark.parametrize(("learner", "masked"), [({}, 0), (job.MEGATRON, 1)], ids=["automodel", "megatron"])
def test_gemmas_moe_keeps_a_sampled_placeholder_on_automodel(learner, masked, tmp_path):
    """AutoModel's class finds its slots by their token type, so stock trains such a row rightly."""
    checkpoint = Checkpoint("gemma4", tmp_path)
    checkpoint.config.text_config.enable_moe_block = True
    checkpoint.config.save_pretrained(tmp_path)
    policy, data = checkpoint.policy(learner), job.train_data([checkpoint.rollout([WIDE], [6, IMAGE])])
    assert job.step(policy, data).get("masked_samples", 0) == masked


@pytest.mark.skipif(not job.REAL, reason="the stand-in takes no sound")
def test_qwens_omni_has_its_images_checked_and_its_sound_left_alone(tmp_path, warnings):
    checkpoint = Checkpoint("qwen2.5-omni", tmp_path)
    sound = [{"type": "audio", "audio": np.sin(np.arange(8000, dtype=np.float32))}]
    with stock():
        before = checkpoint.rollout([], others=sound)
    policy = checkpoint.policy(job.MEGATRON)
    logs = [checkpoint.rollout(images, others=sound) for images in ([], [data_url(phone_photo())])]
    assert logs[0][0].keys() == {*before[0], "media_sources"}  # which marks every row that passed our loader
    assert torch.equal(logs[0][0]["input_features"].as_tensor(), before[0]["input_features"].as_tensor())
    assert job.step(policy, job.train_data(logs)) == {"count_matched": 1, "repaired": 1}
    assert warnings().count("are not checked") == 1 and "input_features" in warnings()


@pytest.mark.parametrize("turned", [False, True])
def test_a_prompt_from_another_data_processor_trains_unless_vllm_changes_its_picture(checkpoint, turned):
    with stock():
        datum = checkpoint.prompt([Image.open(io.BytesIO(phone_photo())) if turned else WIDE])
    policy = checkpoint.policy()
    engine = job.scripted_engine(datum["message_log"][0]["token_ids"].tolist())
    job.respond(job.generation(engine, None), job.batch_of([datum]))
    if turned:
        with pytest.raises(AlignmentError) as caught:
            job.step(policy, job.train_data([datum["message_log"]]))
        assert caught.value.code == "other-data-processor"
    else:
        assert job.step(policy, job.train_data([datum["message_log"]])) == {"count_matched": 1} and policy.protected


def test_workers_without_the_package_stop_a_job_whose_positions_it_corrects(checkpoint, monkeypatch):
    monkeypatch.setattr(nemo_automodel_patch, "__version__", None)  # as a worker reports a missing one
    if "qwen" in checkpoint.config.model_type:
        with pytest.raises(UnsupportedUpstreamError, match="not live in 1 of 1 policy worker"):
            checkpoint.policy()
    policy = checkpoint.policy(job.MEGATRON if "qwen" in checkpoint.config.model_type else {})
    assert job.step(policy, job.train_data([checkpoint.rollout([WIDE])])) == {"count_matched": 1}
