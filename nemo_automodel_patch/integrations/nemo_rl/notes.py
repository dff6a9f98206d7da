"""What was found out about a message's images, and how that reaches the policy.

A note is JSON text: replay buffers store messages, in environments that may not have this package. Flattening turns
a row's notes into a `PackedTensor` of bytes, the only kind of extra field that NeMo-RL carries to its workers.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch

from ...activation.edits import Edits
from ...errors import AlignmentError, Cause, Misfit
from ...rollout import Level, Record
from .wrapping import Call, around, required

KEY = "image_notes"
VERSION = 1

Message = MutableMapping[str, Any]


@dataclass(frozen=True)
class Checked:
    """One image that fits its placeholders."""

    level: Level
    repaired: bool = False
    record: Record | None = None  # of this image alone


@dataclass(frozen=True)
class Note:
    images: tuple[Checked, ...] = ()
    refusal: AlignmentError | None = None

    def attach(self, message: Message) -> None:
        images = [[image.level, image.repaired, image.record and image.record.to_json()] for image in self.images]
        refusal = None
        if (error := self.refusal) is not None:
            refusal = {
                "summary": error.summary,
                "misfits": [dataclasses.asdict(misfit) for misfit in error.misfits],
                "cause": error.code and [error.code, error.likely_cause, error.remedy],
            }
        message[KEY] = json.dumps({"version": VERSION, "images": images, "refusal": refusal})

    @classmethod
    def of(cls, message: Mapping[str, Any]) -> Self | None:
        return cls.parse(message[KEY]) if KEY in message else None

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ValueError(
                f"A rollout's `{KEY}` has format version {fields['version']!r}, and this release reads {VERSION}. "
                "Install the same release of nemo-automodel-patch in every environment."
            )
        images = tuple(
            Checked(Level(level), repaired, record and Record.from_json(record))
            for level, repaired, record in fields["images"]
        )
        if (refusal := fields["refusal"]) is None:
            return cls(images)
        misfits = [Misfit(**{name: _tupled(value) for name, value in each.items()}) for each in refusal["misfits"]]
        return cls(images, AlignmentError(refusal["summary"], misfits, refusal["cause"] and Cause(*refusal["cause"])))


def _tupled(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def restated(error: AlignmentError, misfits: Iterable[Misfit], summary: str | None = None) -> AlignmentError:
    """The same cause with other misfits."""
    cause = Cause(error.code, str(error.likely_cause), str(error.remedy)) if error.code else None
    return AlignmentError(summary or error.summary, misfits, cause)


def listed(error: AlignmentError) -> tuple[Misfit, ...]:
    """At least one misfit, so that there is something to name a sample and a turn on."""
    return error.misfits or (Misfit(detail=error.summary),)


def is_generated(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "assistant"


def unpack(payload: np.ndarray) -> list[tuple[int, Note]]:
    """A row's notes, each with its turn."""
    return [(turn, Note.parse(text)) for turn, text in json.loads(payload.astype(np.uint8).tobytes())]


def install(module: ModuleType, edits: Edits) -> None:
    packed = required(module, "PackedTensor")

    def flatten(call: Call) -> Any:
        flat = call()
        if KEY in flat:
            notes, turn = [], 0
            for message in call["message_log"]:
                if KEY in message:
                    notes.append((turn, message[KEY]))
                turn += is_generated(message)
            flat[KEY] = packed(torch.frombuffer(bytearray(json.dumps(notes), "ascii"), dtype=torch.uint8), 0)
        return flat

    around(edits, module, "message_log_to_flat_messages", "message_log", flatten)
