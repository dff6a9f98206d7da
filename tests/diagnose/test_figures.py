"""The figures, against sums done by hand and against NeMo-RL's own logger and loss."""

import math
from types import SimpleNamespace

import pytest
import torch

from nemo_automodel_patch.tools.diagnose import report
from tests.support import nemo_rl_job as job
from tests.support.dumps import NOISY, columns, diagnose, joined, prompt, rollout, simulate, write


def test_the_error_is_over_the_tokens_that_were_trained_on(tmp_path, capsys):
    noisy_prompt = rollout(prompt(300), [0.1, -0.3])
    noisy_prompt.learner[3] = -9.0  # the learner scores the prompt too, and the generator does not
    rows = [noisy_prompt, rollout(prompt(), [2.0]), rollout(prompt(300), [-7.0], weight=0.0)]
    found = diagnose(capsys, write(tmp_path, rows))
    assert (found["rows"], found["masked_rows"]) == (3, 1)
    assert found["trained"] == pytest.approx(
        {
            "rows": 2,
            "tokens": 3,
            "large_errors": 0,
            "error": (math.exp(0.1) + math.exp(0.3) + math.exp(2)) / 3,
            "typical_error": math.exp((0.1 + 0.3 + 1) / 3),
            "mismatch_kl": sum(math.exp(d) - 1 - d for d in (0.1, -0.3, 2)) / 3,
        }
    )
    assert [row["index"] for row in found["worst"]] == [1, 0]
    assert [row["index"] for row in found["worst_masked"]] == [2]


def test_the_breakdowns(tmp_path, capsys):
    two_turns = joined(rollout(prompt(256), [0.1]), rollout(prompt(1000), [0.5, 0.5]))
    sound = rollout(prompt(40, frame=(28, 27, 29)), [0.3])
    rows = [two_turns, rollout(prompt(256), [0.2]), rollout(prompt(), [0.0]), sound, rollout(prompt(*[4] * 7), [0.4])]
    by = diagnose(capsys, write(tmp_path, rows, agent_ref=[{"name": name} for name in "abbbb"]))["by"]

    def gaps(name):
        return {label: round(math.log(each["typical_error"]), 3) for label, each in by[name].items()}

    assert gaps("media") == {"without media": 0, "with media": 0.333}
    assert gaps("kind") == {"image": 0.34, "sound": 0.3}
    assert gaps("images") == {"1": 0.2, "2": 0.367, "5-8": 0.4}
    assert gaps("image_tokens") == {"3-4": 0.4, "129-256": 0.2, "513-1024": 0.367}
    assert gaps("turn") == {"1": 0.2, "2": 0.5}
    assert gaps("agent") == {"a": 0.367, "b": 0.225}
    assert gaps("position") == {"1": 0.25, "2": 0.5}
    assert gaps("edge") == {"first token": 0.5, "last token": 0.5, "only token": 0.2}
    assert gaps("token") == {"2000": 0.25, "2001": 0.5} and by["token"]["2000"]["rows"] == 5


def test_positions_count_from_the_start_of_each_answer(tmp_path, capsys):
    row = joined(rollout(prompt(), [0.1] * 3), rollout(prompt(), [0.1] * 9))
    by = diagnose(capsys, write(tmp_path, [row]))["by"]
    tokens = {name: {label: each["tokens"] for label, each in by[name].items()} for name in ("position", "edge")}
    assert tokens["position"] == {"1": 2, "2": 2, "3-4": 3, "5-8": 4, "9-16": 1}
    assert tokens["edge"] == {"first token": 2, "inside": 8, "last token": 2}


def test_a_folders_steps_are_in_order_and_share_one_list_of_the_worst(tmp_path, capsys, monkeypatch):
    for step, errors in {10: [0.1, 0.6], 2: [0.5, 0.2, 0.7], 1: [0.3]}.items():
        last = write(tmp_path / "exp_001", [rollout(prompt(), [each]) for each in errors], step)
    (tmp_path / "exp_001" / "val_data_step0.jsonl").write_text('{"content": [[]], "idx": 0}')
    found = diagnose(capsys, tmp_path, last, "--worst", 3)
    assert [step["step"] for step in found["steps"]] == [1, 2, 10]
    assert [(row["step"], row["index"], row["line"]) for row in found["worst"]] == [(2, 2, 3), (10, 1, 2), (2, 0, 1)]
    monkeypatch.setattr(report, "_WORTH_A_POOL", 0)
    assert diagnose(capsys, tmp_path, last, "--worst", 3) == found


@pytest.mark.skipif(not job.REAL, reason="needs the real NeMo-RL")
@pytest.mark.parametrize("threshold", [None, 1.2])
def test_a_dump_from_nemo_rls_logger_gives_the_figures_of_its_loss(tmp_path, capsys, threshold):
    grpo = job.rl("algorithms.grpo")
    from nemo_rl.algorithms.loss import ClippedPGLossConfig, ClippedPGLossFn
    from nemo_rl.utils.logger import Logger

    # Two prompts are wrong, since one alone may be chance and names no cause.
    rows = simulate(0, NOISY, faults=lambda index, _: 2 * (index in (2, 5)), prompts=8, length=40)
    logged = columns(rows)
    names = {"token_mask": "token_loss_mask", "sample_mask": "sample_loss_mask"}
    names |= {name: name for name in ("advantages", "generation_logprobs", "prev_logprobs")}
    data = {name: torch.tensor(logged[column], dtype=torch.float32) for name, column in names.items()}
    sequences = grpo.compute_and_apply_seq_logprob_error_masking(data, torch.zeros(len(rows)), threshold)
    logged["sample_loss_mask"] = data["sample_mask"].tolist()
    Logger.log_batched_dict_as_jsonl(SimpleNamespace(base_log_dir=tmp_path), logged, "train_data_step1.jsonl")

    tokens = (data["token_mask"][:, 1:] * data["sample_mask"][:, None]).sum()
    loss = ClippedPGLossFn(ClippedPGLossConfig(reference_policy_kl_penalty=0))
    _, metrics = loss(data["prev_logprobs"][:, 1:], data, data["sample_mask"].sum(), tokens)
    found = diagnose(capsys, tmp_path)
    assert found["trained"]["error"] == pytest.approx(metrics["token_mult_prob_error"], rel=1e-5)
    assert found["trained"]["mismatch_kl"] == pytest.approx(metrics["gen_kl_error"], rel=1e-4)
    assert found["worst"][0]["error"] == pytest.approx(sequences["max_seq_mult_prob_error_after_mask"], rel=1e-5)
    assert found["masked_rows"] == sequences["num_masked_seqs"] and bool(found["masked_rows"]) == bool(threshold)
    assert found["verdict"]["code"] == "some-media-rows"

    ours = write(tmp_path / "ours", rows, sample_loss_mask=logged["sample_loss_mask"])
    assert ours.read_bytes() == (tmp_path / ours.name).read_bytes()  # so the other tests' dumps are true to form
