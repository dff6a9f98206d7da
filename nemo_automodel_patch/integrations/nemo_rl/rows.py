"""Checks each row of a training batch on its own. `forward` cannot: it sees neither rows' images nor loss masks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.causes import malformed
from ...core.fit import Item, Media, fit
from ...core.runs import Run, find_runs
from ...errors import AlignmentError, Misfit, listed, restated
from ...families.family import BaseFamily
from ...insertion.check import COUNTS, RECORD, pair
from ...readback import read
from ...record.record import Record, from_rows
from .transport import NOTES, as_images, entries_in, part_of, row_index, row_refusal

HOST = "image_rows"  # `host_copies`, from the driver for AutoModel's workers
SAMPLED = -1
# Rows that have these are not in the form that NeMo-RL makes, and are left to `forward`.
_OTHER_MEDIA = ("pixel_values_videos", "image_flags")


@dataclass
class Row:
    index: int
    masked: bool
    ids: np.ndarray
    prompt: np.ndarray  # the ids, with SAMPLED for whatever the policy sampled
    runs: list[Run]
    entries: int  # in `pixel_values`
    sizes: np.ndarray | None  # its `imgs_sizes`
    video: bool = False
    refused: bool = False  # whether its problem was noted during the rollout
    in_dataset: int | None = None  # a fine-tuning row's index there
    items: list[Item] = field(default_factory=list)  # its images and tubelets, once they are known to fit
    record: Record | None = None  # None unless every image has one
    problem: AlignmentError | None = None  # its misfits name the turn and the image


def check_rows(batch: Mapping[str, Any], family: BaseFamily) -> list[Row]:
    """Each row with its images, or with the reason why they do not fit. Reads the device once, unless it has `HOST`."""
    rows, width = [], batch["input_ids"].shape[-1]
    copies = batch.get(HOST)
    if copies is None or any(len(own["input_ids"]) < width for own in copies):
        copies = host_copies(batch)
    for index, own in enumerate(copies):
        ids = own["input_ids"][:width]  # a microbatch may have lost some of its padding
        pixels, sizes = part_of(batch, "pixel_values", index), own.get("imgs_sizes")
        other = any(part_of(batch, name, index) for name in _OTHER_MEDIA)
        prompt = np.where(own["token_mask"][:width], SAMPLED, ids) if "token_mask" in own else ids
        runs = find_runs(prompt, family.tokens["image"], has_media=bool(pixels) or other)
        masked = not own.get("sample_mask", True)
        row = Row(index, masked, ids, prompt, runs, entries_in(pixels, sizes), sizes)
        if not other:
            row.video = bool(np.any(own.get("num_frames", 1) != 1))
            row.problem = row_refusal(own[NOTES]) if NOTES in own else None
            row.refused = row.problem is not None
            row.problem = row.problem or _fit(row, family, pixels, own)
        if NOTES in own:
            row.in_dataset = row_index(own[NOTES])
        if row.problem and row.in_dataset is not None and not (prompt == SAMPLED).any():
            row.masked = True  # it has no labels, so it trains nothing
        rows.append(row)
    return rows


def host_copies(batch: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
    """Each row's ids, masks and small fields. As a list, they stay on the host when a worker moves the batch."""
    whole = {name: batch[name] for name in ("input_ids", "token_mask") if name in batch}
    if "sample_mask" in batch:
        whole["sample_mask"] = batch["sample_mask"] != 0
    names, rows = ("imgs_sizes", "num_frames", "num_patches", COUNTS, RECORD, NOTES), range(len(batch["input_ids"]))
    parts = {
        f"{name}.{row}": torch.cat(found) for row in rows for name in names if (found := part_of(batch, name, row))
    }
    host = read(whole | parts)
    return [
        {name: host[name][row] for name in whole}
        | {name: host[f"{name}.{row}"] for name in names if f"{name}.{row}" in host}
        for row in rows
    ]


def _fit(row: Row, family: BaseFamily, pixels: list[Tensor], own: Mapping[str, np.ndarray]) -> AlignmentError | None:
    try:
        if not pixels and row.sizes is not None and len(row.sizes):
            fit(row.runs, [])
            malformed("It has `imgs_sizes`, but no `pixel_values`.")
        given = {"pixel_values": as_images(pixels, row.sizes, values=False)}
        (media,) = family.items(given, own) if pixels else [Media("image", [], [])]
        if row.video:
            row.items = fit(row.runs, _tubelets(media.items, own["num_frames"].tolist(), family), "tubelet")
            return None
        record = from_rows(own[RECORD]) if RECORD in own else Record()
        if record and sum(image.grid.tiles for image in record) == row.entries:
            row.record = record
        row.items = pair(row.runs, media, row.record, own.get(COUNTS))
    except AlignmentError as error:
        return located(row, error)
    return None


def _tubelets(frames: list[Item], per_item: list[int], family: Any) -> list[Item]:
    """NeMo-RL sends a video as frames among the images. Every few of them make one run, of one frame's features."""
    if sum(per_item) != len(frames):
        malformed(f"`num_frames` adds up to {sum(per_item)}, but `pixel_values` holds {len(frames)}.")
    groups = (frames[first:stop] for first, stop in pairwise(accumulate(per_item, initial=0)))
    return [frame._replace(joinable=False) for group in groups for frame in group[:: family.tubelet or 1]]


def located(row: Row, error: AlignmentError) -> AlignmentError:
    """The error, with each misfit's turn and its place in that turn."""
    return restated(error, [_located(row, misfit) for misfit in listed(error, row=None)])


def _located(row: Row, misfit: Misfit) -> Misfit:
    """The misfit with its image's turn, and its place in that turn."""
    image = misfit.item
    if image is None and misfit.positions is not None:  # a run whose image is missing
        image = [run.start for run in row.runs].index(misfit.positions[0])
    if image is None:
        return misfit
    sampled = row.prompt == SAMPLED
    responses = np.cumsum(sampled & ~np.append(False, sampled[:-1]))
    turns = [int(responses[run.start]) for run in row.runs]
    turn = turns[min(image, len(turns) - 1)] if turns else 0
    return replace(misfit, turn=turn, item=image - sum(earlier < turn for earlier in turns))
