"""In the generation worker: sends vLLM the learner's own ids, and reports what it made of them.

It acts only on batches in which the driver asks for it, so other jobs never meet it.
"""

import contextlib
import functools
import importlib.util
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import required
from ..vllm import captured_record
from ..vllm.prompts import Prompt, collapsed
from .batches import Batch
from .job import parsed

ASK = "engine_prompts_for"  # for each row, the job's description, or None
ANSWER = "engine_prompts"  # for each row, the fields of an `Answer`, or None
_INTERCEPTED = "_nemo_automodel_patch_intercepted"  # on an engine

Method = Callable[..., Any]
# Stands in for the engine's `generate` in this thread or task, whichever of its helpers the worker calls it from.
_stand_in: ContextVar[Method | None] = ContextVar("generate", default=None)


class Answer(NamedTuple):
    other_ids: list[int] | None  # the engine's prompt, if it is not the learner's
    record: str | None  # as JSON


class Output(Protocol):
    request_id: str
    prompt_token_ids: list[int]


def install(module: ModuleType, edits: Edits) -> None:
    def wrap_class(cls: type[object]) -> None:
        for name, wrapper in (("generate", _reporting), ("generate_async", _reporting_async)):
            if name in vars(cls):
                edits.set(cls, name, wrapper(vars(cls)[name]))
        for subclass in cls.__subclasses__():  # `ray.remote` copies the methods into one, and ships that to the worker
            wrap_class(subclass)

    base = required(module, "BaseVllmGenerationWorker")
    wrap_class(base)
    edits.set(base, "__init_subclass__", classmethod(wrap_class))  # the asynchronous worker is defined later


# Ray pickles these wrappers by value, so they cannot use `wrap`: a worker without this package must still load them.
def _reporting(method: Method) -> Method:
    @functools.wraps(method)
    def generate(self: Any, data: Batch, *args: object, **kwargs: object) -> Batch:
        if ASK not in data or not importlib.util.find_spec("nemo_automodel_patch"):
            return method(self, data, *args, **kwargs)
        from nemo_automodel_patch.integrations.nemo_rl.generator import Recorder

        return Recorder(self.llm, data).around(lambda: method(self, data, *args, **kwargs))

    return generate


def _reporting_async(method: Method) -> Method:
    @functools.wraps(method)
    async def generate_async(self: Any, data: Batch, *args: object, **kwargs: object) -> AsyncIterator[object]:
        results = method(self, data, *args, **kwargs)
        if ASK in data and importlib.util.find_spec("nemo_automodel_patch"):
            from nemo_automodel_patch.integrations.nemo_rl.generator import Recorder

            results = Recorder(self.llm, data).around_stream(results)
        async with contextlib.aclosing(results):  # NeMo-RL cancels its requests when it is closed
            async for result in results:
                yield result

    return generate_async


class Recorder:
    """Sits between one call of a worker and its engine."""

    def __init__(self, engine: Any, data: Batch) -> None:
        self._engine, self._data = engine, data
        self._answers: dict[int, tuple[object, ...]] = {}

    def around(self, run: Callable[[], Batch]) -> Batch:
        """Runs the synchronous worker's method, and adds `ANSWER` to its result."""
        with self._in_place_of_engine(self._generate):
            result = run()
        result[ANSWER] = [self._answers.get(row) for row in range(len(self._data[ASK]))]
        return result

    async def around_stream(self, stream: AsyncIterator[tuple[int, Batch]]) -> AsyncGenerator[tuple[int, Batch]]:
        """As `around`, for the asynchronous worker, which takes one row a call."""
        with self._in_place_of_engine(self._stream):
            results = [result async for result in stream]
        for row, result in results:
            result[ANSWER] = [self._answers.get(row)]
            yield row, result

    @contextlib.contextmanager
    def _in_place_of_engine(self, stand_in: Method) -> Iterator[None]:
        if not getattr(self._engine, _INTERCEPTED, False):  # it stays, since concurrent calls share the engine
            own = self._engine.generate

            def generate(*args: object, **kwargs: object) -> object:
                ours = _stand_in.get()
                return ours(own, *args, **kwargs) if ours else own(*args, **kwargs)

            vars(self._engine).update({"generate": generate, _INTERCEPTED: True})
        token = _stand_in.set(stand_in)
        try:
            yield
        finally:
            _stand_in.reset(token)

    def _generate(self, engine: Method, prompts: Sequence[Prompt], *args: object, **kwargs: object) -> list[Output]:
        outputs = engine([self._request(row, prompt) for row, prompt in enumerate(prompts)], *args, **kwargs)
        for row, output in enumerate(outputs):
            self._note(row, output)
        return outputs

    async def _stream(self, engine: Method, prompt: Prompt, *args: object, **kwargs: object) -> AsyncIterator[Output]:
        async for output in engine(self._request(0, prompt), *args, **kwargs):
            self._note(0, output)  # at once, while its record is recent
            yield output

    def _own_ids(self, row: int) -> list[int]:
        return self._data["input_ids"][row, : self._data["input_lengths"][row]].tolist()

    def _request(self, row: int, prompt: Prompt) -> Prompt:
        if settings.reporting() or not self._data[ASK][row]:
            return prompt
        family = parsed(self._data[ASK][row]).family
        return collapsed(prompt, self._own_ids(row), family.tokens, family.adds_frame) if family else prompt

    def _note(self, row: int, output: Output) -> None:
        with reporting.guard("generate"):
            if self._data[ASK][row] and row not in self._answers:
                ids, record = list(required(output, "prompt_token_ids")), captured_record(output)
                other_ids = None if ids == self._own_ids(row) else ids
                self._answers[row] = other_ids, record.to_json() if record else None
