"""Runs a function of ours inside NeMo-RL's Ray actors, whose classes have no method for it."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any


def run_in(actors: Sequence[Any], function: Callable[[Any], Any], timeout: float | None = None) -> list[Any]:
    """Calls `function(actor)` inside every actor at once, and returns the results, awaited where they are awaitable."""
    return ask(actors, partial(_call, function=function, loop=_ActorsLoop()), timeout)


def ask(actors: Sequence[Any], function: Callable[[Any], Any], timeout: float | None = None) -> list[Any]:
    """As `run_in`, but sends nothing except `function`, so an actor without this package can answer a nested one."""
    import ray

    # By keyword: where the driver cannot import an actor's class, Ray's handle refuses positional arguments.
    return ray.get([actor.__ray_call__.remote(fn=function) for actor in actors], timeout=timeout)


class _ActorsLoop:
    """An argument that unpickles as the receiving actor's event loop, or as None if it has none.

    Ray unpickles an asynchronous actor's arguments on its loop, but runs `__ray_call__` beside it, on a small stack.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _running_loop, ()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _call(actor: Any, function: Callable[[Any], Any], loop: object) -> Any:
    async def on_the_loop() -> Any:
        result = function(actor)
        return await result if inspect.isawaitable(result) else result

    if isinstance(loop, asyncio.AbstractEventLoop):
        return asyncio.run_coroutine_threadsafe(on_the_loop(), loop).result()
    return function(actor)
