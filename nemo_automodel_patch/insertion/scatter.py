"""Encodes checked media and puts the features in their slots."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ..errors import UnsupportedUpstreamError
from . import sharding
from .check import Placement
from .match import Span
from .media import Images


class Encoder(Protocol):
    """A model's media paths. Each returns projected features, [..., hidden], in the order of its input."""

    def images(self, images: Images) -> Tensor: ...

    def videos(self, videos: Sequence[Tensor]) -> Tensor:
        """Each video is [frames, channels, height, width]; its last frame is repeated to fill a tubelet."""

    def sound(self, features: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Returns [clips, frames, hidden], padding frames included."""


@torch.compiler.disable  # its shapes change with every batch
def insert(model: nn.Module, embeds: Tensor, placements: Sequence[Placement], encoder: Encoder) -> Tensor:
    """`embeds` with every slot filled. Call it on each forward, with media or without."""
    root = sharding.root_of(model)
    for placement in placements:
        with sharding.as_if_gathered(model, root, embeds.device):
            features = getattr(encoder, placement.method)(*placement.inputs)
        if (features.shape[:-1].numel(), features.shape[-1]) != (placement.features, embeds.shape[-1]):
            raise UnsupportedUpstreamError(
                f"The encoder of {placement.method} returned {list(features.shape)}, but the model's geometry gives "
                f"{placement.features} features of width {embeds.shape[-1]}."
            )
        embeds = scatter(embeds, features, placement.spans)
    if root is None:
        return embeds
    return sharding.share_gradients(model, root, embeds, {placement.method for placement in placements})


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
    """Alternates what lies between the (start, length) ranges with the ranges themselves."""
    lengths, done = [], 0
    for start, length in ranges:
        lengths += [start - done, length]
        done = start + length
    return list(rows.split([*lengths, len(rows) - done]))
