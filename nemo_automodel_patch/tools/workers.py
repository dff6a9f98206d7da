"""The process pool that `audit` and `diagnose` spread their work over."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

Result = TypeVar("Result")


def cores() -> int:
    """Returns how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Any], Result], tasks: Iterable[Any], workers: int
) -> Generator[Result, None, None]:
    """Yields `function(task)` for each task, in order, and holds only a few tasks at a time.

    Raises:
        BrokenProcessPool: a worker was killed. Whatever else a worker raises is raised here too.
    """
    tasks = iter(tasks)
    first = list(islice(tasks, workers))
    if len(first) <= 1:
        yield from map(function, chain(first, tasks))
        return

    # Forks share the memory of our imports, and start at once. They use none of the reader's libraries or threads.
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), initializer=_follow_parent)
    try:
        pending = deque(pool.submit(function, task) for task in first)
        first.clear()
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Makes this worker end quietly on Ctrl-C, and when its parent is killed."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()
