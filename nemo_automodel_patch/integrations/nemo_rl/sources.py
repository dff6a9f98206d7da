"""What a message carries in place of pixels, and the notes that flattening makes of it for the driver.

Replay buffers store messages, so their part is a stored format. It holds no class of this package.
"""

import dataclasses
import json
from typing import Any, TypedDict

from PIL import Image

from ...errors import AlignmentError, Cause, Misfit, listed
from ...media.image.modality import unrecorded
from ...record.record import Record
from .batches import NOTES, RECORD, Message, segments

SOURCES = "media_sources"
VERSION = 1
# The shape of `pixel_values` on a message that has only sources. A batch that still has it when it is sharded
# stops the job. Without it, Megatron would train on the placeholders as text.
NO_PIXELS = (1, 1)

Refusal = dict[str, Any]  # an `AlignmentError` as plain data


class Sources(TypedDict, total=False):
    """A message's value under `SOURCES`.

    A Gym prompt has it as packed JSON under `PROMPT_SOURCES`, since NeMo-RL copies only packed fields to its rollouts.
    """

    version: int
    images: list[str | bytes | Image.Image]  # as the generator got them
    sounds: list[object]
    record: str  # the generator's, of the whole request; for a video, that of its finished frames
    first: tuple[int, int]  # the indices in that record of the message's first image and first sound
    video_ids: list[int]  # the learner's own prompt, whose timestamps must be the generator's
    repairs: dict[tuple[str, int], str]  # by kind and index, the cause of each repair that was made on the way
    refusal: Refusal
    exempt: bool  # whether NeMo-RL would itself mask the row for a misfit
    index: int  # of a fine-tuning row in its dataset


class Notes(TypedDict, total=False):
    """A flattened row's value under `NOTES`, as packed JSON. `exempt` and `index` are as in `Sources`."""

    refusals: list[tuple[int, Refusal]]  # each with its turn
    repairs: list[tuple[str, str]]  # the kind and the cause of each item that stock would get wrong
    exempt: bool
    index: int


def carry(message: Message, added: Sources) -> None:
    """Adds to what the message carries. The earlier value stays as it is, since other rollouts may share it."""
    message[SOURCES] = {"version": VERSION, **message.get(SOURCES, {}), **added}


def to_refusal(error: AlignmentError) -> Refusal:
    cause = [error.code, error.likely_cause, error.remedy] if error.code else None
    misfits = [dataclasses.asdict(misfit) for misfit in listed(error, row=None, positions=None)]
    return {"summary": error.summary, "misfits": misfits, "cause": cause}


def from_refusal(refusal: Refusal) -> AlignmentError:
    misfits = []
    for fields in refusal["misfits"]:
        size = tuple(fields["size"]) if fields["size"] else None
        misfits.append(Misfit(**fields | {"size": size}))
    cause = Cause(*refusal["cause"]) if refusal["cause"] else None
    return AlignmentError(refusal["summary"], misfits, cause)


def require_version(name: str, found: object) -> None:
    if found != VERSION:
        raise ValueError(
            f"A rollout's `{name}` has format version {found!r}, and this release reads {VERSION}. "
            "Install the same release of nemo-automodel-patch in every environment."
        )


def stored_before(message: Message) -> Sources:
    """Reads a message of releases 0.1 to 0.3, which has its finished media, with `image_record` and `image_notes`."""
    found = Sources(version=VERSION)
    record = sum(map(Record.from_tensor, segments(message.get(RECORD))), Record())
    if NOTES in message:
        note = json.loads(message[NOTES])
        require_version(NOTES, note["version"])
        if note["refusal"]:
            found["refusal"] = note["refusal"]
        found["repairs"] = {("image", index): "other" for index in range(note.get("repaired") or 0)}
        sizes = [size for part in segments(message.get("imgs_sizes")) for size in part.tolist()]
        for size, (_, repaired, text) in zip(sizes, note["images"], strict=False):  # only 0.1 kept its records here
            entry = Record.from_json(text)[0] if text else unrecorded(size)
            record += Record([dataclasses.replace(entry, repaired=repaired)])
    if record:
        found["record"] = record.to_json()
    return found
