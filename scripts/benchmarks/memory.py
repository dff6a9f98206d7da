"""The peak memory of tensors, on a GPU or a CPU."""

from collections.abc import Callable
from itertools import accumulate

import torch


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most that tensors take during `work`, beyond those that were there before."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
