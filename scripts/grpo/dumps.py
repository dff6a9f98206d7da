"""Writes a step as NeMo-RL's logger would, once for the run and once for each control, for `diagnose` to read."""

import json
from pathlib import Path

from messages import Sample

# Of one microbatch, the learner's log-prob of each sampled token: by `mismatch_kl`, or by a control's name.
Scores = dict[str, list[float]]
RARE = 2  # the one microbatch of a step in which the control `rare` swaps images


def write(folder: Path, step: int, microbatches: list[list[Sample]], scores: list[Scores]) -> None:
    samples = [each for microbatch in microbatches for each in microbatch]
    for name in scores[0]:
        control = "healthy" if name == "mismatch_kl" else name.removeprefix("kl_")
        _write(folder / control, step, samples, [each[name] for each in scores])
    rare = [each["kl_swapped" if index == RARE else "mismatch_kl"] for index, each in enumerate(scores)]
    _write(folder / "rare", step, samples, rare)


def _write(folder: Path, step: int, samples: list[Sample], logprobs: list[list[float]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    learner = (value for microbatch in logprobs for value in microbatch)
    width = max(len(each.prompt) + len(each.response) for each in samples)
    with (folder / f"train_data_step{step}.jsonl").open("w") as file:
        for index, each in enumerate(samples):
            length = len(each.prompt) + len(each.response)
            before, after = [0] * len(each.prompt), [0] * (width - length)
            row = {
                "input_lengths": length,
                "token_ids": each.prompt + each.response + after,
                "token_loss_mask": before + [1] * len(each.response) + after,
                "sample_loss_mask": 1.0,
                "advantages": [each.advantage] * width,
                "generation_logprobs": before + each.logprobs + after,
                "prev_logprobs": before + [next(learner) for _ in each.response] + after,
            }
            print(json.dumps({name: [value] for name, value in row.items()} | {"idx": index}), file=file)
