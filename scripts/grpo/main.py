"""GRPO on a toy Nemotron 3.5 Super, on the CPU: shows that the learner sees what vLLM saw."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from messages import Options
from rich.console import Console
from rich.live import Live
from rich.table import Table

Step = dict[str, Any]

CURVES = {
    "mismatch_kl": "this package",
    "kl_truncated": "stock truncation",
    "kl_swapped": "swapped media",
    "kl_encoder": "other encoder",
    "kl_stale": "stale refit",
    "kl_unrefitted": "no refit",
}
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT["MALLOC_TOP_PAD_"] = str(2**28)  # or glibc returns freed tensors to the kernel, and faults them in again


def start(program: str, environment: str, options: Options, end: Connection, **streams: Any) -> subprocess.Popen[str]:
    """Starts a file of this folder in one of scripts/environments/, and hands it one end of a pipe."""
    here = Path(__file__).parent
    command = [here.parent / "with", environment, "python", here / program, json.dumps(asdict(options))]
    with end:  # with our copy closed, each program notices when the other ends
        return subprocess.Popen(
            [*command, str(end.fileno())], pass_fds=[end.fileno()], env=os.environ | ENVIRONMENT, text=True, **streams
        )


def train(options: Options) -> Iterator[Step]:
    """Runs the generator and the learner, and yields each step's figures."""
    one_end, other_end = multiprocessing.Pipe()
    with tempfile.TemporaryFile("w+") as log:
        with (
            start("generator.py", "vllm-0.29.0", options, one_end, stdout=log, stderr=log) as generator,
            start("learner.py", "automodel-0.6.0", options, other_end, stdout=subprocess.PIPE, stderr=log) as learner,
        ):
            for line in learner.stdout or ():
                if line.startswith("STEP "):
                    yield json.loads(line.removeprefix("STEP "))
        if generator.returncode or learner.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}\nThe run failed.")


def table(steps: list[Step]) -> Table:
    caption = "mismatch KL; the last five are controls" if steps else "starting and warming up (a minute or so)"
    headers = "step", "reward", "trainable", "shrunk", *(label.replace(" ", "\n") for label in CURVES.values())
    result = Table(*headers, caption=caption, box=None, pad_edge=False, collapse_padding=True)  # for 80 columns
    for step in steps:
        shares = f"{step['reward']:.2f}", f"{step['trainable']:.0%}", f"{step['shrunk']:.0%}"
        result.add_row(str(step["step"]), *shares, *(f"{step[name]:.1e}" for name in CURVES))
    return result


def plot(steps: list[Step], dtype: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"GRPO on a toy Nemotron 3.5 Super ({dtype}, CPU)")
    kl, reward = figure.subplots(1, 2, width_ratios=(3, 2))
    numbers = [step["step"] for step in steps]
    for name, label in CURVES.items():
        kl.semilogy(numbers, [step[name] for step in steps], "o-" if name == "mismatch_kl" else ".--", label=label)
    kl.set(xlabel="step", ylabel="mismatch KL, learner to vLLM")
    kl.legend(loc="center right", ncols=2)
    reward.plot(numbers, [step["reward"] for step in steps], "o-")
    reward.set(xlabel="step", ylabel="reward", ylim=(0, 1))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/train-grpo", description=__doc__)
    parser.add_argument("--task", choices=("images", "video", "sound"), default="images")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--warm-up", type=int, default=200, metavar="STEPS", help="of imitation, before GRPO")
    parser.add_argument("--json", action="store_true", help="print the steps as JSON, and no table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the run, as .png, .svg or .pdf")
    parser.add_argument("--dumps", type=Path, metavar="DIR", help="write NeMo-RL's dumps, in a folder for each control")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.plot and not (options.plot.suffix in (".png", ".svg", ".pdf") and options.plot.parent.is_dir()):
        parser.error("--plot takes a .png, .svg or .pdf file in a folder that exists")
    if options.dumps and options.dumps.exists() and (options.dumps.is_file() or any(options.dumps.iterdir())):
        parser.error("--dumps takes a folder that is new or empty")

    steps: list[Step] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Live(table(steps), console=Console(quiet=options.json), auto_refresh=False) as live,
    ):
        live.refresh()
        dumps = options.dumps and str(options.dumps)
        run = Options(folder, options.task, options.steps, options.seed, options.dtype, options.warm_up, dumps)
        for step in train(run):
            steps.append(step)
            live.update(table(steps), refresh=True)
    if options.json:
        print(json.dumps({"seed": options.seed, "dtype": options.dtype, "steps": steps}))
    if options.plot:
        plot(steps, options.dtype, options.plot)


if __name__ == "__main__":
    main()
