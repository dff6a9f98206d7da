"""Prepares a checked batch for the workers, so that no bad row can stop the model or shift another row's features."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from ...families.family import Family
from ...insertion.certain import TYPES
from ...insertion.check import COUNTS, RECORD
from .batches import REPLAYED, SEALS, SLOTS, SOUND_FIELDS, Batch, pack, part_of, without_our_fields
from .route import Route
from .rows import Row

ROUTES = "routed_experts"


def for_workers(batch: Batch, rows: Sequence[Row], slots: np.ndarray, family: Family, route: Route) -> Batch:
    """Returns a copy of the batch with the fields that its learner takes. The given tensors stay as they are."""
    sent, broken = without_our_fields(batch), [row for row in rows if row.problem]
    if route.strict_forward:
        # `forward` needs an entry for every item of a kind, or for none.
        if RECORD in batch and all(row.is_recorded for row in rows if not row.problem):
            sent[SEALS] = batch[RECORD]
        placeholders = np.isin(batch["input_ids"].numpy(), [tokens.placeholder for tokens in family.tokens.values()])
        # The data plane joins rows of several batches, so there each one needs its slots.
        if route.data_plane or (any(row.has_media for row in rows) and (placeholders & ~slots).any()):
            sent[SLOTS] = pack(list(torch.from_numpy(slots)[:, None]), pad=True)
    if not broken:
        return sent

    # A rank that skips a sharded encoder hangs the others, so a masked copy of a healthy row replaces a broken one.
    # On the data plane each row must keep its length, and Megatron's encoders need no such care.
    replaced = {}
    if not route.data_plane and (route.strict_forward or not route.strict):
        healthy = [row for row in rows if row.counts and not row.problem]
        for row in broken:
            alike = [other for other in healthy if other.counts.keys() == row.counts.keys()] or healthy
            if row.has_media and alike:
                replaced[row.index] = alike[0].index
    if replaced:
        sent = sent.select_indices([replaced.get(row.index, row.index) for row in rows])  # type: ignore[attr-defined]
        if "sample_mask" in sent:
            sent["sample_mask"][list(replaced)] = 0
    rest = [row for row in broken if row.index not in replaced]
    sent = as_text(sent, [row.index for row in rest if row.has_media or not family.strict], family)
    if "clip" in family.tokens and not route.strict_forward:  # NeMo-RL marks only an image's placeholders as text
        _replace_placeholders(sent, [row.index for row in rest], family, "clip")
    return sent


def as_text(batch: Batch, rows: list[int], family: Family) -> Batch:
    """Returns a copy of the batch in which these rows have neither media nor placeholders."""
    batch = copy.copy(batch)
    for unit in family.tokens:
        _replace_placeholders(batch, rows, family, unit)
    for name in (*family.media_arguments, *(SOUND_FIELDS if family.strict else ()), COUNTS, SEALS):
        if any(part_of(batch, name, row) for row in rows):
            parts = [batch[name].slice([row]) for row in range(len(batch["input_ids"]))]
            for row in rows:
                parts[row] = parts[row].empty_like(parts[row])
            batch[name] = batch[name].concat(parts)
    if rows and TYPES in batch:
        types = batch[TYPES] = batch[TYPES].clone()
        types[rows] = types[rows].masked_fill(types[rows] == 1, 0)  # 1 marks an image's tokens
    return batch


def _replace_placeholders(batch: Batch, rows: list[int], family: Family, unit: str) -> None:
    if rows:
        ids, tokens = batch["input_ids"].clone(), family.tokens[unit]
        ids[rows] = ids[rows].masked_fill(ids[rows] == tokens.placeholder, tokens.end)
        batch["input_ids"] = ids


def with_routes(batch: Batch) -> Batch:
    """Returns the batch with vLLM's routes as a packed field, which is all that reaches AutoModel's `forward`."""
    if ROUTES not in batch:
        return batch
    batch = copy.copy(batch)
    routes = batch.pop(ROUTES)
    # NeMo-RL pads with zeros, which would send a token to one expert several times.
    padding = torch.arange(routes.shape[1]) >= batch["input_lengths"][:, None]
    batch[REPLAYED] = pack(list(routes.masked_fill(padding[..., None, None], -1)[:, None]))
    return batch
