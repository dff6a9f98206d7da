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


def time_in_turns(works: Mapping[str, Callable[[], object]], repeats: int, *, warm_up: int = 1) -> dict[str, Timing]:
    """Each work runs once in each round, so that a busy moment costs them all alike."""
    timings = {name: Timing([]) for name in works}
    for round_ in range(-warm_up, repeats):
        for name, work in works.items():
            start = now()
            work()
            if round_ >= 0:
                timings[name].seconds.append(now() - start)
    return timings


def now() -> float:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def show(title: str, figures: Mapping[str, object]) -> None:
    print(title)
    for name, figure in figures.items():
        print(f"  {name:34} {figure}")


def verdict(figure: str, target: str, met: bool) -> None:
    print(f"  => {figure}; target: {target}: {'met' if met else 'MISSED'}")
