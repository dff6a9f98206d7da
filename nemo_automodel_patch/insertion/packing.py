"""Packed sequences: where documents start, and which tokens a context-parallel rank holds."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# The ways in which trainers describe packing, best first. Padded lengths locate documents; unpadded ones may not.
_OFFSETS = ("cu_seqlens_padded", "cu_seqlens", "cu_seqlens_q")
_LENGTHS = ("seq_lens_padded", "seq_lens")
_PER_TOKEN = ("seq_idx", "_packed_seq_ids", "position_ids")


class Span(NamedTuple):
    """`length` features, from row `offset` of the encoder's output, go to the tokens from flat index `position`."""

    position: int
    offset: int
    length: int


def describe_documents(arguments: Mapping[str, Any], tokens: int) -> dict[str, Tensor]:
    """Picks the argument of `forward` that best describes the packing. A sharded per-token one is skipped."""
    for name in (*_OFFSETS, *_LENGTHS, *_PER_TOKEN):
        value = arguments.get(name)
        if isinstance(value, Tensor) and (name not in _PER_TOKEN or value.numel() == tokens):
            return {name: value}
    return {}


def document_starts(host: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Where packed samples start, as flat indices into ids of `shape`, from `describe_documents`' choice."""
    tokens = int(np.prod(shape))
    name = next((name for name in (*_OFFSETS, *_LENGTHS, *_PER_TOKEN) if name in host), None)
    if name is None:
        return np.empty(0, dtype=np.int64)
    values = host[name]
    if name in _PER_TOKEN:
        steps = np.diff(values.reshape(-1))
        return np.flatnonzero(steps < 0 if name == "position_ids" else steps != 0) + 1
    rows = len(values) if values.ndim == 2 and len(values) == tokens // max(shape[-1], 1) else 1
    values = values.reshape(rows, -1).clip(min=0)  # lists are padded with a negative number
    if name in _LENGTHS:
        values = values.cumsum(axis=1)
    starts = (values + np.arange(rows)[:, None] * shape[-1]).reshape(-1)
    return starts[starts < tokens]


def partition(starts: np.ndarray, tokens: int, ranks: int, rank: int) -> np.ndarray:
    """The flat indices that Transformer Engine gives a rank: two mirrored chunks out of 2 x ranks of each sample."""
    chunks = []
    for first, stop in pairwise(np.unique([0, *starts, tokens]).tolist()):
        size = (stop - first) // (2 * ranks)
        chunks += [np.arange(size) + first + chunk * size for chunk in (rank, 2 * ranks - 1 - rank)]
    return np.concatenate(chunks)


def localise(spans: Sequence[Span], held: np.ndarray) -> list[Span]:
    """Cuts `spans` down to the ascending flat indices `held`, and counts their positions within those."""
    breaks = [0, *(np.flatnonzero(np.diff(held) != 1) + 1).tolist(), len(held)]
    local = []
    for span in spans:
        first, stop = np.searchsorted(held, [span.position, span.position + span.length]).tolist()
        inner = breaks[np.searchsorted(breaks, first, "right") : np.searchsorted(breaks, stop)]
        for start, end in pairwise([first, *inner, stop]):
            if end > start:
                local.append(Span(start, span.offset + int(held[start]) - span.position, end - start))
    return local
