"""Runs a function of ours inside NeMo-RL's Ray actors, whose classes have no method for it."""

import asyncio
import inspect
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

_PENDING = "_nemo_automodel_patch_pending"
_POLL_SECONDS = 0.02


def run_in(actors: Sequence[Any], function: Callable[[Any], Any], timeout: float | None = None) -> list[Any]:
    """Each actor's `function(self)`. All of them start at once. A result that can be awaited is, in its actor."""
    import ray

    answers = ray.get(
        [actor.__ray_call__.remote(partial(_start, function=function)) for actor in actors], timeout=timeout
    )
    for index, actor in enumerate(actors):
        while not answers[index]:
            time.sleep(_POLL_SECONDS)
            answers[index] = ray.get(actor.__ray_call__.remote(_collect), timeout=timeout)
    return [result for (result,) in answers]


def _start(actor: Any, function: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Ray calls this on the actor's event loop and does not await its result, so a coroutine is left running there."""
    result = function(actor)
    if not inspect.isawaitable(result):
        return (result,)
    setattr(actor, _PENDING, asyncio.ensure_future(result))
    return ()


def _collect(actor: Any) -> tuple[Any, ...]:
    return (vars(actor).pop(_PENDING).result(),) if getattr(actor, _PENDING).done() else ()
