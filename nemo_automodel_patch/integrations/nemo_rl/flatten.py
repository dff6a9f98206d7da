"""Makes the learner's media from each message's sources, where messages are flattened into a batch.

The messages stay as they are, so a replay buffer holds no pixels. Those of a prompt that is still to be answered are
not made. The rollouts of one prompt share one tensor.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...core.runs import find_runs
from ...errors import AlignmentError, refusal
from ...families.family import Family
from ...media.image.settings import WHITE
from ...media.modality import Tensors
from ...record.compare import repair_cause
from ...record.record import Record
from ...rollout.materialize import Made, Request, materialize
from . import batches, video
from .batches import FIELDS, NOTES, PROMPT_SOURCES, RECORD, SAMPLED, Batch, Message, is_packed, pack, segments
from .fields import Packer, stock_images
from .job import Job
from .sources import NO_PIXELS, SOURCES, Notes, Sources, from_refusal, require_version, stored_before, to_refusal

Log = Sequence[Message]
_OURS = {SOURCES, *FIELDS}
_prompts = WeakIdKeyDictionary()  # the messages of each flattened batch, by its tensor of lengths
_record_in = functools.lru_cache(maxsize=64)(Record.from_json)  # a group's rollouts follow each other


@dataclass
class _Turn:
    """A message that carries sources, in the copy that is flattened."""

    row: int
    number: int  # of responses before it
    message: Message
    sources: Sources
    requests: dict[str, Request] = field(default_factory=dict)  # by kind


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, module, "batched_message_log_to_flat_message", _flatten, "message_log_batch", report=_flatten)


def messages_of(lengths: Tensor) -> Sequence[Log]:
    """Returns the logs that were flattened into the prompts of these `lengths`, or none for any other tensor."""
    return _prompts.get(lengths, ())


def _flatten(call: Call) -> tuple[Batch, Tensor]:
    job, given = Job.current(), call["message_log_batch"]
    if job.family is None:
        return call()
    logs = call["message_log_batch"] = [[_stocks_part(message) for message in log] for log in given]
    notes = [Notes() for _ in logs]
    with reporting.guard("flattening"):
        _make_media(_turns(given, logs), notes, job, job.family)
    if job.family.strict and not settings.reporting():
        _share_segments(logs)

    flat, lengths = call()
    if any(notes):
        flat[NOTES] = pack([batches.json_tensor(note) if note else None for note in notes])
    if "token_loss_mask" in flat:
        flat[SAMPLED] = pack(list(flat["token_loss_mask"]))
    else:
        _prompts[lengths] = list(given)
    return flat, lengths


def _stocks_part(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key not in _OURS}
    if [part.shape for part in segments(kept.get("pixel_values"))] == [NO_PIXELS]:
        del kept["pixel_values"], kept["imgs_sizes"]
    return kept


def _share_segments(logs: Sequence[Log]) -> None:
    """Turns deduplication on in every packed field if one has it, because NeMo-RL cannot join the two kinds."""
    packed = [value for log in logs for message in log for value in message.values() if is_packed(value)]
    if any(value.deduplication_enabled for value in packed):
        for value in packed:
            value.enable_deduplication()


def _turns(given: Sequence[Log], logs: Sequence[Log]) -> list[_Turn]:
    """Returns each message that carries something, and that a learner is about to get."""
    turns, parsed = [], dict[int, Sources]()
    for row, log in enumerate(given):
        is_response = [message.get("role") == "assistant" for message in log]
        for index, message in enumerate(log):
            if _OURS.isdisjoint(message) or not ("token_loss_mask" in message or any(is_response[index:])):
                continue
            if SOURCES in message:  # it wins over the prompt's, since an agent may have replaced the dataset's images
                sources = message[SOURCES]
            elif parts := segments(message.get(PROMPT_SOURCES)):
                sources = parsed[id(parts[0])] = parsed.get(id(parts[0])) or batches.json_in(parts[0])
            else:
                sources = stored_before(message)
            require_version(SOURCES, sources["version"])
            turns.append(_Turn(row, sum(is_response[:index]), logs[row][index], sources))
    return turns


def _make_media(turns: Sequence[_Turn], notes: Sequence[Notes], job: Job, family: Family) -> None:
    """Gives each turn's message its media and their record, and its row's `notes` what was repaired or refused."""
    for turn in turns:
        turn.requests = _requests(turn, job, family)
    requests = [request for turn in turns for request in turn.requests.values()]
    needs_processor = any(turn.sources.get("images") and "pixel_values" not in turn.message for turn in turns)
    results = iter(materialize(requests, stock_images(job).processor if needs_processor else None))
    packer = Packer(job)
    for turn in turns:
        note, made = notes[turn.row], {kind: next(results) for kind in turn.requests}
        try:
            repairs = _finish(turn, made, packer, family)
        except AlignmentError as error:
            note.setdefault("refusals", []).append((turn.number, to_refusal(error)))
            note["exempt"] = turn.sources.get("exempt", False)
        else:
            if repairs:
                note.setdefault("repairs", []).extend((kind, cause) for (kind, _), cause in repairs.items())
        if "index" in turn.sources:
            note["index"] = turn.sources["index"]


def _requests(turn: _Turn, job: Job, family: Family) -> dict[str, Request]:
    sources, ids, requests = turn.sources, turn.message["token_ids"], {}
    record = _record_in(sources["record"]) if "record" in sources else None
    first_image, first_sound = sources.get("first", (0, 0))
    if (images := sources.get("images")) and job.images:
        if record is None and job.route.generator == "vllm" and not (job.observed or settings.resize_is_set()):
            raise refusal("this job", "its rollouts came before vLLM's engines could be asked for their settings")
        # Report mode predicts the enforcing engine. vLLM's background is only for the files that it loads itself.
        wanted = replace(job.images, one_grid=True) if settings.reporting() else job.images
        wanted = replace(wanted, background=WHITE) if "first" in sources else wanted
        own = None
        if pixels := segments(turn.message.get("pixel_values")):
            sizes = segments(turn.message.get("imgs_sizes"))
            own = Tensors(pixels, torch.cat(sizes).numpy() if sizes else None)
        part = record[first_image : first_image + len(images)] if record else None
        requests["image"] = Request(images, find_runs(ids, family.tokens["image"], has_media=True), wanted, part, own)
    if sounds := sources.get("sounds"):
        part = Record(sounds=record.sounds[first_sound : first_sound + len(sounds)]) if record else None
        runs = find_runs(ids, family.tokens["clip"], has_media=True)
        requests["sound"] = Request(sounds, runs, job.sound, part or None)
    return requests


def _finish(
    turn: _Turn, made: dict[str, list[Made] | AlignmentError], packer: Packer, family: Family
) -> dict[tuple[str, int], str]:
    """Puts what was `made` into the turn's message, and returns its repairs. Raises `AlignmentError` to refuse it."""
    sources, message = turn.sources, turn.message
    if "refusal" in sources:
        raise from_refusal(sources["refusal"])
    items = {}
    for kind, result in made.items():
        if isinstance(result, AlignmentError):
            raise result
        items[kind] = result
    record = Record.of(item.entry for result in items.values() for item in result)
    if not made and "record" in sources:  # a video, or a stored rollout: its media are finished
        record = _record_in(sources["record"])

    repairs = dict(sources.get("repairs", {}))
    if any(entry.repaired for entry in record.entries):
        sizes = [size for part in segments(message.get("imgs_sizes")) for size in part.tolist()]
        for kind in ("image", "video", "sound"):
            for index, entry in enumerate(record.of_kind(kind)):
                if entry.repaired:
                    repairs[kind, index] = repair_cause(entry, sizes)
    if settings.reporting() and repairs:  # stock's media stay, and are known to be wrong
        return repairs
    if "video_ids" in sources:
        video.compare_prompts(np.array(sources["video_ids"]), message["token_ids"].numpy(), family.tokens["image"])
    if not settings.reporting():
        packer.put(message, items)
    if record:
        message[RECORD] = packer.record(record)
    return repairs
