"""What `parity` and `diagnose` say of healthy steps and of planted faults, with a real vLLM and a trained tower.

A faulty step has the seed of a healthy one, whose log-prob error is its own noise. A fault counts if it takes that
error twice as far from 1. The first seed fixes the prompts, the pictures, the sampling and the faults' strengths.
"""

# ruff: noqa: E402
from tests.support import cpu_engine

cpu_engine.prepare()

import argparse
import contextlib
import io
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from common import show, verdict

from nemo_automodel_patch.cli.main import main as command
from tests.support import dumps, parity, planted, vllm_checkpoints, vllm_engine
from tests.support.trained_job import TOKENS, Fault, Job

ALL_CLEAR = ("agree", "healthy")
COUNTS_FROM = 2  # times the noise


class Step(NamedTuple):
    seed: int
    rollouts: list[dumps.Rollout]

    @property
    def error(self) -> float:
        """NeMo-RL's `token_mult_prob_error`."""
        differences = [np.subtract(row.learner, row.generator)[np.flatnonzero(row.sampled)] for row in self.rollouts]
        return float(np.exp(np.abs(np.concatenate(differences))).mean())


def diagnose(logs: Path) -> str:
    with contextlib.redirect_stdout(printed := io.StringIO()):
        command(["diagnose", str(logs), "--json"])
    return json.loads(printed.getvalue())["verdict"]["code"]


def compare(job: Job, seed: int, fault: Fault, *words: object) -> str:
    """`parity`'s verdict. It gets the job's engine, since starting one for each run would take most of the time."""
    torch.manual_seed(seed)
    with (
        mock.patch.object(vllm_engine, "start", return_value=(job.llm, None)),
        contextlib.redirect_stderr(io.StringIO()),  # its progress bars
        job.engine_with(fault),
    ):
        return parity.report(*words, "--model", job.folder, "--tokens", TOKENS)["verdict"]["code"]


def run(job: Job, seed: int, fault: Fault, earlier: Step) -> tuple[Step, dict[str, str]]:
    """One step, and each tool's verdict on it. `earlier` is a healthy step with other prompts."""
    data, logs = job.dataset(seed), vllm_checkpoints.new_folder()
    step = Step(seed, job.step(data, seed, fault))
    dump = dumps.write(logs, step.rollouts, step=2)
    found = {"diagnose": diagnose(dump)}
    dumps.write(logs, earlier.rollouts, step=1)
    found["diagnose, two steps"] = diagnose(logs)
    found["parity --dump"] = compare(job, seed, Fault(), "--dump", dump)  # the fault ended with the job
    if fault.is_in_engine or fault == Fault():  # no other fault exists outside the job
        found["parity"] = compare(job, seed, fault, data)
    return step, found


def faults(seed: int, levels: int) -> Iterator[tuple[str, Fault]]:
    """Each kind at a random strength in each of `levels` parts of its range, and at the greatest."""
    random = np.random.default_rng(seed)
    for kind, (least, most) in planted.STRENGTHS.items():
        places = [*(np.arange(levels) + random.random(levels)) / levels, 1]
        for strength in least * (most / least) ** np.array(places):
            yield f"{kind.__name__} {strength:.2g}", kind(float(strength), int(random.integers(2**31)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=40, help="healthy ones")
    parser.add_argument("--levels", type=int, default=4, help="strengths of each fault, besides the greatest")
    options = parser.parse_args()
    job, seeds = Job(), range(options.first_seed, options.first_seed + options.runs + 1)

    of_healthy, of_faults = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    healthy = [Step(seeds[0], job.step(job.dataset(seeds[0]), seeds[0], Fault()))]
    for seed in seeds[1:]:
        step, found = run(job, seed, Fault(), healthy[-1])
        healthy.append(step)
        print(f"healthy, seed {seed}: error {step.error:.3f}; {found}", flush=True)
        for tool, code in found.items():
            of_healthy[tool][code] += 1

    for number, (name, fault) in enumerate(faults(options.first_seed, options.levels)):
        earlier, twin = healthy[number % options.runs :][:2]
        step, found = run(job, twin.seed, fault, earlier)
        times = (step.error - 1) / (twin.error - 1)
        print(f"{name}, seed {twin.seed}: error {step.error:.4g}, {times:.3g} times the noise; {found}", flush=True)
        if times >= COUNTS_FROM:
            for tool, code in found.items():
                of_faults[tool][code] += 1

    errors = [step.error for step in healthy[1:]]
    print(f"Healthy errors: {min(errors):.3f} to {max(errors):.3f}. CPU time: {time.process_time():.0f} s")
    for tool, codes in of_healthy.items():
        show(tool, {"healthy runs": dict(codes), "faults that count": dict(of_faults[tool])})
        alarms = codes.total() - sum(codes[code] for code in ALL_CLEAR)
        missed, counted = sum(of_faults[tool][code] for code in ALL_CLEAR), of_faults[tool].total()
        figures = f"{alarms} of {codes.total()} healthy runs not cleared, and {missed} of {counted} faults cleared"
        verdict(figures, "none of either", not alarms and not missed)


if __name__ == "__main__":
    main()
