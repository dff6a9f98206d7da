"""Checks each row of a batch, and makes those that do not fit harmless to a model that compares only the totals."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ....core.fit import Item, fit
from ....core.runs import Tokens, find_runs
from ....errors import AlignmentError, warn_once
from ....families.family import Family, UnknownForm
from ....insertion.certain import TYPES, with_processors_remedy
from ....readback import read
from ..rows import SAMPLED, Row, host_copies, located
from ..transport import FIELDS, NOTES, part_of, row_index, take_out


def check_rows(batch: Mapping[str, Any], family: Family) -> list[Row]:
    """Each row with its images, or with the reason why they certainly do not fit. A row of unknown form has neither."""
    rows = []
    for index, own in enumerate(host_copies(batch)):
        ids = own["input_ids"]
        prompt = np.where(own["token_mask"], SAMPLED, ids) if "token_mask" in own else ids
        entries = len(part_of(batch, family.media_arguments[0], index))
        row = Row(index, not own.get("sample_mask", True), ids, prompt, [], entries, None)
        try:
            _fit(row, _items(batch, index, family), family)
        except UnknownForm as error:
            warn_once(f"Some rows of this {family.name} job are not checked: {error}.")
        except AlignmentError as error:
            row.problem = located(row, with_processors_remedy(error))
        if NOTES in own:
            row.in_dataset = row_index(own[NOTES])
        if row.problem and "token_mask" in own and not own["token_mask"].any():
            row.masked = True  # it has no labels, so it trains nothing
        rows.append(row)
    return rows


def has_strays(row: Row, tokens: Tokens) -> bool:
    """Whether a row whose images fit has further placeholders, which its model would take for slots, and fail."""
    return bool(row.items) and (row.ids == tokens.placeholder).sum() > sum(item.features or 0 for item in row.items)


def harmless(batch: Any, broken: Sequence[int], family: Family) -> Any:
    """The batch for the workers: without our fields, and with nothing in a `broken` row that could shift a feature.

    A broken row with images becomes a masked copy of a sound one, because a rank that skipped a sharded vision tower
    would hang the others. Where it has none, or no row is sound, it becomes text.
    """
    batch, rows = copy.copy(batch), range(len(batch["input_ids"]))
    for name in FIELDS:
        batch.pop(name, None)
    if not broken:
        return batch
    pictured = [row for row in rows if part_of(batch, family.media_arguments[0], row)]
    donor = next((row for row in pictured if row not in broken), None)
    copied = [] if donor is None else [row for row in broken if row in pictured]
    batch = batch.select_indices([donor if row in copied else row for row in rows])  # its tensors are new
    if "sample_mask" in batch:
        batch["sample_mask"][broken] = 0
    _make_text(batch, [row for row in broken if row not in copied], family)
    return batch


def _items(batch: Mapping[str, Any], row: int, family: Family) -> list[Item]:
    pixels = family.media_arguments[0]
    packed = [name for name, value in batch.items() if hasattr(value, "iter_logical_segments")]
    if batch.get(pixels) is not None and pixels not in packed:
        raise UnknownForm(f"`{pixels}` is a {type(batch[pixels]).__name__}")
    given = {name: found for name in packed if name not in FIELDS and (found := part_of(batch, name, row))}
    others = sorted(given.keys() - set(family.media_arguments))
    if others and pixels not in given:
        raise UnknownForm(f"only images are, and they hold {', '.join(others)}")
    host = read({name: torch.cat(given[name]) for name in family.small_arguments if name in given})
    return [item for media in family.items(given, host) for item in media.items]


def _fit(row: Row, items: list[Item], family: Family) -> None:
    tokens = family.tokens["image"]
    if not items:  # a single placeholder is text that spells one out, and was text for the generator too
        row.runs = [run for run in find_runs(row.prompt, tokens, has_media=False) if run.length > 1 or run.cut]
        fit(row.runs, [])
        return
    try:  # the model takes an image wherever it stands, also among the labels
        family.fit(family.runs(row.ids, row.ids == tokens.placeholder), items)
    except AlignmentError:
        row.runs = family.runs(row.prompt)
        family.fit(row.runs, items)
    row.items = items


def _make_text(batch: Any, rows: list[int], family: Family) -> None:
    take_out(batch, rows, family.tokens["image"], family.media_arguments)
    if TYPES in batch:
        types = batch[TYPES]
        types[rows] = types[rows].masked_fill(types[rows] == 1, 0)  # 1 marks an image's tokens
