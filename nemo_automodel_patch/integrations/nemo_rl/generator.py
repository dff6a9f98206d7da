"""In the generation worker: reports the prompt that vLLM really used, which NeMo-RL drops.

It acts only on batches in which the driver asks for it, so other jobs never meet it.
"""

import contextlib
import copy
import functools
import importlib.util
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import LOOKUP_ERRORS, explain_drift
from ...core.runs import Tokens, find_runs
from ...errors import UnsupportedUpstreamError
from ..vllm import captured_record
from .job import parsed
from .rollouts.lengths import shrunk

ASK = "engine_prompts_for"  # one entry a row: the job's description, or None
ANSWER = "engine_prompts"  # one entry a row: (ids, the record as JSON or None), or None
_INTERCEPTED = "_nemo_automodel_patch_intercepted"  # on an engine

# What stands in for the engine's `generate` in this thread or task, whichever of its helpers the worker calls it from.
_stand_in: ContextVar[Callable[..., Any] | None] = ContextVar("generate", default=None)


def install(module: ModuleType, edits: Edits) -> None:
    name, wrap = ("generate_async", _reporting_async) if "async" in module.__name__ else ("generate", _reporting)
    # `ray.remote` has copied the methods into a subclass, and that subclass is what Ray ships to the worker.
    found = [getattr(getattr(each, "__ray_metadata__", None), "modified_class", each) for each in vars(module).values()]
    owners = [cls for cls in found if isinstance(cls, type) and cls.__module__ == module.__name__ and name in vars(cls)]
    if not owners:
        raise UnsupportedUpstreamError(f"no worker has `{name}`")
    for cls in owners:
        edits.set(cls, name, wrap(vars(cls)[name]))


# Ray pickles these wrappers by value, so they cannot use `wrap`: a worker without this package must still load them.
def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def generate(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if ASK not in data or not importlib.util.find_spec("nemo_automodel_patch"):
            return method(self, data, *args, **kwargs)
        from nemo_automodel_patch.integrations.nemo_rl.generator import report

        return report(self, data, lambda batch: method(self, batch, *args, **kwargs))

    return generate


def _reporting_async(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def generate_async(self: Any, data: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if ASK in data and importlib.util.find_spec("nemo_automodel_patch"):
            from nemo_automodel_patch.integrations.nemo_rl.generator import report_async

            results = report_async(self, data, lambda batch: method(self, batch, *args, **kwargs))
        else:
            results = method(self, data, *args, **kwargs)
        async with contextlib.aclosing(results):  # upstream cancels its requests when it is closed
            async for result in results:
                yield result

    return generate_async


def report(worker: Any, data: Any, method: Callable[[Any], Any]) -> Any:
    """Runs a worker's `method` on a batch, and adds the engine's prompts to its result, under `ANSWER`."""
    recorder = PromptRecorder(worker, data)
    with recorder.in_place_of_engine(recorder.generate, "generate"):
        try:
            result = method(recorder.batch())
        except _OtherPrompt:
            result = method(recorder.batch())
    result[ANSWER] = [recorder.answers.get(row) for row in range(len(data[ASK]))]
    return result


async def report_async(worker: Any, data: Any, method: Callable[[Any], Any]) -> AsyncGenerator[Any]:
    """`report` for the asynchronous worker, which takes one row a call."""
    recorder = PromptRecorder(worker, data)
    with recorder.in_place_of_engine(recorder.stream, "generate_async"):
        try:
            results = [each async for each in method(recorder.batch())]
        except _OtherPrompt:
            results = [each async for each in method(recorder.batch())]
    for index, result in results:
        result[ANSWER] = [recorder.answers.get(index)]
        yield index, result


class _OtherPrompt(Exception):
    """The engine's ids are not those in the worker's batch."""


class PromptRecorder:
    """Sits between one call of a worker and its engine, and keeps the prompts that the engine used.

    The worker lays its result out by the batch's ids: lengths, log-probs and routed experts. So where the learner is to
    follow other ids, the worker's method runs a second time, on those and the outputs that the engine already gave.
    """

    def __init__(self, worker: Any, data: Any) -> None:
        self._worker, self._data, self._outputs = worker, data, list[Any]()
        self._job, self._asked, self._media = parsed(""), set[int](), list[Sources]()
        self._ids: dict[int, list[int]] = {}  # by row, those that replace the batch's
        self._named: tuple[list[Any], list[str]] = [], []  # the last images that got new names, and those
        self.answers: dict[int, tuple[list[int], str | None]] = {}

    @contextlib.contextmanager
    def in_place_of_engine(self, generate: Callable[..., Any], name: str) -> Iterator[None]:
        """Within the block, sends this task's calls of the engine's `generate` to ours. `name` is for errors."""
        token = _stand_in.set(generate)
        try:
            with reporting.guard(name):
                self._start()
            yield
        except LOOKUP_ERRORS as error:
            explain_drift(error, name)
            raise
        finally:
            _stand_in.reset(token)

    def _start(self) -> None:
        self._job = job = parsed(next(filter(None, self._data[ASK]), ""))
        self._asked = {row for row, asked in enumerate(self._data[ASK]) if asked}
        _intercept(self._worker.llm)
        self._media = media_of(self._data)
        for row in self._asked if job.follows_engine and job.vision else ():
            # The worker would refuse the prompt for its length before vLLM could shrink it.
            images, context = self._media[row].images, self._worker.cfg["vllm_cfg"]["max_model_len"]
            if ids := job.vision and shrunk(self._own_ids(row), images, job.vision, context)[0]:
                self._ids[row] = ids

    def _own_ids(self, row: int) -> list[int]:
        return self._ids.get(row) or self._data["input_ids"][row, : self._data["input_lengths"][row]].tolist()

    def batch(self) -> Any:
        """The worker's batch, with the ids known so far."""
        if not self._ids:
            return self._data
        data, given = copy.copy(self._data), self._data["input_ids"]
        rows = list(map(self._own_ids, range(len(given))))
        data["input_lengths"] = data["input_lengths"].new_tensor(list(map(len, rows)))
        shape = len(given), max([given.shape[1], *map(len, rows)])
        data["input_ids"] = given.new_full(shape, self._worker.cfg["_pad_token_id"])
        for row, ids in zip(data["input_ids"], rows, strict=True):
            row[: len(ids)] = row.new_tensor(ids)
        return data

    def generate(self, engine: Callable[..., Any], prompts: Sequence[Any], *args: Any, **kwargs: Any) -> list[Any]:
        if not self._outputs:
            self._outputs = engine([self._request(row, prompt) for row, prompt in enumerate(prompts)], *args, **kwargs)
            for row, output in enumerate(self._outputs):
                self._note(row, output)
            self._follow()
        return self._outputs

    async def stream(self, engine: Callable[..., Any], prompt: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if not self._outputs:
            async for output in engine(self._request(0, prompt), *args, **kwargs):
                self._note(0, output)  # at once, while its record is recent
                self._outputs = [output]
            self._follow()
        for output in self._outputs:
            yield output

    def _request(self, row: int, prompt: Any) -> Any:
        family = self._job.family
        if row not in self._asked or family is None or settings.reporting():
            return prompt
        if row in self._ids:  # it must shrink, but an image that vLLM has cached keeps its size there
            images = self._media[row].images
            if images != self._named[0]:  # a group's rollouts follow each other, and so vLLM resizes once for all
                self._named = images, [uuid.uuid4().hex for _ in images]
            prompt = prompt | {"multi_modal_uuids": {"image": list(self._named[1])}}
        prompt = unexpanded(prompt, family.tokens["clip"], "audio") if "clip" in family.tokens else prompt
        return unexpanded(prompt, family.tokens["image"], "image", family.adds_frame)

    def _note(self, row: int, output: Any) -> None:
        with reporting.guard("generate"):
            if row in self._asked and row not in self.answers and output.prompt_token_ids is not None:
                record = captured_record(output)
                self.answers[row] = list(output.prompt_token_ids), record.to_json() if record else None

    def _follow(self) -> None:
        answers = self.answers.items() if self._job.follows_engine else ()
        if others := {row: ids for row, (ids, _) in answers if ids != self._own_ids(row)}:
            self._ids |= others
            raise _OtherPrompt


def _intercept(engine: Any) -> None:
    """Has the engine's `generate` ask `_stand_in` first. Concurrent calls share the engine, so this stays in place."""
    if not getattr(engine, _INTERCEPTED, False):
        own = engine.generate

        def generate(*args: Any, **kwargs: Any) -> Any:
            stand_in = _stand_in.get()
            return stand_in(own, *args, **kwargs) if stand_in else own(*args, **kwargs)

        vars(engine).update({"generate": generate, _INTERCEPTED: True})


class Sources(NamedTuple):
    """The media that one row gives the generator."""

    images: list[Any]
    videos: list[Any]
    sounds: list[Any]


def media_of(data: Any) -> list[Sources]:
    """The sources of each row of a batch for generation."""
    names, rows = ("image", "video", "audio"), len(data["input_lengths"])
    if "vllm_multi_modal_data" in data:  # later releases
        columns = [[(row or {}).get(name) for row in data["vllm_multi_modal_data"]] for name in names]
    else:
        columns = [data.get(name) or [None] * rows for name in ("vllm_images", "vllm_videos", "vllm_audios")]
    return [Sources(*map(_as_list, row, names)) for row in zip(*columns, strict=True)]


def _as_list(value: Any, modality: str) -> list[Any]:
    several = isinstance(value, list) or (isinstance(value, tuple) and modality == "image")  # a sound is a pair
    return [] if value is None else list(value) if several else [value]


def unexpanded(prompt: Any, tokens: Tokens, modality: str = "image", adds_frame: bool = True) -> Any:
    """The prompt with one placeholder for each item, because vLLM would expand a whole run again.

    The run's frame goes too if vLLM `adds_frame` itself.
    """
    if "prompt_token_ids" not in prompt:
        return prompt
    items = _as_list((prompt.get("multi_modal_data") or {}).get(modality), modality)
    ids = list(prompt["prompt_token_ids"])
    runs = [run for run in find_runs(ids, tokens, has_media=False) if run.opened and run.closed]
    for run in reversed(runs[: len(items)]):
        ids[run.start - adds_frame : run.start + run.length + adds_frame] = [tokens.placeholder]
    return prompt | {"prompt_token_ids": ids}
