"""`parity` on the toy models and a real vLLM on the CPU: healthy runs with many seeds, and the learner's memory."""

# ruff: noqa: E402
from tests.support import cpu_engine

cpu_engine.prepare()

import argparse
import os
import subprocess
import sys
from collections import Counter, defaultdict

import torch

from nemo_automodel_patch.tools.parity.gaps import TIMES_NOISE
from tests.support import parity, vllm_checkpoints

WIDTH = 200_000  # of the MLP layer, which then has 98 MiB
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def healthy(seeds: range) -> None:
    verdicts, nearest = Counter[str](), defaultdict[tuple[str, str], float](float)
    for seed in seeds:
        kind, dtype = ("nano", "super")[seed % 2], ("bfloat16", "float32")[seed // 2 % 2]
        found = parity.report(parity.dataset(kind, seed), "--model", parity.model(kind, dtype), "--seed", seed)
        verdicts[found["verdict"]["code"]] += 1
        for each in found["stages"]:
            key = dtype, each["code"]
            nearest[key] = max(nearest[key], TIMES_NOISE * each["gap"] / each["limit"])
    print(f"Verdicts of {len(seeds)} healthy runs: {dict(verdicts)}. The largest gap over its noise:")
    print(*(f"  {dtype:9}{code:10}{ratio:.2f}" for (dtype, code), ratio in sorted(nearest.items())), sep="\n")


def widen(tensors: dict[str, torch.Tensor]) -> None:
    for name in (name for name in tensors if name.endswith(("mixer.up_proj.weight", "mixer.down_proj.weight"))):
        tensors[name] = 0.01 * torch.randn((WIDTH, 64) if "up_proj" in name else (64, WIDTH))


def memory(repeats: int) -> None:
    model = parity.changed(
        parity.model(repeats=repeats), widen, lambda c: c["llm_config"].update(intermediate_size=WIDTH)
    )
    words = ["--model", model, "--trace", vllm_checkpoints.new_folder()]
    parity.run(parity.dataset(), *words, "--rows", 2, "--tokens", 8, "--half", "engine")
    command = [sys.executable, "-m", "nemo_automodel_patch", "parity", *words, "--half", "learner"]
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, *command])) / 2**10
    size = os.path.getsize(model / "model.safetensors") / 2**20
    print(f"{repeats * len(parity.PATTERN)} layers, {size:,.0f} MiB of weights: the learner's peak is {peak:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    healthy(range(options.first_seed, options.first_seed + options.runs))
    memory(1)
    memory(10)
