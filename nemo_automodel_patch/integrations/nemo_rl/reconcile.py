"""Makes one message's pixels the generator's, image by image. Pixels that are right already stay, bit for bit."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import rollout
from ...errors import AlignmentError, Misfit, count
from ...insertion.media import read_images
from ...insertion.record import IMAGE_COUNT
from ...insertion.runs import Run, Tokens, find_runs
from ...rollout import ImageSettings, Record
from ...rollout.pixels import padded
from ...rollout.reproduction import AMBIGUOUS_GRID
from ...rollout.settings import MERGE
from ...rollout.sources import Source
from .notes import Checked, Message, Note, listed, restated

# The rollouts of one prompt share their pixels, and so share one repair for as long as those pixels live.
_outcomes = WeakIdKeyDictionary()


class Outcome(NamedTuple):
    note: Note
    media: dict[str, Any]  # the fields to replace; None removes one

    def apply(self, message: Message) -> None:
        self.note.attach(message)
        for key, value in self.media.items():
            if value is None:
                message.pop(key, None)
            else:
                message[key] = copy.copy(value)  # the tensors stay shared; `.to()` changes the wrapper


def slot_runs(ids: Any, token: int) -> list[Run]:
    return find_runs(ids, Tokens.framing(token), has_media=True) if len(ids) else []


def slot_counts(ids: Any, token: int) -> list[int]:
    return [run.length for run in slot_runs(ids, token)]


def segments(packed: Any) -> list[Tensor]:
    return [] if packed is None else [segment for segment in packed.iter_logical_segments() if segment is not None]


def reconcile(
    message: Mapping[str, Any],
    sources: Sequence[Source],
    counts: Sequence[int],
    settings: ImageSettings,
    record: Record | None = None,
) -> Outcome:
    """What the message's media must become for runs of `counts` placeholders. Changes nothing, and notes a refusal."""
    pixels = message["pixel_values"]
    known = _outcomes.setdefault(segments(pixels)[0], {}) if pixels.deduplication_enabled else {}
    key = tuple(counts), settings, record and record.images
    if key not in known:
        known[key] = _reconcile(message, sources, counts, settings, record)
    return known[key]


def _reconcile(
    message: Mapping[str, Any],
    sources: Sequence[Source],
    counts: Sequence[int],
    settings: ImageSettings,
    record: Record | None,
) -> Outcome:
    if len(sources) != len(counts):
        return Outcome(Note(refusal=_miscounted(len(sources), counts)), {})
    settings = record[0].settings if record else settings
    checked, images, errors = [], [], []
    for index, tiles in enumerate(_present(message, counts, settings)):
        try:
            entry = None if record is None else record[index : index + 1]
            image, tiles = _settle(tiles, sources[index], counts[index], settings, entry)
        except AlignmentError as error:
            errors.append((index, error))
        else:
            checked.append(image)
            images.append(tiles)
    if errors:
        misfits = [dataclasses.replace(misfit, item=index) for index, error in errors for misfit in listed(error)]
        summary = f"{len(errors)} of {count(len(counts), 'image')} cannot be made what the generator saw."
        return Outcome(Note(refusal=restated(errors[0][1], misfits, summary)), {})
    media = _media(message, images, counts) if any(image.repaired for image in checked) else {}
    return Outcome(Note(tuple(checked)), media)


def _settle(
    tiles: list[Tensor], source: Source, tokens: int, settings: ImageSettings, record: Record | None
) -> tuple[Checked, list[Tensor]]:
    try:
        made = rollout.reproduce([source], [tokens], settings, record)
    except AlignmentError as error:
        if error.code == AMBIGUOUS_GRID.code and tiles:
            with contextlib.suppress(AlignmentError):  # it may have one of the possible grids; its level says so
                return Checked(rollout.verify(tiles, None, [tokens], settings, images=[source])[0]), tiles
        raise
    except ValueError as error:
        raise AlignmentError(f"its source cannot be read: {error.__cause__ or error}") from error
    wanted = list(made.pixel_values)
    repaired = len(tiles) != len(wanted) or not all(map(_same, tiles, wanted))
    return Checked(made.levels[0], repaired, made.record), wanted if repaired else tiles


def _same(tile: Tensor, wanted: Tensor) -> bool:
    """Value by value, up to the order of float32 operations. A fingerprint would overlook a small clear patch."""
    if tile.shape != wanted.shape or not tile.is_floating_point():
        return False
    return torch.allclose(tile.float(), wanted, rtol=torch.finfo(tile.dtype).eps, atol=1e-4)


def _present(message: Mapping[str, Any], counts: Sequence[int], settings: ImageSettings) -> list[list[Tensor]]:
    """Each image's unpadded tiles as the processor made them, or none where they cannot be told apart."""
    sizes = [(height, width) for part in segments(message.get("imgs_sizes")) for height, width in part.tolist()]
    try:
        crops = read_images(segments(message["pixel_values"]), sizes or None).crops()
    except AlignmentError:
        crops = []
    per_tile = (settings.tile_size // (MERGE * settings.patch_size)) ** 2
    tiles = [1 if settings.dynamic else tokens // per_tile for tokens in counts]
    if sum(tiles) != len(crops):
        return [[] for _ in counts]
    return [crops[first:stop] for first, stop in pairwise(accumulate(tiles, initial=0))]


def _media(message: Mapping[str, Any], images: list[list[Tensor]], counts: Sequence[int]) -> dict[str, Any]:
    like = message["pixel_values"]
    tiles = [tile for image in images for tile in image]
    sizes = [(tile.shape[1], tile.shape[2]) for tile in tiles]
    if hasattr(like, "preprocess_mode"):  # later releases keep the images apart, and pad in the worker
        options = {"preprocess_mode": like.preprocess_mode, "preprocess_kwargs": like.preprocess_kwargs}
        pixels = type(like)([tile[None].clone() for tile in tiles], 0, **options)
    else:
        pixels = type(like)(padded(tiles), 0, pad_to_max_shape=True)

    # Rows are joined field by field, so each field keeps the type that the processor gave it.
    media = {"pixel_values": pixels}
    described = {"imgs_sizes": sizes, "num_frames": [1] * len(tiles), "num_tokens": counts}
    for key, values in (described | {"num_patches": list(map(len, images))}).items():
        if key in message or key == "imgs_sizes":
            dtype = segments(message[key])[0].dtype if key in message else torch.int32
            media[key] = type(like)(torch.tensor(values, dtype=dtype), 0)
    if like.deduplication_enabled:
        for packed in media.values():
            packed.enable_deduplication()
    return media | {"image_grid_hw": None}  # transformers' own processor: it describes the pixels that were replaced


def _miscounted(images: int, counts: Sequence[int]) -> AlignmentError:
    misfits = [Misfit(item=index, detail="it has no placeholders") for index in range(len(counts), images)]
    misfits += [Misfit(item=index, placeholders=counts[index]) for index in range(images, len(counts))]
    summary = f"{count(images, 'image')} for {count(len(counts), 'run')} of placeholders."
    return AlignmentError(summary, misfits, IMAGE_COUNT)
