"""What watching a step's log-probs costs NeMo-RL's driver, beside the dump that the driver writes in each step."""

import json
import time
from functools import partial

import torch
from common import parser, show, time_in_turns

from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.integrations.nemo_rl.logprobs import samples_of
from nemo_automodel_patch.integrations.nemo_rl.rows import Row
from nemo_automodel_patch.logprobs.watch import Watch

ROLLOUTS = 16  # of a prompt
STEPS = [(16, 300, 16), (512, 3400, 200), (2048, 4096, 4096)]  # rows, and the tokens of a prompt and of an answer
FAMILY = NemotronOmni.of_config({})


def batch_of(rows: int, prompt: int, answer: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(100, 100_000, (rows // ROLLOUTS, prompt + answer)).repeat_interleave(ROLLOUTS, 0)
    ids[:, 20 : prompt - 20] = FAMILY.tokens["image"].placeholder
    sampled = (torch.arange(prompt + answer) >= prompt).expand(rows, -1).long()
    generator = -torch.rand(ids.shape) * sampled
    scores = {"generation_logprobs": generator, "prev_logprobs": generator + 0.01 * torch.randn(ids.shape)}
    return {"input_ids": ids, "token_mask": sampled, "sample_mask": torch.ones(rows), **scores}


def watched(batch: dict[str, torch.Tensor]) -> None:
    rows = [Row(index, has_media=True) for index in range(len(batch["input_ids"]))]
    assert "logprob_error/media" in Watch().step(samples_of(batch, rows, FAMILY))


def dumped(batch: dict[str, torch.Tensor]) -> None:
    """Less than NeMo-RL does for its dump: that also has the advantages and the text, and is written to a file."""
    for row in range(len(batch["input_ids"])):
        json.dumps({name: values[row].tolist() for name, values in batch.items()})


if __name__ == "__main__":
    options = parser(__doc__, repeats=3).parse_args()
    for size in STEPS:
        works = {"the watch": partial(watched, batch := batch_of(*size)), "the dump": partial(dumped, batch)}
        timings = time_in_turns(works, options.repeats, warm_up=0, clock=time.process_time)
        show("{} rows of {} + {} tokens".format(*size), timings)
