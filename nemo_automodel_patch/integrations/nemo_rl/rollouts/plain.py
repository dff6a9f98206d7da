"""Checks the plain path, where the learner tokenises the prompt itself: its ids and media must be the engine's.

Every rollout loop flattens its messages, hands the result to `VllmGeneration`, and cuts the outputs by the lengths
that flattening gave it. The hooks stand at those two places, so they do not depend on the loop.
"""

import contextlib
import copy
from collections.abc import AsyncIterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .... import reporting, settings
from ....activation.edits import Edits
from ....activation.wrapping import LOOKUP_ERRORS, Call, explain_drift, required, wrap
from ....core import causes
from ....errors import AlignmentError
from ....record.record import Record
from ..generator import ANSWER, ASK, Sources, media_of
from ..job import Job
from ..transport import Message, add_note, is_generated, segments
from .prompts import OWN_IDS, compare_with_engine, follow_engine, is_expanded_twice

_logs = WeakIdKeyDictionary()  # the messages of each flattened batch of prompts, by its tensor of lengths


def install_links(module: ModuleType, edits: Edits) -> None:
    def flatten(call: Call) -> Any:
        flat, lengths = call()
        if "token_loss_mask" not in flat and Job.current().family:  # with the mask, it is a batch for training
            _logs[lengths] = list(call["message_log_batch"])
        return flat, lengths

    wrap(edits, module, "batched_message_log_to_flat_message", flatten, "message_log_batch", report=flatten)


def install(module: ModuleType, edits: Edits) -> None:
    def generate(call: Call) -> Any:
        turn = _Turn(call)
        return turn.take(0, call())

    def generate_async(call: Call) -> Any:
        turn = _Turn(call)
        return turn.stream(call())

    cls = required(module, "VllmGeneration")
    wrap(edits, cls, "generate", generate, "data", report=generate)
    wrap(edits, cls, "generate_async", generate_async, "data", report=generate_async)


def install_grouping(module: ModuleType, edits: Edits) -> None:
    def as_tokenised(message: Message) -> Message:
        return {**message, "token_ids": torch.tensor(message[OWN_IDS])} if OWN_IDS in message else message

    def prompts(call: Call) -> Any:
        """Gives GRPO the prompts as first tokenised, so that a repair does not change how it groups them."""
        call["message_logs"] = [list(map(as_tokenised, log)) for log in call["message_logs"]]
        return call()

    wrap(edits, module, "extract_initial_prompt_messages", prompts, "message_logs")


class _Turn:
    """One call for responses: asks the workers for their prompts before it, and checks each row after it."""

    def __init__(self, call: Call) -> None:
        self._job, data = Job.current(), call["data"]
        self._lengths, route = data["input_lengths"], self._job.route
        self._logs = _logs.get(self._lengths, ()) if self._job.family and route.repairs else ()
        self._media = media_of(data) if self._logs else []
        if route.strict and not (self._job.vision and self._job.vision.sound_tokens and route.takes_sound):
            self._media = [each._replace(sounds=[]) for each in self._media]  # the job's summary names these
        # A video's placeholders look like an image's.
        asked = [(each.images or (each.sounds and route.strict)) and not each.videos for each in self._media]
        if any(asked):
            call["data"] = copy.copy(data)
            call["data"][ASK] = [settings.job() if each else None for each in asked]

    async def stream(self, results: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(results):  # upstream cancels its request when it is closed
            async for row, outputs in results:
                try:
                    self.take(row, outputs)
                except LOOKUP_ERRORS as error:
                    explain_drift(error, "generate_async")
                    raise
                yield row, outputs

    def take(self, first: int, outputs: Any) -> Any:
        """Checks the rows that `outputs` answer, from the row `first` on."""
        with reporting.guard("generate"):
            answers = outputs.pop(ANSWER, None)
            for place in range(len(outputs["output_ids"])) if self._logs else ():
                self._check(first + place, outputs, place, answers and answers[place])
        return outputs

    def _check(self, row: int, outputs: Any, place: int, answer: tuple[list[int], str | None] | None) -> None:
        prompt, given = self._logs[row], self._media[row]
        has_media = given.images or given.sounds or any(segments(each.get("pixel_values")) for each in prompt)
        # Where the context is full, the engine is not called.
        if given.videos or not has_media or (answer is None and not outputs["generation_lengths"][place]):
            return
        turn = next((each for each in prompt[::-1] if not is_generated(each)), prompt[-1])  # for errors to name
        try:
            self._compare(prompt, turn, given, answer)
        except AlignmentError as error:
            add_note(turn, error)
        if answer is not None and self._job.follows_engine:  # the worker has laid its outputs out by the engine's ids
            own = _ids(prompt)
            if own.tolist() != answer[0]:
                _lay_out(outputs, place, len(answer[0]), own)
            self._lengths[row] = len(own)

    def _compare(self, prompt: Sequence[Message], turn: Message, given: Sources, answer: Any) -> None:
        job = self._job
        if answer is None or job.family is None:
            if job.route.strict:
                raise AlignmentError("The engine's prompt was not reported.", cause=causes.NOT_REPORTED)
            return  # a checked family's job runs on, and its summary says so
        own, engine = _ids(prompt).numpy(), np.asarray(answer[0])
        if settings.reporting() and is_expanded_twice(own, engine, job.family, len(given.images)):
            add_note(turn, would_repair=[causes.EXPANDED_TWICE.code] * len(given.images))
        elif job.vision is not None:
            record = Record.from_json(answer[1]) if answer[1] else None
            follow_engine(prompt, given, engine, record, job.vision, job.route.learner)
        elif compare_with_engine(own, engine, job.family):
            add_note(turn, compared=1)


def _ids(prompt: Sequence[Message]) -> Tensor:
    return torch.cat([message["token_ids"] for message in prompt])


def _lay_out(outputs: Any, place: int, length: int, own: Tensor) -> None:
    """Puts a refused prompt's `own` ids before its response, in place of the engine's prompt of this `length`.

    The row is never trained on, but its per-token fields must still be joined with the others'.
    """
    total, width = int(outputs["unpadded_sequence_lengths"][place]), outputs["output_ids"].shape[1]
    source = torch.cat([torch.arange(len(own)).clamp(max=length - 1), torch.arange(length, total)])
    for key, value in list(outputs.items()):
        if isinstance(value, Tensor) and value.shape[1:2] == (width,):
            outputs[key] = value[:, torch.arange(max(width, len(source))).clamp(max=width - 1)]
            outputs[key][place, : len(source)] = value[place, source]
    outputs["output_ids"][place, : len(own)], outputs["unpadded_sequence_lengths"][place] = own, len(source)
