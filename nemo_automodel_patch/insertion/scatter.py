"""Encodes checked media and puts the features in their slots."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..core.fit import Media
from ..errors import refusal
from ..fsdp import forward as fsdp
from .check import Placement
from .packing import Span


@torch.compiler.disable  # its shapes change with every batch
def insert(
    model: nn.Module, embeds: Tensor, placements: Sequence[Placement], encode: Callable[[Media], Sequence[Tensor]]
) -> Tensor:
    """Returns `embeds`, [..., hidden], with the media's features in their slots. Call it even without media."""
    root = fsdp.root_of(model)
    for media, spans in placements:
        with fsdp.as_if_gathered(model, root, embeds.device):
            parts = encode(media)
        features = parts[0] if len(parts) == 1 else torch.cat([part.flatten(end_dim=-2) for part in parts])
        if (features.shape[:-1].numel(), features.shape[-1]) != (sum(media.rows), embeds.shape[-1]):
            expected = f"its geometry gives {sum(media.rows)} features of width {embeds.shape[-1]}"
            raise refusal("this model", f"its {media.kind} encoder returned {list(features.shape)}, but {expected}")
        embeds = scatter(embeds, features, spans)
    if root is None:
        return embeds
    return fsdp.share_gradients(model, root, embeds, {media.kind for media, _ in placements})


def scatter(embeds: Tensor, features: Tensor, spans: Sequence[Span]) -> Tensor:
    """A copy of `embeds` with the ascending `spans` taken from `features`.

    Splitting and concatenating moves each row once, forward and backward, and needs no index on the device.
    """
    text, media = embeds.flatten(end_dim=-2), features.flatten(end_dim=-2).to(embeds.dtype)
    # With no slots, an empty span keeps the encoder in the graph: a padding tile is sent for its zero gradients.
    spans = spans or [Span(0, 0, 0)]
    pieces = _cut(text, [(span.position, span.length) for span in spans])
    pieces[1::2] = _cut(media, [(span.offset, span.length) for span in spans])[1::2]
    return torch.cat(pieces).view(embeds.shape)


def _cut(rows: Tensor, ranges: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Splits `rows` at the (start, length) ranges, into gap, range, gap, ..., gap."""
    lengths, done = [], 0
    for start, length in ranges:
        lengths += [start - done, length]
        done = start + length
    return list(rows.split([*lengths, len(rows) - done]))
