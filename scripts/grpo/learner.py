"""The learner: our composite on FSDP ranks. Rank 0 owns the generator, and reports each step as a line of JSON."""

import json
import os
import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import mean, pstdev
from typing import Any

import controls
import dumps
import task
import torch
import torch.distributed as dist
from nemo_automodel.components.moe.parallelizer import parallelize_model
from packing import IGNORE, Sample, pack, planned_counts
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from nemo_automodel_patch import NemotronHOmniForCausalLM
from nemo_automodel_patch.checkpoint import refit_stream

SAMPLING = {"group": 8, "top_k": 4, "temperature": 0.9}
# Pictures in each request. A microbatch packs two requests' groups, so rank 0's first has no image.
PICTURES = [0, 0, 3, 1, 2, 3, 1, 2, 3, 2, 0, 3, 1, 1, 2, 3]
WARM_UP_RATE, RATE = 3e-3, 2e-3


class Generator:
    """The other process, as every rank sees it."""

    def __init__(self, folder: Path, seed: int, dtype: str, kind: str) -> None:
        self._folder = folder
        self.policy = folder / "policy"
        if dist.get_rank() == 0:
            scripts = Path(__file__).parents[1]
            command = [scripts / "with", "vllm-0.25.1", "python", scripts / "grpo" / "generator.py"]
            apart = os.environ | {"NEMO_AUTOMODEL_PATCH": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
            self._process: Any = subprocess.Popen(
                [*command, self.policy, str(seed), dtype, kind],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=apart,
            )
            self._read()
        dist.barrier()

    def refit(self, model: Any, version: int) -> None:
        weights = {name: tensor.clone() for name, tensor in refit_stream(model)}  # every rank takes part in the gathers
        if dist.get_rank() == 0:
            (self.policy / "model.safetensors").unlink()  # the generator may still have it mapped
            save_file(weights, self.policy / "model.safetensors", {"format": "pt", "version": str(version)})

    def sample(self, problems: list[task.Problem], version: int) -> list[list[dict[str, Any]]]:
        path = self._folder / f"rollouts-{version}.json"
        if dist.get_rank() == 0:
            request = {"files": [problem.files for problem in problems], "sampling": SAMPLING}
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
            self._process.stdin.flush()
            path.write_bytes(self._read())
        dist.barrier()
        reply = json.loads(path.read_bytes())
        if reply["version"] != version:
            raise RuntimeError(f"these rollouts are from policy {reply['version']}, and the learner is at {version}")
        return reply["groups"]

    def _read(self) -> bytes:
        for line in self._process.stdout:  # vLLM logs there too
            if line.startswith(b"REPLY "):
                return line.removeprefix(b"REPLY ")
        raise RuntimeError("the generator ended")


def logprobs(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    output = model(**inputs, return_logprobs=True, temperature=SAMPLING["temperature"])
    return output.logprobs[inputs["labels"] != IGNORE]


def warm_up(model: Any, kind: str, folder: Path, steps: int, rng: random.Random) -> None:
    """Learns to see from a teacher, who in the end guesses most colours: that leaves RL room to improve."""
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], WARM_UP_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    for step in range(steps):
        samples, guessing = [], 0.7 if step >= 0.75 * steps else 0
        for problem in [task.pose(kind, pictures, folder, rng) for pictures in PICTURES]:
            said = [
                rng.choice(list(task.COLOURS)) if rng.random() < guessing else right for right in problem.answer[:-1]
            ]
            prompt = task.prompt(kind, planned_counts(kind, problem.files))
            samples.append(Sample(kind, problem.files, prompt, [*said, task.END]))
        logprobs(model, pack(samples)).mean().neg().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        for path in folder.iterdir():
            path.unlink()


def scored(kind: str, problem: task.Problem, group: list[dict[str, Any]]) -> tuple[list[Sample], list[float]]:
    """GRPO's advantage: how a rollout's reward stands among its group's."""
    rewards = [task.reward(problem, each["response"]) for each in group]
    advantages = [(reward - mean(rewards)) / (pstdev(rewards) + 1e-6) for reward in rewards]
    return [
        Sample(kind, problem.files, advantage=a, **each) for each, a in zip(group, advantages, strict=True)
    ], rewards


def train_step(model: Any, optimiser: Any, microbatches: list[list[Sample]], first_weights: Any) -> list[dumps.Scores]:
    """One update. Returns each microbatch's log-probs of its sampled tokens, and the same under each control."""
    packed = [pack(samples) for samples in microbatches]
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

    score("kl_truncated", lambda samples, inputs: controls.truncated(model, samples, inputs))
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
    """In the order of the step's microbatches, which the ranks took in turn."""
    gathered: list[Any] = [None, None]
    dist.all_gather_object(gathered, scores)
    return [each for pair in zip(*gathered, strict=True) for each in pair]


def mismatch_kl(samples: list[Sample], learner: list[float]) -> float:
    d = torch.tensor(learner, dtype=torch.float64) - sampled_logprobs(samples)
    return float((d.expm1() - d).mean())


def main(folder: Path, steps: int, seed: int, dtype: str, warm_up_steps: int, dump_folder: str, kind: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/ranks", world_size=2, rank=(rank := int(os.environ["RANK"])))
    generator = Generator(folder, seed, dtype, kind)
    model = NemotronHOmniForCausalLM.from_pretrained(generator.policy, dtype=torch.float32, freeze_tower=True).train()
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    precision = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32, cast_forward_inputs=False)
    parallelize_model(model, mesh, None, dp_axis_names=("dp",), mp_policy=precision)

    (images := folder / f"images-{rank}").mkdir()
    warm_up(model, kind, images, warm_up_steps, random.Random(f"{seed} {rank}"))
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, weight_decay=0)
    rng = random.Random(seed)
    generator.refit(model, 0)
    first_weights = controls.weights_of(model)
    for version in range(steps):
        problems = [task.pose(kind, pictures, images, rng) for pictures in 2 * PICTURES]
        groups, rewards = zip(*map(partial(scored, kind), problems, generator.sample(problems, version)), strict=True)
        microbatches = [first + second for first, second in zip(groups[::2], groups[1::2], strict=True)]
        scores = of_both_ranks(train_step(model, optimiser, microbatches[rank::2], first_weights))
        generator.refit(model, version + 1)

        learner = {name: [value for each in scores for value in each[name]] for name in scores[0]}
        samples = [each for group in groups for each in group]
        counts = [(each.token_counts, controls.unshrunk_counts(each.files)) for each in samples if kind == "images"]
        report = {"step": version + 1, "policy_version": version, "reward": mean(map(mean, rewards))}
        report |= {name: mismatch_kl(samples, values) for name, values in learner.items()}
        report["trainable"] = len(learner["mismatch_kl"]) / sum(len(each.response) for each in samples)
        report["rollouts"] = len(samples)
        report["images"] = [
            [sum(len(each.token_counts) for each in batch) for batch in microbatches[r::2]] for r in (0, 1)
        ]
        report["shrunk"] = mean([given < alone for pair in counts for given, alone in zip(*pair, strict=True)] or [0])
        if rank == 0 and dump_folder:
            dumps.write(Path(dump_folder), version + 1, microbatches, scores)
        if rank == 0:
            print("STEP", json.dumps(report), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], int(sys.argv[5]), *sys.argv[6:])
