"""A job in report mode sends its workers what stock sends, whatever is wrong with its media or with this package."""

import importlib
import inspect
import pkgutil
from unittest import mock

import pytest
import torch

from nemo_automodel_patch import settings
from nemo_automodel_patch.integrations import nemo_rl as ours
from tests.integrations.nemo_rl.test_policy import broken, healthy, shrunk
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_checked import Checkpoint
from tests.support.omni import IMAGE, framed, stock
from tests.support.vllm_images import data_url, logo, phone_photo, photo, url

LEARNERS = pytest.mark.parametrize("learner", [job.MEGATRON, {}], ids=["Megatron", "AutoModel"])


def on_gym(source, slots, *, deduplicated=False, requested=None):
    prompt = job.gym_prompts([requested or source], 1)[0] if deduplicated else None
    return job.gym_rollout([([source], framed(slots), [6])], prompt=prompt, requested=requested and [requested])


def on_the_plain_path(engines_ids, image):
    batch = job.plain_prompts([([image], "w3")])
    job.respond(job.generation(job.scripted_engine(engines_ids), None), batch)
    return batch["message_log"][0]


FAULTS = {
    "none": (healthy, None),
    "shrunk": (shrunk, ("repair", "resized", 1)),
    "turned": (lambda: on_gym(data_url(phone_photo(), "jpeg"), 300), ("repair", "transposed", 1)),
    "transparent": (lambda: on_gym(data_url(logo()), 256, deduplicated=True), ("repair", "processed-differently", 1)),
    "replaced by the agent": (
        lambda: on_gym(url(480, 640, 1), 300, deduplicated=True, requested=url(480, 640, 2)),
        ("repair", "processed-differently", 1),
    ),
    "beyond repair": (broken, ("refuse", "impossible-count", 3)),
}


def run(learner, *makers, start=job.gym_policy):
    """The step's metrics, and every batch that the workers got."""
    settings.set_job("")
    policy = start(learner)
    metrics = job.step(policy, job.train_data([make() for make in makers]))
    return metrics, list(map(job.as_tensors, policy.worker_group.received))


@LEARNERS
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_counted_by_its_cause_and_left_alone(learner, fault, report_mode, warnings, monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "1")
    make, counted = FAULTS[fault]
    with stock():
        _, expected = run(learner, healthy, make)
    metrics, found = run(learner, healthy, make)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if counted is None:
        assert metrics == {"geometry_reproduced": 2} and not report_mode and not warnings()
        return
    verb, cause, number = counted
    assert metrics == {"geometry_reproduced": 1, f"would_{verb}": number}
    assert report_mode == {(verb, "image", cause): number} and f"({cause}): sample 1" in warnings()


@pytest.mark.parametrize(("learner", "verb"), [(job.MEGATRON, "refuse"), ({}, "repair")], ids=["Megatron", "AutoModel"])
def test_a_sampled_placeholder_counts_as_enforcing_would_treat_it(learner, verb, report_mode):
    run(learner, lambda: [healthy()[0], job.message([6, IMAGE], "assistant")])
    assert report_mode == {(verb, "image", "stray-placeholder"): 1}


def test_a_row_that_nemo_rl_then_masks_for_its_log_prob_error_still_counts(report_mode):
    policy, data = job.gym_policy(), job.train_data([shrunk(), broken()])
    policy.get_logprobs(data)
    data["sample_mask"][:] = 0
    assert job.step(policy, data) == {"would_repair": 1, "would_refuse": 3}


def test_a_checked_familys_picture_is_counted_and_left_alone(tmp_path, report_mode):
    checkpoint = Checkpoint("qwen2.5-vl", tmp_path)

    def sent():
        policy = checkpoint.policy()
        metrics = job.step(policy, job.train_data([checkpoint.rollout([data_url(phone_photo())])]))
        return metrics, job.as_tensors(policy.worker_group.received[-1])

    with stock():
        _, expected = sent()
    metrics, found = sent()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert metrics == {"would_repair": 1}


def test_the_summary_lists_what_is_off_and_never_says_protected(report_mode, caplog):
    policy = job.gym_policy(job.MEGATRON)
    job.step(policy, job.train_data([healthy()]))
    assert "  off  giving the learner the generator's ids and media" in caplog.text and "\nREPORT MODE" in caplog.text
    assert "PROTECTED" not in caplog.text and "  yes  " not in caplog.text and not policy.protected


def test_what_would_stop_the_job_at_its_start_is_counted(report_mode, monkeypatch):
    monkeypatch.setattr("nemo_automodel_patch.__version__", None)  # as a worker reports a missing package
    monkeypatch.setenv(settings.RESIZE, "float32")
    assert run({}, shrunk)[0] == {"would_repair": 1} and report_mode["refuse", "job", "unsupported"] == 2


def own_functions():
    """(module, name) for each function of this package that the integration has among its globals."""
    names = (each.name for each in pkgutil.walk_packages(ours.__path__, f"{ours.__name__}."))
    for module in map(importlib.import_module, names):
        for name, value in vars(module).items():
            if inspect.isfunction(value) and value.__module__.startswith("nemo_automodel_patch."):
                yield module, name


@LEARNERS
def test_a_bug_in_any_one_function_of_ours_changes_nothing(learner, report_mode, monkeypatch):
    monkeypatch.setattr(job.Processor.image_processor, "min_num_patches", 4)
    small = url(96, 128)
    gym = lambda: on_gym(small, 6), lambda: on_gym(small, 5), lambda: on_gym(small, 12, deduplicated=True)
    plain = [lambda slots=slots: on_the_plain_path([*framed(slots)[1:-1], 3], photo(96, 128)) for slots in (6, 12)]

    def both():
        return run(learner, *gym)[1] + run(learner, *plain, start=job.plain_policy)[1]

    with stock():
        expected = both()
    reached = 0
    for module, name in own_functions():
        if name in ("without_our_fields", "_stocks_part"):  # these only delete keys
            continue
        with mock.patch.object(module, name, side_effect=RuntimeError(name)) as bug:
            found = both()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")
        reached += bug.called
    assert reached > 40


@LEARNERS
@pytest.mark.parametrize(
    ("ids", "image", "counted"),
    [
        ([1, *framed(300)[1:-1], 3], photo(480, 640), ("repair", "prompt-differs")),
        ([*framed(300)[1:-1], 3], data_url(phone_photo()), ("repair", "transposed")),
        ([*framed(266)[1:-1], 3], photo(480, 640), ("refuse", "sized-differently")),
    ],
    ids=["other text", "turned", "another size"],
)
def test_a_fault_of_the_plain_path_is_counted_and_left_alone(learner, ids, image, counted, report_mode):
    def sent():
        return run(learner, lambda: on_the_plain_path(ids, image), start=job.plain_policy)

    with stock():
        _, expected = sent()
    metrics, found = sent()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert metrics == {f"would_{counted[0]}": 1} and report_mode == {(counted[0], "image", counted[1]): 1}
