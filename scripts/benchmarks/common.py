"""What the benchmarks share: timing in turns, and one way to print a figure beside its peer and its target."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        low, middle, high = (1000 * value for value in (min(self.seconds), self.median, max(self.seconds)))
        digits = 2 if middle < 10 else 1 if middle < 100 else 0
        return f"{middle:,.{digits}f} ms ({low:,.{digits}f} to {high:,.{digits}f})"


def parser(description: str | None, *, repeats: int) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    if torch := sys.modules.get("torch"):  # not imported here: a child's peak memory would start from ours
        options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--repeats", type=int, default=repeats)
    return options


def add_dtype(options: argparse.ArgumentParser) -> None:
    """Many CPUs only emulate bfloat16 products, tens of times slower."""
    default = "float32" if options.get_default("device") == "cpu" else "bfloat16"
    options.add_argument("--dtype", choices=("bfloat16", "float32"), default=default)


def now() -> float:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def clock_for(device: str) -> Callable[[], float]:
    """The clock for a model on `device`. A CPU is held to one thread, and timed by this process's CPU time.

    That leaves out the time given to other processes. With more threads it would count their waiting too.
    """
    if device != "cpu":
        return now
    sys.modules["torch"].set_num_threads(1)
    return time.process_time


def time_in_turns(
    works: Mapping[str, Callable[[], object]], repeats: int, *, warm_up: int = 1, clock: Callable[[], float] = now
) -> dict[str, Timing]:
    """Times each work once in each round, so that a busy moment costs them all alike."""
    timings = {name: Timing([]) for name in works}
    for round_ in range(-warm_up, repeats):
        for name, work in works.items():
            start = clock()
            work()
            if round_ >= 0:
                timings[name].seconds.append(clock() - start)
    return timings


def speed_up(baseline: Timing, other: Timing) -> str:
    """How many times as fast as `baseline` the other work is: the median and the range of the rounds' ratios."""
    ratios = [theirs / ours for theirs, ours in zip(baseline.seconds, other.seconds, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def show(title: str, figures: Mapping[str, object]) -> None:
    print(title)
    for name, figure in figures.items():
        print(f"  {name:34} {figure}")


def verdict(figure: str, target: str, met: bool) -> None:
    print(f"  => {figure}; target: {target}: {'met' if met else 'MISSED'}")
