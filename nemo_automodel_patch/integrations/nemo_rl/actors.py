"""Runs a function of ours inside NeMo-RL's Ray actors, whose classes have no method for it."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Actor = Any  # a Ray handle on the driver, and in a task the worker itself, whose class only its own process knows
Result = TypeVar("Result")


def run_in(actors: Sequence[Actor], function: Callable[[Actor], Result]) -> list[Result]:
    """Calls `function(actor)` inside every actor at once, and returns the results, awaited where they are awaitable.

    Ray sends a nested function's code, and only the name of any other. So an actor without this package can run
    a nested `function` that uses nothing of ours, and for the same reason our own helpers here are nested.
    """
    import ray

    def running_loop() -> asyncio.AbstractEventLoop | None:
        try:
            return asyncio.get_running_loop()
        except RuntimeError:
            return None

    loop = _MadeOnArrival(running_loop)

    # Ray unpickles an asynchronous actor's arguments on its loop, but runs `__ray_call__` beside it: on a small
    # stack, and in a thread that has not chosen the actor's GPU.
    def call(actor: Actor) -> object:
        async def on_the_loop() -> object:
            result = function(actor)
            return await result if inspect.isawaitable(result) else result

        if isinstance(loop, asyncio.AbstractEventLoop):
            return asyncio.run_coroutine_threadsafe(on_the_loop(), loop).result()
        return function(actor)

    # By keyword: where the driver cannot import an actor's class, Ray's handle refuses positional arguments.
    return ray.get([actor.__ray_call__.remote(fn=call) for actor in actors])


class _MadeOnArrival:
    """An object that unpickles as the result of `make()`."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.make = make

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return self.make, ()
