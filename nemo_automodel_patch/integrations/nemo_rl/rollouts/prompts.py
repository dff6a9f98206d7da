"""Gives a prompt that the learner tokenised the ids and the media that the engine used."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .... import reporting, settings
from ....core import causes
from ....core.fit import Item, fit, fit_number
from ....core.runs import Run, Tokens, runs_of
from ....errors import AlignmentError, Misfit
from ....families.family import Family
from ....media.image.settings import WHITE
from ....media.registry import modality_of
from ....media.sound.geometry import SoundSettings
from ....record.compare import fit_record
from ....record.record import Record
from ....rollout.reproduction import Reproduction
from ..generator import Sources
from ..job import Vision, logger
from ..transport import NOTES, Message, add_note, is_generated, record_of, refusal_in, segments
from .messages import Changes, apply, image_changes, slot_runs, sound_changes

OWN_IDS = "learner_token_ids"  # a message's ids from before it took the engine's


def follow_engine(
    prompt: Sequence[Message], given: Sources, engine: np.ndarray, record: Record | None, vision: Vision, learner: str
) -> None:
    """Gives the prompt's messages the `engine`'s ids and media. Raises `AlignmentError` if its ids rule that out."""
    # A dataset's own examples are assistant messages too, so one of these keys must say that the policy has spoken.
    keys = {key for message in prompt for key in message}
    later_turn = any(map(is_generated, prompt)) and keys & {"generation_logprobs", OWN_IDS}
    if later_turn and any(map(_is_known_to_differ, prompt)):
        return
    own = np.concatenate([message["token_ids"].numpy() for message in prompt])
    summary = f"The engine's prompt ({len(engine)} tokens) is not the learner's ({len(own)} tokens)."
    runs = slot_runs(engine, vision.tokens)[: len(given.images)]
    nested = [n for n, run in enumerate(runs) if engine[: run.start][-2:].tolist() == [vision.tokens.start] * 2]
    if nested:
        misfits = [Misfit(item=index, detail="the engine framed its placeholders twice") for index in nested]
        raise AlignmentError(summary, misfits, causes.EXPANDED_TWICE)
    if later_turn:  # no repair now: the earlier responses were sampled from the prompt as it stands
        before = sum(map(record_of, prompt), Record()).images
        fit_record(modality_of("image"), before, runs[: len(before)], causes.RESIZED_BETWEEN_TURNS)
        turned = [n for n, (old, new) in enumerate(zip(before, record or (), strict=False)) if old.size != new.size]
        if turned:
            misfits = [Misfit(item=index, detail="it has another grid of as many tokens") for index in turned]
            raise AlignmentError("The engine resized an image between turns.", misfits, causes.RESIZED_BETWEEN_TURNS)
        if not np.array_equal(own, engine):
            raise AlignmentError(summary, [_first_difference(own, engine)], causes.PROMPT_DIFFERS)
        return

    changes = _changes(prompt, given, engine, record, vision, learner)
    ids = np.concatenate([(changes[n][1] if n in changes else each)["token_ids"] for n, each in enumerate(prompt)])
    if not np.array_equal(ids, engine):
        # More than the runs differs. A lone message can still take the engine's ids whole.
        if len(prompt) > 1 or not changes or len(changes[0][1]) > 1:
            raise AlignmentError(summary, [_first_difference(ids, engine)], causes.PROMPT_DIFFERS)
        changes[0][1]["token_ids"] = torch.tensor(engine, dtype=prompt[0]["token_ids"].dtype)
    for index, (media, per_token) in changes.items():
        prompt[index][OWN_IDS] = tuple(prompt[index]["token_ids"].tolist())
        apply(media if media.get(NOTES) else media | per_token, prompt[index])
    if settings.reporting() and not np.array_equal(own, engine) and not any(map(_is_known_to_differ, prompt)):
        add_note(prompt[-1], would_repair=[causes.PROMPT_DIFFERS.code])


def _is_known_to_differ(message: Message) -> bool:
    """Whether the message was refused, or report mode has left out its repair."""
    unrepaired = settings.reporting() and any(entry.repaired for entry in record_of(message).entries)
    return unrepaired or (NOTES in message and refusal_in(message[NOTES]) is not None)


def compare_with_engine(own: np.ndarray, engine: np.ndarray, family: Family) -> bool:
    """Whether a checked family's prompt is the engine's. Raises `AlignmentError` if their images' runs differ."""
    if np.array_equal(own, engine):
        return True
    theirs, ours = ([run for run in family.runs(ids[None]) if run.opened and run.closed] for ids in (engine, own))
    try:
        fit(theirs, [Item(run.length) for run in ours])
    except AlignmentError as error:
        summary = "The engine gave the prompt's images other numbers of placeholders than the learner's processor."
        raise AlignmentError(summary, error.misfits, causes.SIZED_DIFFERENTLY) from None
    if reporting.is_early(causes.PROMPT_DIFFERS):
        logger.warning("vLLM tokenised a prompt's text otherwise than the learner: %s", _first_difference(own, engine))
    return False


def is_expanded_twice(own: np.ndarray, engine: np.ndarray, family: Family, images: int) -> bool:
    """Whether the engine has put each of the `images`' runs in place of one placeholder of the learner's runs."""
    ours, theirs = (ids.tolist().count(family.tokens["image"].placeholder) for ids in (own, engine))
    return ours > images and theirs == 2 * ours - images


def _changes(
    prompt: Sequence[Message], given: Sources, engine: np.ndarray, record: Record | None, vision: Vision, learner: str
) -> dict[int, tuple[Changes, dict[str, Tensor]]]:
    """For each message with media, by index: the changes to its media, and its per-token fields at the new length."""
    pictured = [each["token_ids"] if segments(each.get("pixel_values")) else () for each in prompt]
    images = _shared_out(pictured, engine, vision.tokens, len(given.images))
    audible = [each["token_ids"] if given.sounds else () for each in prompt]
    sounds = _shared_out(audible, engine, vision.sound_tokens, len(given.sounds))
    on_white = replace(vision.settings, background=WHITE)  # vLLM's setting is for the files that it loads itself
    changes = {}
    for index, (message, seen, heard) in enumerate(zip(prompt, images, sounds, strict=True)):
        media: Changes = {}
        if seen.own:
            part = record[seen.part] if record and record.images else None
            media = image_changes(message, given.images[seen.part], seen.engine, on_white, part)
        if heard.own and vision.sound and not media.get(NOTES):
            part = Record(sounds=record.sounds[heard.part]) if record and record.sounds else None
            sources = given.sounds[heard.part]
            media = media | sound_changes(message, sources, heard.engine, vision.sound, part, record_of(media), learner)
        if media:
            changes[index] = media, _with_runs(message, seen.own + heard.own, seen.engine + heard.engine)
    return changes


def add_clips(message: Message, tokens: Tokens, learner: str) -> None:
    """Gives a fine-tuning message vLLM's clips of its sounds, and as many placeholders."""
    parts = message["content"] if isinstance(message["content"], list) else ()
    sounds = [part["audio"] for part in parts if part.get("type") == "audio"]
    own = slot_runs(message["token_ids"], tokens)
    if not sounds or len(own) != len(sounds):
        return
    made = Reproduction(sounds, None, SoundSettings()).batch().record.sounds
    message.update(_with_runs(message, own, runs_of([each.token_counts[0] for each in made])))
    runs = slot_runs(message["token_ids"], tokens)
    apply(sound_changes(message, sounds, runs, SoundSettings(), None, record_of(message), learner), message)


class _Share(NamedTuple):
    """One message's part of a prompt's images, or of its sounds."""

    own: list[Run]
    engine: list[Run]
    part: slice


def _shared_out(messages: Sequence[Any], engine: np.ndarray, tokens: Tokens | None, sources: int) -> list[_Share]:
    """Divides the engine's runs among the messages. Raises `AlignmentError` if either side has too few or many."""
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
