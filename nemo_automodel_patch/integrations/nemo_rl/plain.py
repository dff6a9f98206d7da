"""The plain path: the learner tokenises the prompt itself, so its ids and pixels are compared with the engine's."""

import dataclasses
from collections.abc import AsyncIterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...activation.edits import Edits
from ...errors import AlignmentError, Cause, Misfit
from ...insertion.causes import EXPANDED_TWICE
from ...insertion.runs import Run
from ...rollout import Record
from . import gym
from .causes import NOT_REPORTED, PROMPT_DIFFERS, RESIZED_BETWEEN_TURNS
from .engine import ANSWER, ASK
from .job import Job, Vision
from .notes import Message, Note, is_generated
from .reconcile import reconcile, segments, slot_counts, slot_runs
from .wrapping import Call, View, around

OWN_IDS = "learner_token_ids"  # a message's ids from before it took the engine's


def install(module: ModuleType, edits: Edits) -> None:
    def generate(call: Call) -> Any:
        turn = _Turn(call)
        return turn.finish(call())

    async def generate_async(call: Call) -> Any:
        turn = _Turn(call)
        return turn.finish(await call())

    needs = "policy_generation generation_input_data batch input_lengths"
    around(edits, module, "generate_responses", needs, generate)
    around(edits, module, "generate_responses_async", needs, generate_async)
    around(edits, module, "attach_static_multimodal_payload", "target_message_log source_message_log", gym.reattach)


def install_grouping(module: ModuleType, edits: Edits) -> None:
    def prompts(call: Call) -> Any:
        """GRPO cuts prompts by their first length and groups equal ones. A repair must change neither."""
        call["message_logs"] = [
            [
                {**message, "token_ids": torch.tensor(message[OWN_IDS])} if OWN_IDS in message else message
                for message in log
            ]
            for log in call["message_logs"]
        ]
        return call()

    around(edits, module, "extract_initial_prompt_messages", "message_logs", prompts)


class _Turn:
    """One call for responses: asks the workers for their prompts before it, and settles each row after it."""

    def __init__(self, call: Call) -> None:
        self._call, self._vision = call, Job.current().vision
        self._images = _images(call["generation_input_data"]) if self._vision else []
        self._answers: dict[int, Any] = {}
        self._generation = call["policy_generation"]
        if self._vision and any(self._images):
            call["generation_input_data"][ASK] = [self._vision.token if images else None for images in self._images]
            call["policy_generation"] = View(self._generation, generate=self._generate, generate_async=self._stream)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._generation.generate(*args, **kwargs)
        self._answers = dict(enumerate(outputs.pop(ANSWER, ())))
        return outputs

    async def _stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for row, output in self._generation.generate_async(*args, **kwargs):
            self._answers |= dict(enumerate(output.pop(ANSWER, ()), row))
            yield row, output

    def finish(self, result: Any) -> Any:
        if self._vision is None or getattr(self._generation, "cfg", {}).get("backend") != "vllm":
            return result
        for row, images in enumerate(self._images):
            prompt = self._call["batch"]["message_log"][row][:-1]  # without the response that was just added
            if images and row not in self._answers:
                _refuse(prompt, "The engine's prompt was not reported.", [], NOT_REPORTED)
            elif images and self._answers[row] is not None:  # None: the context was full, and the engine not called
                ids, record = self._answers[row]
                settle(prompt, images, np.asarray(ids), record and Record.from_json(record), self._vision)
                self._call["input_lengths"][row] = sum(len(message["token_ids"]) for message in prompt)
        return result


def _images(data: Any) -> list[list[Any]]:
    """Each row's source images. A video's placeholders look like an image's, so its row is left to `forward`."""
    if "vllm_multi_modal_data" in data:  # later releases
        media = [row or {} for row in data["vllm_multi_modal_data"]]
    else:
        videos = data.get("vllm_videos") or [()] * len(data["input_ids"])
        media = [
            {"image": row, "video": video} for row, video in zip(data.get("vllm_images", ()), videos, strict=False)
        ]
    return [[] if _as_list(row.get("video")) else _as_list(row.get("image")) for row in media]


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def settle(
    prompt: Sequence[Message], images: Sequence[Any], engine: np.ndarray, record: Record | None, vision: Vision
) -> None:
    """Gives the prompt's messages the engine's ids and pixels, or a note that says why not."""
    later_turn = any("generation_logprobs" in message for message in prompt)
    notes = [note for message in prompt if later_turn and (note := Note.of(message)) is not None]
    if any(note.refusal for note in notes):
        return
    own = np.concatenate([message["token_ids"].numpy() for message in prompt])
    theirs = slot_runs(engine, vision.token)
    if doubled := [index for index, run in enumerate(theirs) if _is_nested(engine, run, vision.token)]:
        misfits = [Misfit(item=index, detail="the engine framed its placeholders twice") for index in doubled]
        return _refuse(prompt, _lengths(own, engine), misfits, EXPANDED_TWICE)
    if later_turn:
        return _confirm(prompt, notes, own, engine, record, vision)

    pictured = [message for message in prompt if segments(message.get("pixel_values"))]
    counts = [run.length for run in theirs[: len(images)]]
    runs = [slot_runs(message["token_ids"], vision.token) for message in pictured]
    if not sum(map(len, runs)) == len(counts) == len(images):
        detail = f"{len(images)} images, {sum(map(len, runs))} runs for the learner and {len(counts)} for the engine"
        return _refuse(prompt, _lengths(own, engine), [Misfit(detail=detail)], PROMPT_DIFFERS)

    changes, first = {}, 0
    for message, found in zip(pictured, runs, strict=True):
        part = slice(first, first := first + len(found))
        outcome = reconcile(message, images[part], counts[part], vision.settings, record and record[part])
        changes[id(message)] = outcome, _resized(message, found, counts[part])
    ids = [
        changes[id(message)][1]["token_ids"] if id(message) in changes else message["token_ids"] for message in prompt
    ]
    if not np.array_equal(np.concatenate(ids), engine):
        # More than the runs differs. A lone message can still take the engine's ids whole.
        if len(prompt) > 1 or len(_per_token(prompt[0])) > 1:
            return _refuse(prompt, _lengths(own, engine), [_parting(np.concatenate(ids), engine)], PROMPT_DIFFERS)
        changes[id(prompt[0])][1]["token_ids"] = torch.tensor(engine, dtype=ids[0].dtype)

    for message in pictured:
        outcome, fields = changes[id(message)]
        if outcome.note.refusal is None and not torch.equal(fields["token_ids"], message["token_ids"]):
            message[OWN_IDS] = tuple(message["token_ids"].tolist())
            message.update(fields)
        outcome.apply(message)
    return None


def _confirm(
    prompt: Sequence[Message],
    notes: Sequence[Note],
    own: np.ndarray,
    engine: np.ndarray,
    record: Record | None,
    vision: Vision,
) -> None:
    """A later turn cannot be repaired: the earlier responses were sampled from the prompt as it stands."""
    before = [image.record[0].grid if image.record else None for note in notes for image in note.images]
    lengths = [slot_counts(ids, vision.token) for ids in (own, engine)]
    misfits = [
        Misfit(item=index, detail=f"it had {was} placeholders in an earlier turn, and now has another grid, of {now}")
        for index, (grid, was, now) in enumerate(zip(before, *lengths, strict=False))
        if was != now or (record and grid and record[index].grid != grid)
    ]
    if misfits:
        _refuse(prompt, "The engine resized an image between turns.", misfits, RESIZED_BETWEEN_TURNS)
    elif not np.array_equal(own, engine):
        _refuse(prompt, _lengths(own, engine), [_parting(own, engine)], PROMPT_DIFFERS)


def _resized(message: Message, runs: Sequence[Run], counts: Sequence[int]) -> dict[str, Tensor]:
    """The message's per-token fields with runs of other lengths."""
    repeats = torch.ones(len(message["token_ids"]), dtype=torch.int64)
    for run, length in zip(runs, counts, strict=True):
        repeats[run.start : run.start + run.length] = 0
        repeats[run.start] = length
    return {key: value.repeat_interleave(repeats, dim=0) for key, value in _per_token(message).items()}


def _per_token(message: Message) -> dict[str, Tensor]:
    shape = message["token_ids"].shape
    return {key: value for key, value in message.items() if isinstance(value, Tensor) and value.shape[:1] == shape}


def _is_nested(ids: np.ndarray, run: Run, token: int) -> bool:
    return run.opened and run.start >= 2 and ids[run.start - 2] == token + 1


def _lengths(own: np.ndarray, engine: np.ndarray) -> str:
    return f"The engine's prompt ({len(engine)} tokens) is not the learner's ({len(own)} tokens)."


def _parting(own: np.ndarray, engine: np.ndarray) -> Misfit:
    shared = min(len(own), len(engine))
    at = int(np.append(own[:shared] != engine[:shared], True).argmax())
    return Misfit(
        detail=f"from token {at} the engine has {engine[at:][:4].tolist()}, the learner {own[at:][:4].tolist()}"
    )


def _refuse(prompt: Sequence[Message], summary: str, misfits: Sequence[Misfit], cause: Cause) -> None:
    """On the turn's own message, so that the error names that turn."""
    message = next((message for message in reversed(prompt) if not is_generated(message)), prompt[-1])
    note = Note.of(message) or Note()
    dataclasses.replace(note, refusal=AlignmentError(summary, misfits, cause)).attach(message)
