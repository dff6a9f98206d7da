"""Judges a stream of rows on every core, in order, and holds only a few batches at a time."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any

from .auditor import Auditor
from .findings import Summary, Verdict
from .rows import Record

FEWEST_ROWS, MOST_ROWS = 16, 512  # in a batch
MOST_BYTES = 2**22

Result = tuple[Summary, list[Verdict]]


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def judge(auditor: Auditor, records: Iterable[Record], workers: int) -> Generator[Result, None, None]:
    """The result of each batch of `records`, in order.

    Raises:
        BrokenProcessPool: a worker was killed. Whatever else a worker raises is raised here too.
    """
    batches = _batches(records)
    first = list(islice(batches, workers))
    if len(first) <= 1:
        yield from map(auditor.judge, chain(first, batches))
        return

    # Forks share the memory of our imports, and start at once. They use none of the reader's libraries or threads.
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), initializer=_follow_parent)
    try:
        pending: deque[Future[Result]] = deque(pool.submit(auditor.judge, batch) for batch in first)
        first.clear()
        for batch in batches:
            pending.append(pool.submit(auditor.judge, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Small at first, so that a short dataset of large files is shared out too."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += _size(record.content)
        if size >= MOST_BYTES or len(batch) >= min(FEWEST_ROWS + record.row // 64, MOST_ROWS):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    """About how many bytes a row takes."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value:
        return 8 * len(value) if isinstance(value[0], int | float) else sum(map(_size, value))
    return 8


def _follow_parent() -> None:
    """A worker ends quietly on Ctrl-C, and does not outlive a parent that was killed."""

    def wait() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()
