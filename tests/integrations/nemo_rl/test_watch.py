"""The driver judges each step's log-probs, and says once when they stand out."""

import math

import pytest
import torch

from nemo_automodel_patch import settings
from tests.integrations.nemo_rl.test_policy import broken
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_job import message
from tests.support.omni import framed
from tests.support.vllm_images import photo

ANSWER = 40


def rollout(kind, word=5):
    tokens, size = {"healthy": (300, (480, 640)), "shrunk": (494, (768, 1024)), "text": (0, None)}[kind]
    question = message([*framed(tokens), word], images=[photo(*size)]) if size else message([word] * 3)
    return [question, message([6] * ANSWER, "assistant")]


def scored(logs, differences, masked=()):
    """A batch in which each row's sampled tokens are off by its difference, and the prompts by much more."""
    data = job.train_data(logs, masked)
    data["generation_logprobs"] = -2.0 * data["token_mask"]
    off = torch.where(data["token_mask"] != 0, torch.tensor(differences)[:, None], 9)
    data["prev_logprobs"] = data["generation_logprobs"] - off
    return data


def watched(metrics):
    return {name.removeprefix("logprob_error/"): value for name, value in metrics.items() if "logprob" in name}


@pytest.mark.parametrize("learner", [job.MEGATRON, None], ids=["Megatron", "AutoModel"])
def test_the_error_is_logged_for_media_repaired_media_and_text(learner, monkeypatch):
    monkeypatch.setenv(settings.MAX_MASKED, "0.25")
    policy = job.gym_policy(learner)
    logs = [rollout("healthy"), rollout("shrunk"), rollout("text"), rollout("healthy"), broken()]
    found = watched(job.step(policy, scored(logs, [0.1, 0.3, -0.2, 4, 7], masked=[3])))
    expected = {"media": (math.exp(0.1) + math.exp(0.3)) / 2, "repaired": math.exp(0.3), "text": math.exp(0.2)}
    assert found == pytest.approx(expected)


def test_a_jump_is_said_once_in_its_step_with_the_worst_samples(warnings):
    policy, said = job.gym_policy(), []
    for error in (0.006, 0.007, 0.03, 0.03, 0.006):  # all far below the limit
        logs = [rollout("healthy", word) for word in range(5, 13)]
        metrics = watched(job.step(policy, scored(logs, [error * (1 + 0.2 * (row == 6)) for row in range(8)])))
        said.append((warnings().count("log-prob error"), metrics.get("stands_out", 0)))
    assert said == [(0, 0), (0, 0), (1, 1), (1, 1), (1, 0)]
    assert "has JUMPED" in warnings() and "refit" in warnings() and "samples:\n  sample 6: error 1.037" in warnings()


def test_rows_that_we_masked_are_no_evidence_and_those_that_nemo_rl_masked_are(monkeypatch, warnings):
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    policy = job.gym_policy()
    logs = [rollout("healthy", word) for word in range(5, 13)]
    unfit = [[*broken()[:-1], message([6] * ANSWER, "assistant")] for _ in range(2)]
    job.step(policy, scored(logs + unfit, [0.01] * 8 + [2, 2]))
    assert "log-prob" not in warnings()
    logs = [rollout("healthy", word) for word in range(5, 15)]
    job.step(policy, scored(logs, [0.01] * 8 + [2, 2], masked=[8, 9]))
    assert "some rows with media are wrong" in warnings() and "Masking kept 2" in warnings()


@pytest.mark.parametrize(
    ("spoil", "why"), [(torch.zeros_like, "force_on_policy_ratio"), (torch.Tensor.tolist, "AttributeError")]
)
def test_a_job_that_cannot_be_watched_says_so_once_and_trains(spoil, why, warnings):
    policy = job.gym_policy()
    for _ in range(2):
        data = scored([rollout("healthy")], [0.1])
        data["prev_logprobs"] = spoil(data["prev_logprobs"])
        assert job.step(policy, data) == {"geometry_reproduced": 1}
    assert warnings().count("log-probs are NOT watched") == 1 and why in warnings()
