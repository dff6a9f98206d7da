"""In the generation worker: reports the prompt that vLLM really used, which NeMo-RL drops.

It acts only on batches in which the driver asks for it, so other jobs never meet it.
"""

import functools
from collections.abc import AsyncIterator, Callable, Sequence
from types import ModuleType
from typing import Any

from ...activation.edits import Edits
from ...activation.wrapping import Proxy
from ...core.runs import Tokens, find_runs
from ...errors import UnsupportedUpstreamError
from ..vllm import captured_record

ASK = "report_engine_prompts"  # one entry a row: the placeholder's `Tokens` as a list, or None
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
        from nemo_automodel_patch.integrations.nemo_rl.generator import PromptRecorder

        recorder = PromptRecorder(self.llm, data[ASK])
        result = method(recorder.worker(self, recorder.generate), data, *args, **kwargs)
        result[ANSWER] = recorder.prompts
        return result

    return generate


def _reporting_async(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def generate_async(self: Any, data: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        recorder = None
        if ASK in data:
            from nemo_automodel_patch.integrations.nemo_rl.generator import PromptRecorder

            recorder = PromptRecorder(self.llm, data[ASK])
            self = recorder.worker(self, recorder.stream)
        results = method(self, data, *args, **kwargs)
        try:
            async for index, result in results:
                if recorder is not None:
                    result[ANSWER] = [recorder.prompts[index]]
                yield index, result
        finally:
            await results.aclose()  # upstream cancels its requests when it is closed

    return generate_async


class PromptRecorder:
    """Stands between one call of a worker and its engine, and keeps the prompts that the engine used."""

    def __init__(self, llm: Any, tokens: Sequence[list[int] | None]) -> None:
        self._llm, self._tokens = llm, tokens
        self.prompts: list[tuple[list[int], str | None] | None] = [None] * len(tokens)

    def worker(self, worker: Any, generate: Callable[..., Any]) -> Proxy:
        return Proxy(worker, llm=Proxy(self._llm, generate=generate))

    def generate(self, prompts: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        outputs = self._llm.generate(list(map(unexpanded, prompts, self._tokens)), *args, **kwargs)
        for row, output in enumerate(outputs):
            self._keep(row, output)
        return outputs

    async def stream(self, prompt: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """The asynchronous worker takes one row a call."""
        (tokens,) = self._tokens
        async for output in self._llm.generate(unexpanded(prompt, tokens), *args, **kwargs):
            if self.prompts[0] is None:
                self._keep(0, output)
            yield output

    def _keep(self, row: int, output: Any) -> None:
        if self._tokens[row] is not None and output.prompt_token_ids is not None:
            record = captured_record(output)
            self.prompts[row] = list(output.prompt_token_ids), record.to_json() if record else None


def unexpanded(prompt: Any, tokens: list[int] | None) -> Any:
    """The prompt with one bare placeholder for each image. vLLM would expand expanded ids a second time."""
    if tokens is None or "prompt_token_ids" not in prompt:
        return prompt
    images = (prompt.get("multi_modal_data") or {}).get("image", [])
    ids = list(prompt["prompt_token_ids"])
    runs = [run for run in find_runs(ids, Tokens(*tokens), has_media=False) if run.opened and run.closed]
    for run in reversed(runs[: len(images) if isinstance(images, list | tuple) else 1]):
        ids[run.start - 1 : run.start + run.length + 1] = tokens[:1]
    return prompt | {"prompt_token_ids": ids}
