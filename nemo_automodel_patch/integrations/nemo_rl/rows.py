"""Checks each row of a training batch on its own. `forward` cannot: it sees neither rows' images nor masks."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import rollout
from ...errors import AlignmentError, Misfit
from ...insertion import media
from ...insertion.check import read
from ...insertion.match import Item, infer_tiles, match
from ...insertion.runs import Run, find_runs
from ...rollout import Level
from . import notes
from .notes import Checked, Note
from .reconcile import segments

# Rows that have these are not plain still images, and are left to `forward`.
_OTHER_MEDIA = ("pixel_values_videos", "image_flags")


@dataclass
class Row:
    index: int
    masked: bool
    prompt: np.ndarray  # the ids, with -1 for whatever the policy sampled
    pixels: list[Tensor]
    sizes: list[tuple[int, int]]
    notes: list[tuple[int, Note]]
    runs: list[Run]
    images: list[Checked] = field(default_factory=list)
    problem: AlignmentError | None = None  # its misfits name the turn and the image

    @property
    def entries(self) -> int:
        return sum(map(len, self.pixels))

    def locate(self, image: int) -> dict[str, Any]:
        """An image's turn, and its place in that turn."""
        sampled = self.prompt == -1
        turns = np.cumsum(sampled & ~np.append(False, sampled[:-1]))
        owners = [int(turns[run.start]) for run in self.runs]
        turn = owners[min(image, len(owners) - 1)] if owners else 0
        return {"turn": turn, "item": image - sum(owner < turn for owner in owners)}


def check_rows(batch: Mapping[str, Any], spec: media.Spec, *, pixels: bool) -> list[Row]:
    """With `pixels`, each image is also compared with its record."""
    small = {name: batch[name] for name in ("input_ids", "token_mask") if name in batch}
    if "sample_mask" in batch:
        small["sample_mask"] = batch["sample_mask"] != 0
    for index in range(len(batch["input_ids"])):
        for name in ("imgs_sizes", "num_frames", notes.KEY):
            if parts := part_of(batch, name, index):
                small[f"{name}.{index}"] = torch.cat(parts)
    host = read(small)
    prompts = np.where(host.get("token_mask", 0), -1, host["input_ids"])

    rows = []
    for index, prompt in enumerate(prompts):
        own = part_of(batch, "pixel_values", index)
        other = any(part_of(batch, name, index) for name in _OTHER_MEDIA)
        payload = host.get(f"{notes.KEY}.{index}")
        row = Row(
            index,
            masked="sample_mask" in host and not host["sample_mask"][index],
            prompt=prompt,
            pixels=own,
            sizes=[(height, width) for height, width in host.get(f"imgs_sizes.{index}", np.zeros(0)).tolist()],
            notes=[] if payload is None else notes.unpack(payload),
            runs=find_runs(prompt, spec.image, has_media=bool(own) or other),
        )
        if not other and np.all(host.get(f"num_frames.{index}", 1) == 1):
            row.problem = _noted_refusal(row) or _check(row, spec, pixels)
        rows.append(row)
    return rows


def part_of(batch: Mapping[str, Any], name: str, row: int) -> list[Tensor]:
    packed: Any = batch.get(name)
    return segments(packed.slice([row])) if hasattr(packed, "iter_logical_segments") else []


def _noted_refusal(row: Row) -> AlignmentError | None:
    refusals = [(turn, note.refusal) for turn, note in row.notes if note.refusal is not None]
    misfits = [dataclasses.replace(misfit, turn=turn) for turn, error in refusals for misfit in notes.listed(error)]
    return notes.restated(refusals[0][1], misfits) if refusals else None


def _check(row: Row, spec: media.Spec, pixels: bool) -> AlignmentError | None:
    try:
        images = media.read_images(row.pixels, (row.sizes or None) if row.pixels else None)
        items = infer_tiles(row.runs, media.grid_entries("image", images.sizes, spec))
        match("image", row.runs, items)
        if row.sizes and not row.pixels:
            media.malformed("It has `imgs_sizes`, but no `pixel_values`.")
    except AlignmentError as error:
        return notes.restated(error, [_located(row, misfit) for misfit in notes.listed(error)])
    row.sizes = images.sizes
    noted = [image for _, note in row.notes for image in note.images]
    row.images = noted if len(noted) == len(items) else [Checked(Level.COUNT)] * len(items)
    return _against_records(row, images.crops(), items) if pixels else None


def _against_records(row: Row, crops: list[Tensor], items: list[Item]) -> AlignmentError | None:
    remaining = iter(crops)
    for index, (image, item, run) in enumerate(zip(row.images, items, row.runs, strict=True)):
        tiles = list(islice(remaining, len(item)))
        if image.record is None:
            continue
        try:
            rollout.verify(tiles, None, [run.length], image.record[0].settings, record=image.record)
        except AlignmentError as error:
            return notes.restated(
                error, [dataclasses.replace(each, **row.locate(index)) for each in notes.listed(error)]
            )
    return None


def _located(row: Row, misfit: Misfit) -> Misfit:
    image = misfit.item
    if image is None and misfit.positions is not None:  # a run whose image is missing
        image = [run.positions for run in row.runs].index(misfit.positions)
    return dataclasses.replace(misfit, row=None, **({} if image is None else row.locate(image)))
