"""Computes per-token log-probs in chunks of rows, so that the full logits never exist at once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..insertion.text import IGNORE
from ..readback import upload

ROWS = 1024  # at the released vocabulary, 512 MiB of float32 logits


class ScoredTokens(NamedTuple):
    """The tokens to score, and how each was sampled."""

    positions: Tensor  # [n], flat; the hidden state before each one predicts it
    tokens: Tensor  # [n]
    temperature: Tensor  # [n]
    allowed: Tensor  # [n, k], padded with negative ids


def wanted(shape: tuple[int, int], temperature: float | Tensor, sampling_mask: Tensor | None) -> dict[str, Tensor]:
    """Checks the sampling arguments' shapes, and returns the tensors that `tokens_to_score` needs on the host."""
    scale = torch.as_tensor(temperature, dtype=torch.float32)
    if scale.shape not in ((), (shape[0], 1), shape):
        raise ValueError(f"`temperature` must be a number, [batch, 1] or {list(shape)}, not {list(scale.shape)}.")
    found = {"usable": ((scale > 0) & scale.isfinite()).expand(shape)}
    if sampling_mask is None:
        return found
    if sampling_mask.shape[:-1] != shape or sampling_mask.is_floating_point() or sampling_mask.dtype == torch.bool:
        given = f"{sampling_mask.dtype} {list(sampling_mask.shape)}"
        raise ValueError(f"`sampling_mask` must hold token ids shaped [{shape[0]}, {shape[1]}, k], not {given}.")
    return found | ({"highest": sampling_mask.amax(-1)} if sampling_mask.shape[-1] else {})


def tokens_to_score(
    targets: np.ndarray,
    host: Mapping[str, np.ndarray],
    sampling: tuple[float | Tensor, Tensor | None],
    vocabulary: int,
    device: torch.device,
) -> ScoredTokens:
    """Checks the flat `targets`, and selects those to score. `host` holds the copies of `wanted`."""
    places = np.flatnonzero(targets != IGNORE)
    if np.any((targets[places] < 0) | (targets[places] >= vocabulary)):
        raise ValueError(f"`labels` must be {IGNORE} or token ids below {vocabulary}.")
    if "highest" in host and np.any(host["highest"].reshape(-1)[places] >= vocabulary):
        raise ValueError(f"`sampling_mask` must hold -1 or token ids below {vocabulary}.")
    if not host["usable"].reshape(-1)[places].all():
        raise ValueError("`temperature` must be positive and finite wherever a token is scored.")
    (temperature, mask), positions = sampling, upload(places, device)
    scale = upload(temperature, device, torch.float32).expand(host["usable"].shape).flatten()[positions]
    allowed = positions.new_empty(len(places), 0) if mask is None else mask.to(device).flatten(end_dim=1)[positions]
    return ScoredTokens(positions, upload(targets[places], device), scale, allowed.long())


def refuse_rounding(*path: nn.Module) -> None:
    """Raises `ValueError` if FSDP would round the log-probs as they leave one of the modules on their `path`."""
    for module in path:
        state = getattr(module, "_get_fsdp_state", None)
        dtype = state()._mp_policy.output_dtype if state else None
        if dtype is not None and dtype.itemsize < torch.float32.itemsize:
            raise ValueError(
                f"FSDP would round the log-probs to {dtype}. With `return_logprobs`, set `output_dtype` in its "
                "mixed-precision policy to float32 or None."
            )


@contextmanager
def scoring(head: nn.Module, asked: ScoredTokens) -> Iterator[None]:
    """Makes `head` return log-probs, [..., 1], in place of logits.

    All the chunks run inside the backbone's one call of the head. Were the head an FSDP unit and called for each
    chunk, the number of collectives would depend on a rank's tokens.
    """
    project, before = head.forward, vars(head).get("forward")

    def forward(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(end_dim=-2)
        chunks = zip(*(tensor.split(ROWS) for tensor in (rows[asked.positions - 1], *asked[1:])), strict=True)
        # The backward pass computes each chunk's logits again, so none is kept.
        scores = torch.cat([checkpoint(_score, project, *chunk, use_reentrant=False) for chunk in chunks])
        return scores.new_zeros(len(rows)).index_copy(0, asked.positions, scores).view(*hidden.shape[:-1], 1).clone()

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
        # A token cannot have been sampled from a mask that lacks it, so such a row uses the whole vocabulary.
        applies = (allowed == tokens[:, None]).any(-1)
        # Other rows keep their padding: a row of nothing but -inf would give NaN gradients.
        kept = logits.gather(1, allowed.clamp(min=0)).masked_fill((allowed < 0) & applies[:, None], -torch.inf)
        total = kept.logsumexp(-1).where(applies, total)
    return logits.gather(1, tokens[:, None])[:, 0] - total
