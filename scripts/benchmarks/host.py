"""The CPU time, memory and bytes that a step's media cost NeMo-RL's data loader, Gym's actor and driver.

It runs the real NeMo-RL where that is importable, and otherwise the tests' stand-in. vLLM's front end is real and gives
the rollouts their ids, but its work is not counted. No model runs.
"""

# ruff: noqa: E402
from tests.support import cpu_engine

cpu_engine.prepare()

import contextlib
import gc
import logging
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from common import parser
from host_job import WORKLOADS, Run, run_step
from host_meter import PROCESSES, Meter

from tests.support import nemo_rl_job as job
from tests.support.omni import stock

BOTH = (False, True)
RUNS = [
    *(Run(name, gym, dedup) for name in ("screen", "scene", "pages") for gym in (True, False) for dedup in BOTH),
    *(Run("screen", gym, dedup, "AutoModel") for gym in (True, False) for dedup in BOTH),
    Run("video", gym=True, dedup=True),
    *(Run("episode", gym=True, dedup=False, group=2, turns=turns) for turns in (5, 10, 20)),
    Run("episode", gym=True, dedup=True, group=2, turns=20),
]
COLUMNS = ("run", *(f"{process}, ms" for process in PROCESSES), "time", "peak MiB", "memory", "MiB from Gym", "bytes")
_seeds = count(1)  # each round has new pictures, so that no cache knows them


def measured(run: Run, repeats: int) -> tuple[list[Meter], list[Meter]]:
    """Stock's steps and ours, taken in turns on the same pictures, after a small step that is not counted."""
    theirs, ours = [], []
    for each in [replace(run, group=1, turns=1), *[run] * repeats]:
        seed = next(_seeds)
        with stock():
            theirs.append(run_step(each, seed))
        ours.append(run_step(each, seed))
        if theirs[-1].trained != ours[-1].trained:
            raise RuntimeError(f"{run}: stock trains on {theirs[-1].trained} rows, and we on {ours[-1].trained}")
        gc.collect()
        gc.freeze()  # or a collection would walk through all of vLLM, which the measured processes do not hold
    return theirs[1:], ours[1:]


def medians(theirs: list[float], ours: list[float], digits: int = 0) -> str:
    return f"{statistics.median(theirs):,.{digits}f} / {statistics.median(ours):,.{digits}f}" if any(theirs) else ""


def ratios(theirs: list[float], ours: list[float]) -> list[float]:
    return [mine / other for other, mine in zip(theirs, ours, strict=True)]


def row(run: Run, repeats: int) -> Iterator[str]:
    sides = measured(run, repeats)
    yield str(run) + ("" if sides[0][0].trained else ", masked")
    for process in PROCESSES:
        yield medians(*([1000 * step.seconds[process] for step in side] for side in sides))
    found = ratios(*([sum(step.seconds.values()) for step in side] for side in sides))
    yield f"**{statistics.median(found):.2f}** ({min(found):.2f} to {max(found):.2f})"
    peaks = [[sum(step.peaks.values()) / 2**20 for step in side] for side in sides]
    sent = [[step.sent / 2**20 for step in side] for side in sides]
    for (theirs, ours), digits in ((peaks, 0), (sent, 1)):
        yield medians(theirs, ours, digits)
        yield f"{statistics.median(ratios(theirs, ours)):.2f}" if any(theirs) else ""


def main() -> None:
    arguments = parser(__doc__, repeats=3)
    arguments.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    options, out = arguments.parse_args(), sys.stdout
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print("NeMo-RL." if job.REAL else "A stand-in for NeMo-RL.", "For one step, stock / ours, and ours over stock:")
    print("|", " | ".join(COLUMNS), "|")
    with contextlib.redirect_stdout(sys.stderr):
        for run in RUNS:
            if run.workload in options.workloads and (job.REAL or run.workload != "video"):
                print("|", " | ".join(row(run, options.repeats)), "|", file=out, flush=True)


if __name__ == "__main__":
    main()
