"""The plain path: the learner tokenises the prompt itself, so its ids and pixels are compared with the engine's."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....activation.edits import Edits
from ....activation.wrapping import Call, Proxy, wrap
from ....core import causes
from ....core.fit import fit_number
from ....core.runs import Run, Tokens
from ....errors import AlignmentError, Misfit
from ....record.image_settings import WHITE
from ....record.record import Record
from ....rollout.reproduction import fit_record
from ..generator import ANSWER, ASK, Sources, media_of
from ..job import Job, Vision
from ..route import AUTOMODEL, MEGATRON
from ..transport import NOTES, Message, is_generated, note_of, record_of, refusal_in, segments
from . import gym, sound
from .messages import Changes, apply, changes_for, slot_runs

OWN_IDS = "learner_token_ids"  # a message's ids from before it took the engine's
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
        """GRPO cuts prompts by their first length and groups equal ones. A repair must change neither."""
        call["message_logs"] = [list(map(as_tokenised, log)) for log in call["message_logs"]]
        return call()

    wrap(edits, module, "extract_initial_prompt_messages", prompts, "message_logs")


class _Turn:
    """One call for responses: asks the workers for their prompts before it, and checks each row after it."""

    def __init__(self, call: Call) -> None:
        self._call, self._generation = call, call["policy_generation"]
        self._vision = Job.current().vision
        self._media = media_of(call["generation_input_data"]) if self._vision else []
        self._answers: dict[int, Any] = {}
        self._set_aside: dict[int, list[Message]] = {}
        if self._vision and not (self._vision.sound_tokens and Job.current().route.learner in (AUTOMODEL, MEGATRON)):
            self._media = [each._replace(sounds=[]) for each in self._media]  # the driver warns of these rows
        if self._vision and any(each.images or each.sounds for each in self._media):
            fields, asked = (
                asdict(self._vision),
                [(each.images or each.sounds) and not each.videos for each in self._media],
            )
            call["generation_input_data"][ASK] = [fields if each else None for each in asked]
            call["policy_generation"] = Proxy(self._generation, generate=self._generate, generate_async=self._stream)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._take(0, self._generation.generate(*args, **kwargs))

    async def _stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for row, outputs in self._generation.generate_async(*args, **kwargs):
            yield row, self._take(row, outputs)

    def _take(self, first: int, outputs: Any) -> Any:
        """The outputs are laid out by the engine's ids. While NeMo-RL cuts them up, those stand in for the prompt."""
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
                follow_engine(prompt, given, np.asarray(answer[0]), record, self._vision)
            except AlignmentError as error:
                # On the turn's own message, so that the error names that turn.
                next((each for each in prompt[::-1] if not is_generated(each)), prompt[-1])[NOTES] = note_of(error)
            _share_out(stand_ins.get(row, {}), prompt)
            self._call["input_lengths"][row] = sum(len(message["token_ids"]) for message in prompt)


def _share_out(stand_in: Message, prompt: Sequence[Message]) -> None:
    """Gives each message its part of what runs along the engine's tokens, such as `routed_experts`."""
    lengths = [len(message["token_ids"]) for message in prompt]
    for key in stand_in.keys() - {"role", "token_ids"}:
        # A refused prompt keeps its own length. It is never trained on, but must still be joined with the others.
        values = stand_in[key][torch.arange(sum(lengths)).clamp(max=len(stand_in[key]) - 1)]
        for message, part in zip(prompt, values.split(lengths), strict=True):
            message[key] = part


def follow_engine(
    prompt: Sequence[Message], given: Sources, engine: np.ndarray, record: Record | None, vision: Vision
) -> None:
    """Gives the prompt's messages the `engine`'s ids and media. Raises `AlignmentError` if its ids rule that out."""
    # A dataset's own examples are assistant messages too, so one of these keys must say that the policy has spoken.
    keys = {key for message in prompt for key in message}
    later_turn = any(map(is_generated, prompt)) and keys & {"generation_logprobs", OWN_IDS}
    if later_turn and any(NOTES in message and refusal_in(message[NOTES]) for message in prompt):
        return
    own = np.concatenate([message["token_ids"].numpy() for message in prompt])
    summary = f"The engine's prompt ({len(engine)} tokens) is not the learner's ({len(own)} tokens)."
    runs = slot_runs(engine, vision.tokens)[: len(given.images)]
    nested = [n for n, run in enumerate(runs) if engine[: run.start][-2:].tolist() == [vision.tokens.start] * 2]
    if nested:
        misfits = [Misfit(item=index, detail="the engine framed its placeholders twice") for index in nested]
        raise AlignmentError(summary, misfits, causes.EXPANDED_TWICE)
    if later_turn:  # no repair now: the earlier responses were sampled from the prompt as it stands
        before = sum(map(record_of, prompt), Record())
        fit_record(runs[: len(before)], before, causes.RESIZED_BETWEEN_TURNS)
        turned = [n for n, (old, new) in enumerate(zip(before, record or (), strict=False)) if old.size != new.size]
        if turned:
            misfits = [Misfit(item=index, detail="it has another grid of as many tokens") for index in turned]
            raise AlignmentError("The engine resized an image between turns.", misfits, causes.RESIZED_BETWEEN_TURNS)
        if not np.array_equal(own, engine):
            raise AlignmentError(summary, [_first_difference(own, engine)], causes.PROMPT_DIFFERS)
        return

    changes = _changes(prompt, given, engine, record, vision)
    ids = np.concatenate([(changes[n][1] if n in changes else each)["token_ids"] for n, each in enumerate(prompt)])
    if not np.array_equal(ids, engine):
        # More than the runs differs. A lone message can still take the engine's ids whole.
        if len(prompt) > 1 or not changes or len(changes[0][1]) > 1:
            raise AlignmentError(summary, [_first_difference(ids, engine)], causes.PROMPT_DIFFERS)
        changes[0][1]["token_ids"] = torch.tensor(engine, dtype=prompt[0]["token_ids"].dtype)
    for index, (media, per_token) in changes.items():
        prompt[index][OWN_IDS] = tuple(prompt[index]["token_ids"].tolist())
        apply(media if media.get(NOTES) else media | per_token, prompt[index])


def _changes(
    prompt: Sequence[Message], given: Sources, engine: np.ndarray, record: Record | None, vision: Vision
) -> dict[int, tuple[Changes, dict[str, Tensor]]]:
    """By the index of each message with media: those media as the engine had them, and its fields along the ids."""
    pictured = [each["token_ids"] if segments(each.get("pixel_values")) else () for each in prompt]
    images = _shared_out(pictured, engine, vision.tokens, len(given.images))
    sounds = _shared_out(
        [each["token_ids"] if given.sounds else () for each in prompt], engine, vision.sound_tokens, len(given.sounds)
    )
    settings = replace(vision.settings, background=WHITE)  # vLLM's setting is for the files that it loads itself
    changes = {}
    for index, (message, seen, heard) in enumerate(zip(prompt, images, sounds, strict=True)):
        media: Changes = {}
        if seen.own:
            part = record[seen.part] if record else None
            media = changes_for(message, given.images[seen.part], seen.engine, settings, part)
        if heard.own and vision.sound and not media.get(NOTES):
            part = Record(sounds=record.sounds[heard.part]) if record is not None and record.sounds else None
            media = media | sound.changes_for(
                message, given.sounds[heard.part], heard.engine, vision.sound, part, record_of(media)
            )
        if media:
            changes[index] = media, _with_runs(message, seen.own + heard.own, seen.engine + heard.engine)
    return changes


class _Share(NamedTuple):
    """One message's part of a prompt's images, or of its sounds."""

    own: list[Run]
    engine: list[Run]
    part: slice


def _shared_out(messages: Sequence[Any], engine: np.ndarray, tokens: Tokens | None, sources: int) -> list[_Share]:
    """From each message's ids. Raises `AlignmentError` unless both sides have a run for each of the sources."""
    if tokens is None or not (sources or any(map(len, messages))):
        return [_Share([], [], slice(0))] * len(messages)
    own, runs = [slot_runs(ids, tokens) for ids in messages], slot_runs(engine, tokens)[:sources]
    for side in (runs, [run for found in own for run in found]):
        fit_number(side, sources, causes.PROMPT_DIFFERS)
    parts = [slice(*ends) for ends in pairwise(accumulate(map(len, own), initial=0))]
    return [_Share(found, runs[part], part) for found, part in zip(own, parts, strict=True)]


def _with_runs(message: Message, own: Sequence[Run], wanted: Sequence[Run]) -> dict[str, Tensor]:
    """The message's per-token fields, with each of its `own` runs at the `wanted` run's length."""
    shape = message["token_ids"].shape
    repeats = torch.ones(shape, dtype=torch.int64)
    for run, other in zip(own, wanted, strict=True):
        repeats[run.start : run.start + run.length] = 0
        repeats[run.start] = other.length
    fields = {key: value for key, value in message.items() if isinstance(value, Tensor) and value.shape[:1] == shape}
    return {key: value.repeat_interleave(repeats, dim=0) for key, value in fields.items()}


def _first_difference(own: np.ndarray, engine: np.ndarray) -> Misfit:
    shared = min(len(own), len(engine))
    at = int(np.append(own[:shared] != engine[:shared], True).argmax())
    theirs, ours = engine[at:][:4].tolist(), own[at:][:4].tolist()
    return Misfit(detail=f"from token {at} the engine has {theirs}, the learner {ours}")
