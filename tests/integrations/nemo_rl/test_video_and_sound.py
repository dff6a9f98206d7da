"""Gym's video and the plain path's sound, from a real vLLM engine to each learner."""

import functools

import pytest
import torch

from nemo_automodel_patch import AlignmentError, reporting, settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from tests.support import nemo_rl_job as job
from tests.support import nemo_rl_media as media
from tests.support import vllm_engine, vllm_media
from tests.support.media_files import frames, waveform
from tests.support.omni import IMAGE, SOUND, framed, stock

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("local_actors")]

VIDEO = {"generation": {"backend": "vllm", "vllm_cfg": {"video": {"num_frames": 32}}}}
SOUNDS_ALLOWED = {"generation": {"backend": "vllm", "vllm_kwargs": {"limit_mm_per_prompt": {"audio": 1}}}}
LEARNERS = pytest.mark.parametrize("learner", [job.MEGATRON, {}], ids=["Megatron", "AutoModel"])


@functools.cache
def engine(**options):
    return vllm_engine.start(vllm_media.checkpoint(), mm_processor_cache_gb=0, **options)


def begin(config, **options):
    """A job up to its first rollout."""
    settings.set_job("")
    start = job.gym_policy if "video" in config.get("generation", {}).get("vllm_cfg", {}) else job.plain_policy
    policy = start(config, media.processor())
    job.vllm_generation([engine(**options)[0]]).prepare_for_generation()
    return policy


def step(policy, data):
    """The step's metrics that are not zero, and what the learner's worker was sent."""
    return job.step(policy, data), policy.worker_group.received[-1]


def generated(video, numbers=None):
    """vLLM's ids and frames."""
    metadata = {"fps": 1.0, "frames_indices": numbers or list(range(len(video)))}
    output, (item,) = vllm_media.generate(*engine(), "<video>", video=[(video, metadata)])
    return output.prompt_token_ids, vllm_media.tower_frames(item)


@LEARNERS
@pytest.mark.parametrize(("length", "target"), [(5, 24), (4, 96), (1, 24)], ids=["odd", "other target", "one frame"])
def test_the_learner_gets_vllms_frames(learner, length, target, model, tmp_path):
    video = frames(length)
    ids, expected = generated(video)

    def data():
        return job.train_data([media.video_rollout(media.video_prompt(video, tmp_path, target), ids)])

    with stock():
        before = data()["pixel_values"].as_tensor()
    was_right = length > 1 and torch.equal(before, expected.bfloat16())
    assert not was_right or (length, target) == (5, 24)  # and not even then, where vLLM resizes in uint8

    metrics, sent = step(begin(learner | VIDEO), data())
    assert metrics == {"videos/geometry_reproduced": 1} | ({} if was_right else {"videos/repaired": 1})
    assert torch.equal(sent["pixel_values"].as_tensor(), expected.bfloat16().expand(max(length, 2), -1, -1, -1))
    assert sent["num_frames"].as_tensor().tolist() == [max(length, 2)]
    if not learner:
        assert [each.shape for each in job.forward(model, sent).images] == [(6, 64, 96)] * -(-length // 2)


@LEARNERS
def test_other_frames_of_equal_counts_are_refused_or_masked(learner, model, tmp_path, monkeypatch):
    def data():
        rollouts = [generated(frames(4))[0], generated(frames(4), [0, 1, 2, 4])[0]]
        return job.train_data([media.video_rollout(media.video_prompt(frames(4), tmp_path), ids) for ids in rollouts])

    with pytest.raises(AlignmentError, match="sample 1, turn 0, tubelet 1: vLLM wrote other timestamps") as raised:
        step(begin(learner | VIDEO), data())
    assert raised.value.code == "other-frames"

    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    metrics, sent = step(begin(learner | VIDEO), data())
    assert (metrics["videos/masked"], metrics["masked_samples"], metrics["videos/geometry_reproduced"]) == (1, 1, 1)
    if learner:
        assert (sent["input_ids"] == IMAGE).sum(dim=1).tolist() == [12, 0] and len(sent["imgs_sizes"].as_tensor()) == 4
    else:  # the masked video is still encoded, and as a video, so that ranks keep equal collectives
        assert [each.shape for each in job.forward(model, sent).images] == [(6, 64, 96)] * 4


def test_a_frame_that_changes_on_the_way_breaks_the_seal(model, tmp_path):
    policy = begin(VIDEO)
    data = job.train_data([media.video_rollout(media.video_prompt(frames(4), tmp_path), generated(frames(4))[0])])
    next(data["pixel_values"].iter_logical_segments())[3, 0, 5, 5] += 0.1
    with pytest.raises(AlignmentError, match="have changed since they were sealed"):
        job.forward(model, step(policy, data)[1])


def unrecorded(ids):
    """Five frames of 64x96, from a route that we do not wrap."""
    packed, log = job.rl("data.multimodal_utils").PackedTensor, [job.message(ids), job.message([6], "assistant")]
    log[0]["pixel_values"] = packed(torch.zeros(5, 3, 64, 96), 0, pad_to_max_shape=True)
    log[0] |= {"imgs_sizes": packed(torch.tensor([[64, 96]] * 5), 0), "num_frames": packed(torch.tensor([5]), 0)}
    return log


@LEARNERS
def test_video_without_a_record_is_counted_and_said_to_be_no_more(learner, warnings):
    assert step(begin(learner), job.train_data([unrecorded(framed(6, 6, 6))]))[0] == {"videos/count_matched": 1}
    assert "Some videos are only counted" in warnings()
    with pytest.raises(AlignmentError, match="tubelet 1: 4 placeholders"):
        step(begin(learner), job.train_data([unrecorded(framed(6, 4, 8))]))
    with pytest.raises(AlignmentError, match="Nothing shows that the video is the generator's"):  # on Gym, it must
        step(begin(learner | VIDEO), job.train_data([unrecorded(framed(6, 6, 6))]))


def test_report_mode_leaves_stocks_frames_and_counts_them(tmp_path, report_mode):
    ids, _ = generated(frames(4))

    def sent():
        policy = begin(job.MEGATRON | VIDEO)
        return step(policy, job.train_data([media.video_rollout(media.video_prompt(frames(4), tmp_path, 96), ids)]))

    with stock():
        _, expected = sent()
    metrics, found = sent()
    assert metrics == {"videos/would_repair": 1} and report_mode == {("repair", "video", "resized"): 1}
    torch.testing.assert_close(job.as_tensors(found), job.as_tensors(expected), rtol=0, atol=0)


def test_a_masked_video_that_was_cut_to_four_tokens_runs(model):
    policy, data = begin({}), job.train_data([unrecorded(framed(6, 6, 6)[:2])], masked=[0])
    ids, sent = data["input_ids"].clone(), step(policy, data)[1]
    logits = job.forward(model, sent).logits
    assert logits.isfinite().all() and logits.shape[:2] == ids.shape
    assert sent["sample_mask"].tolist() == [0] and torch.equal(data["input_ids"], ids)


def test_pruning_stops_a_job_with_video_before_its_first_step():
    pruned = {"generation": VIDEO["generation"] | {"vllm_kwargs": {"video_pruning_rate": 0.5}}}
    with pytest.raises(
        UnsupportedUpstreamError, match=r"set `policy\.generation\.vllm_kwargs\.video_pruning_rate` to 0"
    ):
        job.policy(media.processor(), pruned)
    with pytest.raises(UnsupportedUpstreamError, match=r"`video_pruning_rate` is 0\.5"):
        begin(VIDEO, video_pruning_rate=0.5)  # where the config does not show it
    begin({}, video_pruning_rate=0.5)  # a job without video is none the worse for it


SOUNDS = [[waveform(45 * 16000).astype("float64")], [waveform(2560, seed=1), waveform(9000, seed=2)]]


def heard(rows=SOUNDS):
    """A batch for training, with vLLM's ids and features for each row."""
    (llm, core), batch = engine(), media.sound_prompts(*rows)
    job.respond(job.generation(llm, vllm_engine.one_token()), batch)
    return job.train_data(batch["message_log"]), core.requests[-len(rows) :]


@LEARNERS
def test_the_learner_gets_vllms_clips_and_ids(learner, model):
    with stock(), pytest.raises(AttributeError, match="feature_extractor"):
        heard()

    policy = begin(learner)
    data, requests = heard()
    metrics, sent = step(policy, data)
    assert metrics == {"sounds/pixels_verified": 3, "sounds/repaired": 3} and "input_features" not in sent
    for row, request in enumerate(requests):
        assert sent["input_ids"][row, : len(request.prompt_token_ids)].tolist() == request.prompt_token_ids
    fields = [feature.data.get_data() for request in requests for feature in request.mm_features]
    clips = [
        pair
        for each in fields
        for pair in zip(each["input_audio_features"], each["feature_attention_mask"], strict=True)
    ]
    features = sent["sound_clips" if learner else "sound_features"].as_tensor()
    lengths = sent["sound_length"].as_tensor() if learner else sent["sound_attention_mask"].as_tensor().sum(dim=1)
    for ours, length, (theirs, mask) in zip(features, lengths, clips, strict=True):
        assert torch.equal(ours[:length], theirs[mask])
    if not learner:
        assert job.forward(model, sent).logits.isfinite().all()


def test_a_sound_that_cannot_be_rebuilt_is_masked_and_taken_out_for_megatron(monkeypatch):
    from nemo_automodel_patch.media.sound import geometry as sound_geometry

    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    policy = begin(job.MEGATRON)
    job.respond(job.generation(engine()[0], vllm_engine.one_token()), batch := media.sound_prompts(*SOUNDS))
    monkeypatch.setattr(sound_geometry, "MAX_HOURS", 0.01)
    metrics, sent = step(policy, job.train_data(batch["message_log"]))
    assert (metrics["sounds/masked"], metrics["sounds/pixels_verified"], "masked" in metrics) == (1, 2, False)
    assert (sent["input_ids"] == SOUND).sum(dim=1).tolist() == [0, 9] and len(sent["sound_length"].as_tensor()) == 2


def test_a_sound_that_is_lost_on_the_way_to_megatron_is_refused():
    policy = begin(job.MEGATRON)
    data, _ = heard([SOUNDS[1][:1]])
    del data["sound_clips"], data["sound_length"]
    with pytest.raises(AlignmentError, match="but no clip") as raised:
        step(policy, data)
    assert raised.value.code == "media-missing"


@pytest.mark.parametrize(
    ("workers", "line"),
    [
        ("correct the encoder", "yes  the generator's sound"),
        ("have not corrected it", "no   the generator's sound: no policy worker has done its part"),
        ("do not answer", "no   the generator's sound: the policy workers could not be asked"),
    ],
)
def test_megatrons_sound_is_protected_once_its_workers_say_so(workers, line, caplog):
    caplog.set_level("INFO", "nemo_rl.images")
    policy = begin(job.MEGATRON_WITHOUT_OVERLAP | SOUNDS_ALLOWED)
    if workers == "correct the encoder":
        reporting.performed[reporting.SOUND_ENCODER] += 1
    if workers == "do not answer":
        send = policy.worker_group.run_all_workers_sharded_data

        def send_and_fall_silent(*args, **options):
            policy.worker_group.workers[0].__ray_call__ = None
            return send(*args, **options)

        policy.worker_group.run_all_workers_sharded_data = send_and_fall_silent
    step(policy, heard([SOUNDS[1][:1]])[0])
    assert line in caplog.text and policy.protected == line.startswith("yes")


def test_a_sound_that_changes_on_the_way_breaks_the_seal(model):
    _, sent = step(begin({}), heard([SOUNDS[1], SOUNDS[1][:1]])[0])
    next(sent["sound_features"].iter_logical_segments())[1, 3, 3] += 0.1
    with pytest.raises(AlignmentError, match="sound 1: the shape is right, but some values have changed"):
        job.forward(model, sent)


def test_megatrons_workers_need_the_package_from_the_first_sound_on(monkeypatch):
    policy = begin(job.MEGATRON)
    monkeypatch.setattr("nemo_automodel_patch.__version__", None)  # as a worker reports a missing one
    step(policy, job.train_data([[job.message([5]), job.message([6], "assistant")]]))
    with pytest.raises(UnsupportedUpstreamError, match="not live in 1 of 1 policy worker"):
        step(policy, heard([SOUNDS[1][:1]])[0])
