"""NeMo-RL's training dumps: a writer, and a simulation of rollouts of real length with heavy-tailed noise."""

import json
from typing import NamedTuple

import numpy as np

from nemo_automodel_patch.cli.main import main

OMNI = (19, 18, 20)  # start, placeholder, end
# The noise on the logits that gives NeMo-RL's error at each end of the range of healthy runs.
QUIET, NOISY = 0.09, 0.167


class Rollout(NamedTuple):
    ids: list
    sampled: list
    generator: list
    learner: list
    weight: float = 1.0
    content: object = ""


def prompt(*images, frame=OMNI, words=(1001, 1002)):
    start, placeholder, end = frame
    return [1, *(token for size in images for token in (start, *[placeholder] * size, end)), *words]


def rollout(given, differences, **fields):
    """`differences` are the learner's log-probs less the generator's."""
    zeros, generator = [0] * len(given), [-1.0] * len(differences)
    learner = [-1.0 + each for each in differences]
    ids = given + list(range(2000, 2000 + len(differences)))
    return Rollout(ids, zeros + [1] * len(differences), zeros + generator, zeros + learner, **fields)


def joined(*turns):
    return Rollout(*([value for turn in turns for value in turn[field]] for field in range(4)))


def columns(rollouts):
    """What GRPO hands its logger."""
    width = max(len(each.ids) for each in rollouts)

    def padded(field):
        return [getattr(each, field) + [0] * (width - len(each.ids)) for each in rollouts]

    return {
        "content": [[each.content, "an answer"] for each in rollouts],
        "rewards": [0.0] * len(rollouts),
        "input_lengths": [len(each.ids) for each in rollouts],
        "token_ids": padded("ids"),
        "token_loss_mask": padded("sampled"),
        "sample_loss_mask": [each.weight for each in rollouts],
        "advantages": [[0.0] * width] * len(rollouts),
        "generation_logprobs": padded("generator"),
        "prev_logprobs": padded("learner"),
    }


def write(folder, rollouts, step=1, without=(), **more):
    data = {name: values for name, values in (columns(rollouts) | more).items() if name not in without}
    rows = ({name: [values[index]] for name, values in data.items()} | {"idx": index} for index in range(len(rollouts)))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"train_data_step{step}.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def diagnose(capsys, *arguments):
    """The report, with the exit status under `status`."""
    capsys.readouterr()
    status = main(["diagnose", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out) | {"status": status}


def simulate(seed, noise, *, faults=lambda index, has_media: 0, prompts=32, length=150, text_every=4, spikes=2e-4):
    """A step of 8 rollouts a prompt. Tokens are sampled from logits, which the learner sees with Student's t noise.

    Prompts differ in length, in how sure the model is, and in noise. Rollouts share their noise until they part.
    `faults` gives the deviation of what a fault adds to a prompt's logits. `spikes` is the share of the tokens
    that the learner finds up to e^3 times less likely, whatever the generator thought.
    """
    rng, rollouts = np.random.default_rng(seed), []
    for index in range(prompts):
        has_media = not text_every or index % text_every > 0
        given = prompt(*[64] * has_media, words=rng.integers(1000, 9000, 5).tolist())
        sureness, scale = rng.lognormal(1.4, 0.4), noise * rng.lognormal(0, 0.25)
        usual = max(1, round(length * rng.lognormal(-0.3, 0.8)))
        shared = None
        for _ in range(8):
            size = max(1, round(usual * rng.lognormal(0, 0.3)))
            logits = -np.cumsum(np.roll(rng.exponential(sureness * 0.6 ** np.arange(6), (size, 6)), 1, axis=1), axis=1)
            seen = logits + scale * rng.standard_t(5, logits.shape)
            seen += faults(index, has_media) * rng.normal(size=logits.shape)
            if shared is None:
                shared = logits[:3], seen[:3]
            common = min(size, len(shared[0]))
            logits[:common], seen[:common] = shared[0][:common], shared[1][:common]
            choice = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
            generator, learner = (
                each[np.arange(size), choice] - np.logaddexp.reduce(each, axis=1) for each in (logits, seen)
            )
            learner -= (rng.random(size) < spikes) * rng.uniform(1, 3, size)
            zeros = [0] * len(given)
            logprobs = (zeros + each.round(5).tolist() for each in (generator, learner))
            rollouts.append(Rollout(given + (choice + 2000).tolist(), zeros + [1] * size, *logprobs))
    return rollouts
