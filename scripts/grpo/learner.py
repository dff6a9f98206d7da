"""The learner: our composite on two FSDP ranks. Rank 0 reports each step as a line of JSON."""

import quick_start  # noqa: F401

# isort: split
import json
import random
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, pstdev
from typing import Any

import controls
import dumps
import task
import torch
import torch.distributed as dist
from client import Client
from messages import Options, Sample
from nemo_automodel.components.moe.parallelizer import parallelize_model
from packing import IGNORE, pack
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from nemo_automodel_patch import NemotronHOmniForCausalLM

# Pictures in each request. A microbatch packs two requests' groups, so rank 0's first has no image.
PICTURES = [0, 0, 3, 1, 2, 3, 1, 2, 3, 2, 0, 3, 1, 1, 2, 3]
WARM_UP_RATE, RATE = 3e-3, 2e-3
WARM_UP_BATCHES = 20  # on each rank; the warm-up goes round them


def logprobs(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    output = model(**inputs, return_logprobs=True, temperature=task.TEMPERATURE)
    return output.logprobs[inputs["labels"] != IGNORE]


def warm_up(model: Any, client: Client, steps: int, rng: random.Random) -> None:
    """Teaches the model to see, by imitating a teacher who in the end guesses most colours: RL then has room."""
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], WARM_UP_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    batches = [client.prompts(2 * PICTURES) for _ in range(min(steps, WARM_UP_BATCHES))]
    for step in range(steps):
        samples, guessing = [], 0.7 if step >= 0.75 * steps else 0
        for each in batches[step % len(batches)][dist.get_rank() * len(PICTURES) :][: len(PICTURES)]:
            colours = each.problem.answer[:-1]
            said = [rng.choice(list(task.COLOURS)) if rng.random() < guessing else right for right in colours]
            samples.append(replace(each, response=[*said, task.END]))
        logprobs(model, pack(samples, client.settings)).mean().neg().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def with_advantages(group: list[Sample]) -> list[Sample]:
    """Gives each rollout GRPO's advantage: how its reward stands among its group's."""
    rewards = [task.reward(each.problem, each.response) for each in group]
    centre, spread = mean(rewards), pstdev(rewards) + 1e-6
    return [replace(each, advantage=(reward - centre) / spread) for each, reward in zip(group, rewards, strict=True)]


def train_step(
    model: Any, optimiser: Any, microbatches: list[list[Sample]], settings: Any, first_weights: list[torch.Tensor]
) -> list[dumps.Scores]:
    """One update. Returns each microbatch's log-probs of its sampled tokens, and the same under each control."""
    packed = [pack(samples, settings) for samples in microbatches]
    scores = []
    for samples, inputs in zip(microbatches, packed, strict=True):
        own = logprobs(model, inputs)
        ratio = (own.double() - sampled_logprobs(samples)).exp()
        advantages = torch.tensor([each.advantage for each in samples for _ in each.response])
        objective = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        (-objective.mean() / len(packed)).backward()
        scores.append({"mismatch_kl": own.tolist()})

    @torch.no_grad()
    def score(name: str, change: Any = lambda _, inputs: inputs) -> None:
        for found, samples, inputs in zip(scores, microbatches, packed, strict=True):
            found[name] = logprobs(model, change(samples, inputs)).tolist()

    score("kl_truncated", lambda samples, inputs: controls.truncated(model, samples, inputs, settings))
    score("kl_swapped", lambda _, inputs: controls.swapped(inputs))
    with controls.other_encoder(model):
        score("kl_encoder")
    with controls.other_weights(model, first_weights):
        score("kl_unrefitted")
    optimiser.step()
    optimiser.zero_grad()
    score("kl_stale")  # the learner is now a version ahead, as after a refit that is late
    return scores


def sampled_logprobs(samples: list[Sample]) -> torch.Tensor:
    return torch.tensor([value for each in samples for value in each.logprobs])


def of_both_ranks(scores: list[dumps.Scores]) -> list[dumps.Scores]:
    """Gathers both ranks' scores in the order of the step's microbatches, which they took in turn."""
    gathered: list[Any] = [None, None]
    dist.all_gather_object(gathered, scores)
    return [each for pair in zip(*gathered, strict=True) for each in pair]


def mismatch_kl(samples: list[Sample], learner: list[float]) -> float:
    d = torch.tensor(learner, dtype=torch.float64) - sampled_logprobs(samples)
    return float((d.expm1() - d).mean())


def figures(microbatches: list[list[Sample]], scores: list[dumps.Scores], settings: Any) -> dict[str, Any]:
    """What the command prints of one step."""
    samples = [each for microbatch in microbatches for each in microbatch]
    learner = {name: [value for each in scores for value in each[name]] for name in scores[0]}
    shrunk = [
        given < alone
        for each in samples
        if each.kind == "images"
        for given, alone in zip(each.token_counts, controls.unshrunk_counts(each.problem.files, settings), strict=True)
    ]
    return {
        "reward": mean(task.reward(each.problem, each.response) for each in samples),
        **{name: mismatch_kl(samples, values) for name, values in learner.items()},
        "trainable": len(learner["mismatch_kl"]) / sum(len(each.response) for each in samples),
        "rollouts": len(samples),
        "images": [[sum(len(each.token_counts) for each in batch) for batch in microbatches[r::2]] for r in (0, 1)],
        "shrunk": mean(shrunk or [0]),
    }


def train(rank: int, options: Options, generator: Connection) -> None:
    """One rank's whole run."""
    dist.init_process_group("gloo", f"file://{options.folder}/ranks", world_size=2, rank=rank)
    client = Client(options, generator)  # once the generator answers, it has written the checkpoint
    model = NemotronHOmniForCausalLM.from_pretrained(
        options.checkpoint, dtype=torch.float32, freeze_tower=True, num_nextn_predict_layers=0
    ).train()
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    precision = MixedPrecisionPolicy(getattr(torch, options.dtype), torch.float32, cast_forward_inputs=False)
    parallelize_model(model, mesh, None, dp_axis_names=("dp",), mp_policy=precision)

    warm_up(model, client, options.warm_up, random.Random(f"{options.seed} {rank}"))
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=0)
    client.refit(model, 0)
    first_weights = controls.weights_of(model)
    for version in range(options.steps):
        groups = list(map(with_advantages, client.rollouts(2 * PICTURES, version)))
        microbatches = [first + second for first, second in zip(groups[::2], groups[1::2], strict=True)]
        scores = of_both_ranks(train_step(model, optimiser, microbatches[rank::2], client.settings, first_weights))
        client.refit(model, version + 1)
        if rank == 0:
            if options.dumps:
                dumps.write(Path(options.dumps), version + 1, microbatches, scores)
            report = {"step": version + 1, "policy_version": version} | figures(microbatches, scores, client.settings)
            print("STEP", json.dumps(report), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share these imports, which take longer than several steps.
    arguments = Options(**json.loads(sys.argv[1])), Connection(int(sys.argv[2]))
    torch.multiprocessing.start_processes(train, arguments, nprocs=2, start_method="fork")
