"""Applies `reconcile` to one NeMo-RL message."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....core.runs import Run, Tokens, find_runs
from ....errors import AlignmentError
from ....media.image.settings import ImageSettings
from ....media.image.sources import Source
from ....media.modality import Parts, Tensors
from ....media.pixels import padded
from ....record.record import Record
from ....rollout.verification import reconcile
from ..transport import NOTES, RECORD, Message, note_of, packed_like, segments

Changes = dict[str, Any]  # the fields of a message to replace; None removes one

# The rollouts of one prompt share their pixels, and so share one repair for as long as those pixels live.
_known = WeakIdKeyDictionary()


def slot_runs(ids: Any, tokens: Tokens) -> list[Run]:
    return find_runs(ids, tokens, has_media=True) if len(ids) else []


def changes_for(
    message: Mapping[str, Any],
    sources: Sequence[Source],
    runs: Sequence[Run],
    settings: ImageSettings,
    record: Record | None = None,
    ask: Callable[[list[str], list[int]], Record | None] | None = None,
) -> Changes:
    """What gives the message the generator's pixels for `runs`, and their record. A misfit gives a note instead."""
    pixels = message["pixel_values"]
    known = _known.setdefault(segments(pixels)[0], {}) if pixels.deduplication_enabled else {}
    key = tuple((run.length, run.cut) for run in runs), settings, record and record.images
    if key not in known:
        try:
            tiles, sealed = reconcile(runs, sources, _own_pixels(message), settings, record, ask)
        except AlignmentError as error:
            known[key] = {RECORD: None, NOTES: note_of(error)}
        except ValueError as error:  # a source that cannot be read
            known[key] = {RECORD: None, NOTES: note_of(AlignmentError(str(error)))}
        else:
            known[key] = {RECORD: packed_like(pixels, sealed.to_tensor()), NOTES: None}
            known[key] |= _media(message, tiles, sealed) if any(image.repaired for image in sealed) else {}
    return known[key]


def apply(changes: Changes, message: Message) -> None:
    for key, value in changes.items():
        if value is None:
            message.pop(key, None)
        else:
            message[key] = value if isinstance(value, Tensor) else copy.copy(value)  # `.to()` changes a wrapper


def _own_pixels(message: Mapping[str, Any]) -> Tensors:
    """The pixels that the learner's processor put into the message."""
    sizes = segments(message.get("imgs_sizes"))
    return Tensors(segments(message["pixel_values"]), torch.cat(sizes).numpy() if sizes else None)


def _media(message: Mapping[str, Any], images: list[Parts], record: Record) -> Changes:
    like = message["pixel_values"]
    tiles = [tile for image in images for tile in image]
    # Later releases stack images of one size, and keep others apart until they reach the worker.
    later = hasattr(like, "preprocess_mode")
    apart = later and len({tile.shape for tile in tiles}) > 1
    names = ("preprocess_mode", "preprocess_kwargs")
    options = {name: getattr(like, name) for name in names} if later else {"pad_to_max_shape": True}
    pixels = [tile[None].clone() for tile in tiles] if apart else padded(tiles)
    changes = {"pixel_values": packed_like(like, pixels, **options)}

    described = {"imgs_sizes": [tile.shape[1:] for tile in tiles], "num_frames": [1] * len(tiles)}
    described |= {"num_tokens": record.token_counts, "num_patches": list(map(len, images))}
    for key, values in described.items():
        if key in message or key == "imgs_sizes":
            # Rows are joined field by field, so each field keeps the type that the processor gave it.
            column = torch.tensor(values, dtype=segments(message[key])[0].dtype if key in message else torch.int32)
            changes[key] = packed_like(like, list(column.split(1)) if apart else column)  # segment for segment
    return changes | {"image_grid_hw": None}  # transformers' own processor: it describes the pixels that were replaced
