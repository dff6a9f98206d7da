"""The CPU time and memory that a rollout's media cost on the host, in each process of a NeMo-RL job: stock beside ours.

It runs the real NeMo-RL where that is importable, and otherwise the tests' stand-in. vLLM's front end is real. No model
runs, and nothing is sent between processes.
"""

# ruff: noqa: E402
from tests.support import cpu_engine

cpu_engine.prepare()

import contextlib
import logging
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from common import parser
from host_job import PROCESSES, WORKLOADS, Meter, Run, limit, run_step

from nemo_automodel_patch.integrations.nemo_rl.rollouts.cache import held_bytes
from tests.support import nemo_rl_job as job
from tests.support.omni import stock

RUNS = [
    *(
        Run("screen", gym, dedup, learner)
        for gym in (True, False)
        for dedup in (False, True)
        for learner in job.LEARNERS
    ),
    Run("screen", gym=False, dedup=False, learner="AutoModel", vllm_cache=False),  # as the AutoModel recipes are
    *(Run(name, gym, dedup) for name in ("scene", "pages") for gym in (True, False) for dedup in (False, True)),
    Run("video", gym=True, dedup=True),
    *(Run("episode", gym=True, dedup=dedup, group=2) for dedup in (False, True)),
]
_seeds = count(1)  # each step has new pictures, so that no cache knows them


def measured(run: Run, repeats: int) -> tuple[list[Meter], list[Meter]]:
    """Stock's steps and ours, taken in turns."""
    theirs, ours = [], []
    for _ in range(repeats):
        with stock():
            theirs.append(run_step(run, next(_seeds)))
        ours.append(run_step(run, next(_seeds)))
    return theirs, ours


def ratio(theirs: list[Meter], ours: list[Meter], processes: tuple[str, ...] = PROCESSES) -> str:
    found = [ours.total(processes) / theirs.total(processes) for theirs, ours in zip(theirs, ours, strict=True)]
    return f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"


def row(run: Run, repeats: int) -> Iterator[str]:
    theirs, ours = measured(run, repeats)
    yield str(run)
    for process in PROCESSES:
        times = [
            statistics.median(each.seconds[process] for each in side) * 1000 / run.group for side in (theirs, ours)
        ]
        peaks = [max(each.peaks[process] for each in side) / 2**20 / run.group for side in (theirs, ours)]
        yield "{:.0f} / {:.0f} ms, {:.0f} / {:.0f} MiB".format(*times, *peaks) if max(times) >= 0.5 else ""
    yield f"{limit(run) * 1000 / run.group:.0f} ms"
    if theirs[0].trained < ours[0].trained:
        yield from ["stock masks these", ""]
    else:
        yield from [ratio(theirs, ours), ratio(theirs, ours, tuple(each for each in PROCESSES if each != "vLLM"))]


def growth(small: Run, large: Run, repeats: int) -> str:
    """How our added time, and the memory that our cache holds afterwards, grow from one run to the other."""
    figures = []
    for run in (small, large):
        theirs, ours = measured(run, repeats)
        own = statistics.median(each.total() for each in ours)
        added = statistics.median(each.total() - other.total() for other, each in zip(theirs, ours, strict=True))
        figures.append(f"{run}: ours {own:.2f} s, of which added {added:+.2f} s; cache {held_bytes() / 2**20:.0f} MiB")
    return "\n".join(figures)


def main() -> None:
    arguments = parser(__doc__, repeats=3)
    arguments.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    arguments.add_argument("--growth", action="store_true", help="also run ten times the rollouts, and the turns")
    options, out = arguments.parse_args(), sys.stdout
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print("NeMo-RL." if job.REAL else "A stand-in for NeMo-RL.", "For one rollout, stock / ours:")
    print("| run |", " | ".join(PROCESSES), "| the limit | ours over stock | the same without vLLM |")
    with contextlib.redirect_stdout(sys.stderr):
        measured(Run("scene", gym=True, dedup=False, group=1), 1)  # imports, and vLLM's first request
        for run in (run for run in RUNS if run.workload in options.workloads and (job.REAL or run.workload != "video")):
            print("|", " | ".join(row(run, options.repeats)), "|", file=out, flush=True)
        for small, field in (
            (Run("screen", gym=True, dedup=False, group=8), "group"),
            (Run("screen", gym=False, dedup=False, group=8), "group"),
            (Run("episode", gym=True, dedup=False, group=1, turns=2), "turns"),
        ) * options.growth:
            print(growth(small, replace(small, **{field: 10 * getattr(small, field)}), options.repeats), file=out)


if __name__ == "__main__":
    main()
