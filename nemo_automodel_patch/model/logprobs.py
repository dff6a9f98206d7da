"""Per-token log-probs, computed a few rows of logits at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

IGNORE = -100
ROWS = 1024  # at the released vocabulary, 512 MiB of float32 logits


class Request(NamedTuple):
    """The tokens to score, and how each was sampled."""

    positions: Tensor  # [n], flat; the hidden state before each one predicts it
    tokens: Tensor  # [n]
    temperature: Tensor  # [n]
    allowed: Tensor  # [n, k], padded with negative ids


def request(
    targets: Tensor, shape: tuple[int, int], temperature: float | Tensor, sampling_mask: Tensor | None, vocabulary: int
) -> Request:
    """Checks the caller's arguments, which are aligned with the [batch, length] tokens. `targets` is flat."""
    scale = torch.as_tensor(temperature, dtype=torch.float32, device=targets.device)
    if scale.shape not in ((), (shape[0], 1), shape):
        raise ValueError(f"`temperature` must be a number, [batch, 1] or {list(shape)}, not {list(scale.shape)}.")
    allowed = targets.new_empty(*shape, 0) if sampling_mask is None else sampling_mask
    if allowed.shape[:-1] != shape or allowed.is_floating_point() or allowed.dtype == torch.bool:
        found = f"{allowed.dtype} {list(allowed.shape)}"
        raise ValueError(f"`sampling_mask` must hold token ids shaped [{shape[0]}, {shape[1]}, k], not {found}.")

    positions = (targets != IGNORE).nonzero()[:, 0]
    tokens, scale = targets[positions], scale.expand(shape).flatten()[positions]
    allowed = allowed.to(targets.device).flatten(end_dim=1)[positions].long()
    faults = {
        f"`labels` must be {IGNORE} or token ids below {vocabulary}.": (tokens < 0) | (tokens >= vocabulary),
        f"`sampling_mask` must hold -1 or token ids below {vocabulary}.": allowed >= vocabulary,
        "`temperature` must be positive and finite wherever a token is scored.": ~((scale > 0) & scale.isfinite()),
    }
    for message, found in zip(faults, torch.stack([fault.any() for fault in faults.values()]).tolist(), strict=True):
        if found:
            raise ValueError(message)
    return Request(positions, tokens, scale, allowed)


@contextmanager
def scoring(head: nn.Module, wanted: Request) -> Iterator[None]:
    """Makes `head` return log-probs, [..., 1], in place of logits.

    All the chunks run inside the backbone's one call of the head. Were the head an FSDP unit and called for each
    chunk, the number of collectives would depend on a rank's tokens.
    """
    project, before = head.forward, vars(head).get("forward")

    def forward(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(end_dim=-2)
        chunks = zip(*(tensor.split(ROWS) for tensor in (rows[wanted.positions - 1], *wanted[1:])), strict=True)
        # The backward pass computes each chunk's logits again, so none is kept.
        scores = torch.cat([checkpoint(_score, project, *chunk, use_reentrant=False) for chunk in chunks])
        return scores.new_zeros(len(rows)).index_copy(0, wanted.positions, scores).view(*hidden.shape[:-1], 1).clone()

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        del vars(head)["forward"]
        if before is not None:
            vars(head)["forward"] = before


def _score(
    project: Callable[[Tensor], Tensor], hidden: Tensor, tokens: Tensor, temperature: Tensor, allowed: Tensor
) -> Tensor:
    logits = project(hidden).float() / temperature[:, None]
    total = logits.logsumexp(-1)
    if allowed.shape[1]:
        # A mask that lacks the sampled token is not the one that it was sampled from, so the vocabulary counts.
        applies = (allowed == tokens[:, None]).any(-1)
        # Other rows keep their padding: a row of nothing but -inf would give NaN gradients.
        kept = logits.gather(1, allowed.clamp(min=0)).masked_fill((allowed < 0) & applies[:, None], -torch.inf)
        total = kept.logsumexp(-1).where(applies, total)
    return logits.gather(1, tokens[:, None])[:, 0] - total
