"""Checks the plain path, where the learner tokenises the prompt itself: its ids and media must be the engine's."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import asdict
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ....activation.edits import Edits
from ....activation.wrapping import Call, Proxy, wrap
from ....core import causes
from ....errors import AlignmentError
from ....record.record import Record
from ..generator import ANSWER, ASK, media_of
from ..job import Job
from ..route import AUTOMODEL, MEGATRON
from ..transport import NOTES, Message, is_generated, note_of, segments
from . import gym
from .prompts import OWN_IDS, follow_engine

_CANNOT_ANSWER = (None, "dynamo")  # generation backends whose workers are not NeMo-RL's own for vLLM


def install(module: ModuleType, edits: Edits) -> None:
    def generate(call: Call) -> Any:
        with _Turn(call):
            return call()

    async def generate_async(call: Call) -> Any:
        with _Turn(call):
            return await call()

    needs = "policy_generation generation_input_data batch input_lengths"
    wrap(edits, module, "generate_responses", generate, needs)
    wrap(edits, module, "generate_responses_async", generate_async, needs)
    wrap(edits, module, "attach_static_multimodal_payload", gym.reattach, "target_message_log source_message_log")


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
        self._call, self._generation = call, call["policy_generation"]
        job = Job.current()
        self._vision, self._learner = job.vision, job.route.learner
        self._media = media_of(call["generation_input_data"]) if self._vision else []
        self._answers: dict[int, Any] = {}
        self._set_aside: dict[int, list[Message]] = {}
        if self._vision and not (self._vision.sound_tokens and self._learner in (AUTOMODEL, MEGATRON)):
            self._media = [each._replace(sounds=[]) for each in self._media]  # the driver warns of these rows
        if self._vision and any(each.images or each.sounds for each in self._media):
            fields = asdict(self._vision)
            asked = [(each.images or each.sounds) and not each.videos for each in self._media]
            call["generation_input_data"][ASK] = [fields if each else None for each in asked]
            call["policy_generation"] = Proxy(self._generation, generate=self._generate, generate_async=self._stream)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._take(0, self._generation.generate(*args, **kwargs))

    async def _stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for row, outputs in self._generation.generate_async(*args, **kwargs):
            yield row, self._take(row, outputs)

    def _take(self, first: int, outputs: Any) -> Any:
        """Keeps the engine's prompts. One that differs replaces the row's own while NeMo-RL cuts up the outputs."""
        for row, answer in enumerate(outputs.pop(ANSWER, ()), first):
            self._answers[row], log = answer, self._call["batch"]["message_log"][row]
            if answer is not None and answer[0] != [token for each in log for token in each["token_ids"].tolist()]:
                self._set_aside[row], log[:] = log[:], [{"role": "user", "token_ids": torch.tensor(answer[0])}]
                self._call["input_lengths"][row] = len(answer[0])
        return outputs

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        logs = self._call["batch"]["message_log"]
        stand_ins = {row: logs[row][0] for row in self._set_aside}
        for row, prompt in self._set_aside.items():
            logs[row][:1] = prompt
        if failure is None:
            self._check(stand_ins)

    def _check(self, stand_ins: Mapping[int, Message]) -> None:
        for row, given in enumerate(self._media):
            *prompt, response = self._call["batch"]["message_log"][row]
            answer, has_pixels = self._answers.get(row), any(segments(each.get("pixel_values")) for each in prompt)
            # A video's placeholders look like an image's. And where the context is full, the engine is not called.
            has_media = given.images or given.sounds or has_pixels
            if given.videos or not has_media or (answer is None and not len(response["token_ids"])):
                continue
            if answer is None and getattr(self._generation, "cfg", {}).get("backend") in _CANNOT_ANSWER:
                continue  # the driver warns of these rows
            try:
                if answer is None or self._vision is None:
                    raise AlignmentError("The engine's prompt was not reported.", cause=causes.NOT_REPORTED)
                record = Record.from_json(answer[1]) if answer[1] else None
                follow_engine(prompt, given, np.asarray(answer[0]), record, self._vision, self._learner)
            except AlignmentError as error:
                # On the turn's own message, so that the error names that turn.
                next((each for each in prompt[::-1] if not is_generated(each)), prompt[-1])[NOTES] = note_of(error)
            _share_out(stand_ins.get(row, {}), prompt)
            self._call["input_lengths"][row] = sum(len(message["token_ids"]) for message in prompt)


def _share_out(stand_in: Message, prompt: Sequence[Message]) -> None:
    """Splits the per-token fields of the engine's prompt, such as `routed_experts`, among the row's messages."""
    lengths = [len(message["token_ids"]) for message in prompt]
    for key in stand_in.keys() - {"role", "token_ids"}:
        # A refused prompt keeps its own length. It is never trained on, but must still be joined with the others.
        values = stand_in[key][torch.arange(sum(lengths)).clamp(max=len(stand_in[key]) - 1)]
        for message, part in zip(prompt, values.split(lengths), strict=True):
            message[key] = part
