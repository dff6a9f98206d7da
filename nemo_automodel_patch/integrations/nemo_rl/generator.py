"""In the generation worker: reports the prompt that vLLM really used, which NeMo-RL drops.

It acts only on batches in which the driver asks for it, so other jobs never meet it.
"""

import contextlib
import copy
import functools
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ...activation.edits import Edits
from ...activation.wrapping import LOOKUP_ERRORS, Proxy, explain_drift
from ...core.runs import Tokens, find_runs
from ...errors import UnsupportedUpstreamError
from ..vllm import captured_record
from .job import Vision
from .rollouts.lengths import shrunk

ASK = "report_engine_prompts"  # one entry a row: the fields of the job's `Vision`, or None
ANSWER = "engine_prompts"  # one entry a row: (ids, the record as JSON or None), or None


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
        if ASK not in data:
            return method(self, data, *args, **kwargs)
        from nemo_automodel_patch.integrations.nemo_rl.generator import report

        return report(self, data, lambda worker, batch: method(worker, batch, *args, **kwargs))

    return generate


def _reporting_async(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def generate_async(self: Any, data: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if ASK in data:
            from nemo_automodel_patch.integrations.nemo_rl.generator import report_async

            results = report_async(self, data, lambda worker, batch: method(worker, batch, *args, **kwargs))
        else:
            results = method(self, data, *args, **kwargs)
        async with contextlib.aclosing(results):  # upstream cancels its requests when it is closed
            async for result in results:
                yield result

    return generate_async


def report(worker: Any, data: Any, method: Callable[[Any, Any], Any]) -> Any:
    """Runs a worker's `method` on a batch, and adds the engine's prompts to its result, under `ANSWER`."""
    try:
        recorder = PromptRecorder(worker, data)
        try:
            result = method(*recorder.arguments(recorder.generate))
        except _OtherPrompt:
            result = method(*recorder.arguments(recorder.generate))
    except LOOKUP_ERRORS as error:
        explain_drift(error, "generate")
        raise
    result[ANSWER] = recorder.answers
    return result


async def report_async(worker: Any, data: Any, method: Callable[[Any, Any], Any]) -> AsyncGenerator[Any]:
    """`report` for the asynchronous worker, which takes one row a call."""
    try:
        recorder = PromptRecorder(worker, data)
        try:
            results = [each async for each in method(*recorder.arguments(recorder.stream))]
        except _OtherPrompt:
            results = [each async for each in method(*recorder.arguments(recorder.stream))]
    except LOOKUP_ERRORS as error:
        explain_drift(error, "generate_async")
        raise
    for index, result in results:
        result[ANSWER] = [recorder.answers[index]]
        yield index, result


class _OtherPrompt(Exception):
    """The engine's ids are not those in the worker's batch."""


class PromptRecorder:
    """Sits between one call of a worker and its engine, and keeps the prompts that the engine used.

    The worker lays its result out by the batch's ids: lengths, log-probs and routed experts. So where the engine used
    other ids, the worker's method runs a second time, on those ids and the outputs that the engine has already given.
    """

    def __init__(self, worker: Any, data: Any) -> None:
        self._worker, self._data, self._outputs = worker, data, list[Any]()
        self._visions = [fields and Vision.from_fields(fields) for fields in data[ASK]]
        self._ids = [
            ids[:length].tolist() for ids, length in zip(data["input_ids"], data["input_lengths"], strict=True)
        ]
        self._shrinks = [False] * len(self._ids)
        self.answers: list[tuple[list[int], str | None] | None] = [None] * len(self._ids)
        for row, (vision, given) in enumerate(zip(self._visions, media_of(data), strict=True)):
            # The worker would refuse the prompt for its length before vLLM could shrink it.
            ids = vision and shrunk(self._ids[row], given.images, vision, worker.cfg["vllm_cfg"]["max_model_len"])[0]
            self._ids[row], self._shrinks[row] = ids or self._ids[row], bool(ids)

    def arguments(self, generate: Callable[..., Any]) -> tuple[Proxy, Any]:
        """The worker, with `generate` in place of its engine's, and the batch with the ids known so far."""
        data, given = copy.copy(self._data), self._data["input_ids"]
        data["input_lengths"] = data["input_lengths"].new_tensor(list(map(len, self._ids)))
        shape = len(given), max([given.shape[1], *map(len, self._ids)])  # a shard may have no rows
        data["input_ids"] = given.new_full(shape, self._worker.cfg["_pad_token_id"])
        for row, ids in zip(data["input_ids"], self._ids, strict=True):
            row[: len(ids)] = row.new_tensor(ids)
        return Proxy(self._worker, llm=Proxy(self._worker.llm, generate=generate)), data

    def generate(self, prompts: Sequence[Any], *args: Any, **kwargs: Any) -> list[Any]:
        if not self._outputs:
            requests = [self._request(row, prompt) for row, prompt in enumerate(prompts)]
            self._keep(self._worker.llm.generate(requests, *args, **kwargs))
        return self._outputs

    async def stream(self, prompt: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if not self._outputs:
            last = []
            async for output in self._worker.llm.generate(self._request(0, prompt), *args, **kwargs):
                self.answers[0] = self.answers[0] or self._answer(0, output)  # while its record is recent
                last = [output]
            self._keep(last)
        for output in self._outputs:
            yield output

    def _request(self, row: int, prompt: Any) -> Any:
        vision = self._visions[row]
        if vision is None:
            return prompt
        if self._shrinks[row]:  # an image that vLLM has cached keeps its size there, and would not fit
            names = [uuid.uuid4().hex for _ in media_of(self._data)[row].images]
            prompt = prompt | {"multi_modal_uuids": {"image": names}}
        prompt = unexpanded(prompt, vision.sound_tokens, "audio") if vision.sound_tokens else prompt
        return unexpanded(prompt, vision.tokens)

    def _keep(self, outputs: list[Any]) -> None:
        self._outputs, sent = outputs, self._ids
        for row, output in enumerate(outputs):
            self.answers[row] = self.answers[row] or self._answer(row, output)
        self._ids = [answer[0] if answer else ids for answer, ids in zip(self.answers, sent, strict=True)]
        if self._ids != sent:
            raise _OtherPrompt

    def _answer(self, row: int, output: Any) -> tuple[list[int], str | None] | None:
        if self._visions[row] is None or output.prompt_token_ids is None:
            return None
        record = captured_record(output)
        return list(output.prompt_token_ids), record.to_json() if record else None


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


def unexpanded(prompt: Any, tokens: Tokens, modality: str = "image") -> Any:
    """The prompt with one bare placeholder for each item, because vLLM would expand a whole run again."""
    if "prompt_token_ids" not in prompt:
        return prompt
    items = _as_list((prompt.get("multi_modal_data") or {}).get(modality), modality)
    ids = list(prompt["prompt_token_ids"])
    runs = [run for run in find_runs(ids, tokens, has_media=False) if run.opened and run.closed]
    for run in reversed(runs[: len(items)]):
        ids[run.start - 1 : run.start + run.length + 1] = [tokens.placeholder]
    return prompt | {"prompt_token_ids": ids}
