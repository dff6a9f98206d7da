"""Applies `reconcile` to the images and the sounds of one NeMo-RL message."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.weak import WeakIdKeyDictionary

from .... import settings as environment
from ....core.runs import Run, Tokens, find_runs
from ....errors import AlignmentError
from ....media.image.settings import ImageSettings
from ....media.image.sources import Source
from ....media.modality import Parts, Tensors
from ....media.pixels import padded
from ....media.sound.geometry import SoundSettings
from ....record.record import Record
from ....rollout.batches import SoundBatch
from ....rollout.verification import reconcile
from .. import once
from ..route import AUTOMODEL
from ..transport import (
    FIELDS,
    MEGATRON_SOUND,
    NOTES,
    RECORD,
    SOUND,
    SOUND_FIELDS,
    Message,
    keeps_images_apart,
    note_of,
    packed_like,
    packing_options,
    padding_option,
    segments,
)
from . import cache

Changes = dict[str, Any]  # the fields of a message to replace; None removes one

# The rollouts of one prompt share their pixels, and so share one repair for as long as those pixels live.
_known = WeakIdKeyDictionary()


def slot_runs(ids: Any, tokens: Tokens) -> list[Run]:
    return find_runs(ids, tokens, has_media=True) if len(ids) else []


def image_changes(
    message: Mapping[str, Any],
    sources: Sequence[Source],
    runs: Sequence[Run],
    settings: ImageSettings,
    record: Record | None = None,
    ask: Callable[[list[str], list[int]], Record | None] | None = None,
) -> Changes:
    """The changes that give a message the generator's pixels for `runs` and their record, or else a refusal."""
    pixels = message["pixel_values"]
    known = _known.setdefault(segments(pixels)[0], {}) if pixels.deduplication_enabled else {}
    key = tuple((run.length, run.cut) for run in runs), settings, record and record.images
    if key in known:
        return known[key]
    # Without deduplication each rollout has its own copy of the pixels. vLLM's record and their checksums name them.
    recorded = record and all(image.checksum for image in record) and not pixels.deduplication_enabled
    content = None
    with contextlib.suppress(AlignmentError):  # pixels of an unknown form are simply made anew
        content = (key, record.to_json(), _identity(message)) if record and recorded else None
    if content and (found := cache.get(content)):
        return found
    try:
        tiles, sealed = _reconciled(runs, sources, _own_pixels(message), settings, record, ask)
    except AlignmentError as error:
        known[key] = {RECORD: None, NOTES: note_of(error)}
        return known[key]
    known[key] = {RECORD: packed_like(pixels, sealed.to_tensor()), NOTES: None}
    known[key] |= _media(message, tiles, sealed) if any(image.repaired for image in sealed) else {}
    if content:
        cache.put(content, known[key])
    return known[key]


def _identity(message: Mapping[str, Any]) -> Hashable:
    """The names of a message's packed fields, and the checksums of its pixels."""
    checksums = once.identified(segments(message["pixel_values"]), _own_pixels(message).layout)
    return tuple(name for name in message if segments(message[name])), checksums.tobytes()


def sound_changes(
    message: Mapping[str, Any],
    sources: Sequence[Any],
    runs: Sequence[Run],
    settings: SoundSettings,
    record: Record | None,
    images: Record,
    learner: str,
) -> Changes:
    """The changes that give a message the generator's clips for `runs`, under the names that `learner` takes.

    `images` is the record of the message's images, to which the sounds are added. Raises `AlignmentError` if they
    cannot be rebuilt.
    """
    own = next((parts[0] for name in (SOUND[0], "input_features") if (parts := segments(message.get(name)))), None)
    # Not every processor returns a mask, but each pads with zeros.
    held = None if own is None else Tensors(own, own.any(dim=-1).numpy())
    # The processor leaves sound uncut and under names that no learner takes, so stock has no bits to keep.
    sounds, sealed = _reconciled(runs, sources, held, settings, record, keep=False)

    if environment.reporting():
        sealed = Record.of(replace(entry, repaired=True) for entry in sealed.entries)
    features = pad_sequence([clip for sound in sounds for clip in sound], batch_first=True)
    mask = SoundBatch(features, sealed).sound_attention_mask
    names, layout = (SOUND, mask) if learner == AUTOMODEL else (MEGATRON_SOUND, mask.sum(dim=1))
    packed = {name: _packed(message, tensor, pad=True) for name, tensor in zip(names, (features, layout), strict=True)}
    return dict.fromkeys(SOUND_FIELDS) | packed | {RECORD: _packed(message, (images + sealed).to_tensor())}


def _packed(message: Mapping[str, Any], tensor: Any, *, pad: bool = False) -> Any:
    """Packs a tensor as the message's other media are packed. With `pad`, a microbatch's are padded to the longest."""
    like = next((value for value in message.values() if hasattr(value, "iter_logical_segments")), None)
    cls = importlib.import_module("nemo_rl.data.multimodal_utils").PackedTensor if like is None else type(like)
    options = padding_option(cls) if pad else {}
    return cls(tensor, 0, **options) if like is None else packed_like(like, tensor, **options)


def _reconciled(*arguments: Any, **options: Any) -> tuple[list[Parts], Record]:
    """`reconcile`, but a source that cannot be read raises `AlignmentError` too, so that only its row is refused."""
    try:
        return reconcile(*arguments, **options)
    except AlignmentError:
        raise
    except ValueError as error:
        raise AlignmentError(str(error)) from error


def apply(changes: Changes, message: Message) -> None:
    """Makes the `changes` to the message, in place. In report mode it only gets the record or the refusal."""
    for key, value in changes.items():
        if environment.reporting() and key not in FIELDS:
            continue
        if value is None:
            message.pop(key, None)
        else:
            message[key] = value if isinstance(value, Tensor) else copy.copy(value)  # `.to()` changes a wrapper


def _own_pixels(message: Mapping[str, Any]) -> Tensors:
    """The pixels that the learner's processor put into the message."""
    sizes = segments(message.get("imgs_sizes"))
    return Tensors(segments(message["pixel_values"]), torch.cat(sizes).numpy() if sizes else None)


def _media(message: Mapping[str, Any], images: list[Parts], record: Record) -> Changes:
    """The fields that hold and describe repaired images, in the form that this NeMo-RL gives them."""
    like = message["pixel_values"]
    tiles = [tile for image in images for tile in image]
    # Later releases stack images of one size, and keep others apart until they reach the worker.
    later = keeps_images_apart(type(like))
    apart = later and len({tile.shape for tile in tiles}) > 1
    options = packing_options(like) if later else padding_option(type(like))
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
