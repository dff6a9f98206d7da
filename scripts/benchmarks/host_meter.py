"""Divides one process's CPU time and memory among the processes of the job that it plays."""

import contextlib
import ctypes
import gc
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

PROCESSES = LOADER, ACTOR, DRIVER = ("data loader", "Gym's actor", "driver")


class Meter:
    """By process, a step's CPU time in all threads, and the peak of the resident memory that the step has added."""

    def __init__(self) -> None:
        self.seconds, self.peaks = defaultdict[str, float](float), Counter[str]()
        self.sent = 0  # bytes, from Gym's actor to the driver
        self.trained = 0  # rows
        self._process: str | None = None
        self._held = 0  # by the driver. It gets what the loader leaves, and Gym's actor keeps nothing.
        self._start, self._before = 0.0, 0

    @contextlib.contextmanager
    def on(self, process: str | None) -> Iterator[None]:
        """Counts the block for `process` alone, or with None for nobody."""
        outer = self._process
        self._switch_to(process)
        yield
        self._switch_to(outer)

    def _switch_to(self, process: str | None) -> None:
        ended, spent, peak = self._process, time.process_time() - self._start, _memory("VmHWM") - self._before
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        if ended is not None:
            self.seconds[ended] += spent
            self.peaks[ended] = max(self.peaks[ended], peak + (self._held if ended == DRIVER else 0))
        if ended in (LOADER, DRIVER):
            self._held += _memory("VmRSS") - self._before
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._process, self._before, self._start = process, _memory("VmRSS"), time.process_time()


def _memory(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(name)).split()[1])
