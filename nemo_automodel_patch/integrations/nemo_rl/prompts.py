"""On the plain path, holds each prompt to the engine's ids, and gives its messages the sources that vLLM got.

Every rollout loop flattens its messages and hands the result to `VllmGeneration`, so the hooks need not know the loop.
"""

import contextlib
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import LOOKUP_ERRORS, Call, explain_drift, required, wrap
from ...core import causes
from ...core.fit import Item, fit
from ...core.runs import find_runs
from ...errors import AlignmentError, Misfit
from ...families.family import Family
from ...media.image import sources as images
from ..vllm.prompts import items_in
from . import engines
from .batches import Batch, Message
from .flatten import messages_of
from .generator import ANSWER, ASK, Answer
from .job import Job
from .sources import SOURCES, Sources, carry, to_refusal


class _Media(NamedTuple):
    """What one row gives the generator."""

    images: list[Any]
    sounds: list[object]


def install(module: ModuleType, edits: Edits) -> None:
    def generate(call: Call) -> Batch:
        turn = _Turn(call)
        return turn.take(0, call())

    def generate_async(call: Call) -> AsyncIterator[tuple[int, Batch]]:
        turn = _Turn(call)
        return turn.stream(call())

    cls = required(module, "VllmGeneration")
    wrap(edits, cls, "generate", generate, "data", report=generate)
    wrap(edits, cls, "generate_async", generate_async, "data", report=generate_async)
    engines.install(cls, edits)


class _Turn:
    """One call for responses: asks the workers for their prompts before it, and checks each row after it."""

    def __init__(self, call: Call) -> None:
        job, data = Job.current(), call["data"]
        self._family, self._logs = job.family, messages_of(data["input_lengths"])
        self._media = [_media_of(data, row, job) for row in range(len(self._logs))]
        if any(self._media):
            call["data"] = copy.copy(data)
            call["data"][ASK] = [settings.job() if media else None for media in self._media]

    async def stream(self, results: AsyncGenerator[tuple[int, Batch]]) -> AsyncIterator[tuple[int, Batch]]:
        async with contextlib.aclosing(results):  # NeMo-RL cancels its request when it is closed
            async for row, outputs in results:
                try:
                    self.take(row, outputs)
                except LOOKUP_ERRORS as error:
                    explain_drift(error, "generate_async")
                    raise
                yield row, outputs

    def take(self, first: int, outputs: Batch) -> Batch:
        """Checks the rows that `outputs` answer, from the row `first` on."""
        answers = outputs.pop(ANSWER, None)
        if not any(self._media) or self._family is None:
            return outputs
        with reporting.guard("generate"):
            for place, length in enumerate(outputs["generation_lengths"].tolist()):
                media, answer = self._media[first + place], answers[place] if answers else None
                if media and (answer or length):  # where the context is full, the engine is not called
                    _check(self._logs[first + place], media, Answer(*answer) if answer else None, self._family)
        return outputs


def _media_of(data: Batch, row: int, job: Job) -> _Media | None:
    """Returns a row's media, or None if this package does nothing with them."""
    if "vllm_multi_modal_data" in data:  # later releases
        given = data["vllm_multi_modal_data"][row] or {}
    else:
        given = {name: data[f"vllm_{name}s"][row] for name in ("image", "video", "audio") if f"vllm_{name}s" in data}
    media = _Media(items_in(given, "image"), items_in(given, "audio") if job.route.takes_sound else [])
    if not job.route.repairs or items_in(given, "video"):  # a video's placeholders look like an image's
        return None
    return media if media.images or media.sounds else None


def _check(prompt: Sequence[Message], media: _Media, answer: Answer | None, family: Family) -> None:
    """Gives the prompt's messages their sources, or its last one a refusal."""
    last = next(message for message in reversed(prompt) if message["role"] != "assistant" or message is prompt[0])
    if answer is None:
        error = AlignmentError("The engine's prompt was not reported.", cause=causes.NOT_REPORTED)
    elif answer.other_ids is not None:
        own = torch.cat([message["token_ids"] for message in prompt]).numpy()
        error = _difference(own, np.array(answer.other_ids), family, len(media.images))
        if error.code == causes.SIZED_DIFFERENTLY.code and "first" in prompt[0].get(SOURCES, {}):
            error = AlignmentError(error.summary, error.misfits, causes.RESIZED_BETWEEN_TURNS)
    elif family.strict:
        return _share_out(prompt, media, answer.record, family)
    elif SOURCES not in prompt[0] and not all(map(_is_taken_as_stored, media.images)):
        error = AlignmentError("vLLM rotated or composited an image.", cause=causes.OTHER_DATA_PROCESSOR)
    else:
        return None

    repairs = prompt[0].get(SOURCES, {}).get("repairs", {})
    repairable = repairs or error.code in (causes.PROMPT_DIFFERS.code, causes.EXPANDED_TWICE.code)
    if settings.reporting() and repairable:  # enforcing would have sent the learner's ids
        items = [("image", index) for index in range(len(media.images))] or [("sound", 0)]
        return carry(prompt[0], {"repairs": repairs or dict.fromkeys(items, str(error.code))})
    return carry(last, {"refusal": to_refusal(error)})


def _is_taken_as_stored(source: images.Source) -> bool:
    with images.opened(source) as image:
        return images.shows_as_stored(images.as_vllm_takes(image), image)


def _share_out(prompt: Sequence[Message], media: _Media, record: str | None, family: Family) -> None:
    """Gives each message the sources that its runs stand for. One that has them from an earlier turn keeps those."""
    image = sound = 0
    for message in prompt:
        pictures, sounds = media.images[image:], media.sounds[sound:]
        if message is not prompt[-1]:
            ids = message["token_ids"]
            pictures = pictures[: len(find_runs(ids, family.tokens["image"], has_media=False))]
            if sounds:
                sounds = sounds[: len(find_runs(ids, family.tokens["clip"], has_media=False))]
        if (pictures or sounds) and "first" not in message.get(SOURCES, {}):
            added = Sources(images=pictures, sounds=sounds, first=(image, sound))
            carry(message, added | {"record": record} if record else added)
        image, sound = image + len(pictures), sound + len(sounds)


def _difference(own: np.ndarray, engine: np.ndarray, family: Family, images: int) -> AlignmentError:
    """Returns the error that says how the `engine`'s prompt differs from the learner's `own`."""
    summary = f"The engine's prompt ({len(engine)} tokens) is not the learner's ({len(own)} tokens)."
    tokens = family.tokens["image"]
    ours, theirs = (own == tokens.placeholder).sum(), (engine == tokens.placeholder).sum()
    if ours > images and theirs == 2 * ours - images:
        return AlignmentError(summary, cause=causes.EXPANDED_TWICE)
    try:
        wanted = [Item(run.length) for run in find_runs(own, tokens, has_media=False)]
        fit(find_runs(engine, tokens, has_media=False), wanted)
    except AlignmentError as error:
        return AlignmentError(summary, error.misfits, causes.SIZED_DIFFERENTLY)
    shared = min(len(own), len(engine))
    at = int(np.append(own[:shared] != engine[:shared], True).argmax())
    detail = f"from token {at} the engine has {engine[at:][:4].tolist()}, the learner {own[at:][:4].tolist()}"
    return AlignmentError(summary, [Misfit(detail=detail)], causes.PROMPT_DIFFERS)
