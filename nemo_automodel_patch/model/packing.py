"""Stops packed documents from attending to each other, whichever arguments the trainer describes them with.

AutoModel's backbone does so only on Transformer Engine, given `cu_seqlens`, or with a mask of every pair of tokens.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from nemo_automodel.components.models.nemotron_v3.layers import NemotronV3Attention
from torch import Tensor

from ..insertion.packing import describe_documents, document_starts
from ..insertion.text import IGNORE
from ..readback import upload
from .attention import Sequences, attend_within

_SEQUENCES = "_nemo_automodel_patch_sequences"

# What trainers say about packing. `Documents.describe` replaces all of it.
_DESCRIPTIONS = (
    *("cu_seqlens", "cu_seqlens_padded", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_kv", "max_seqlen"),
    *("seq_lens", "seq_lens_padded", "seq_idx", "_packed_seq_ids", "qkv_format", "flash_attn_kwargs", "padding_mask"),
)


class Documents:
    """Where documents start in [batch, length] tokens. Left padding counts as a document, so no token sees it."""

    @staticmethod
    def wanted(arguments: Mapping[str, Any], shape: tuple[int, int]) -> dict[str, Tensor]:
        """Returns the tensors whose host copies the constructor needs."""
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        if isinstance(positions, Tensor) and positions.numel() == shape[1]:  # one row may stand for all
            arguments = {**arguments, "position_ids": positions.reshape(1, -1).expand(shape)}
        described = describe_documents(arguments, shape[0] * shape[1])
        return described | ({"mask": mask} if mask is not None and mask.dim() <= 2 else {})

    def __init__(self, host: Mapping[str, np.ndarray], shape: tuple[int, int]) -> None:
        self.shape, tokens = shape, shape[0] * shape[1]
        starts = np.zeros(tokens, dtype=bool)
        starts[document_starts(host, shape)] = True
        if "position_ids" in host:  # after a document of one token, positions do not fall
            starts |= host["position_ids"].reshape(-1) == 0
        starts[:: shape[1]] = True
        self.has_holes = False
        if "mask" in host:
            if host["mask"].size != tokens:
                raise ValueError(f"`attention_mask` is shaped {list(host['mask'].shape)}, but the ids {list(shape)}.")
            starts, self.has_holes = _with_mask(starts, host["mask"].reshape(-1), shape[1])
        self.starts = np.flatnonzero(starts)
        self.packed = len(self.starts) > shape[0]

    def describe(self, arguments: Mapping[str, Any], attention: str, device: torch.device) -> dict[str, Any]:
        """Rewrites the packing `arguments` for the backbone. If `packed`, they describe all rows joined into one."""
        described = {name: value for name, value in arguments.items() if name not in _DESCRIPTIONS}
        mask = described.pop("attention_mask", None)
        if not self.packed:
            # Padding on the right is out of a causal model's sight, and without a mask SDPA may use flash attention.
            needed = mask is not None and (self.has_holes or mask.dim() > 2)
            return described | {"attention_mask": (mask if mask.dim() > 2 else mask.bool()) if needed else None}
        if self.has_holes:
            raise ValueError(
                "`attention_mask` hides tokens inside a document, which needs right-padded, unpacked rows."
            )
        if attention not in ("sdpa", "te"):
            raise ValueError(
                f"Packed or left-padded rows need the attention backend 'sdpa' or 'te', not {attention!r}."
            )
        bounds = np.append(self.starts, self.shape[0] * self.shape[1])
        sequences = Sequences(np.diff(bounds).tolist(), device)
        described["cu_seqlens"] = sequences.bounds
        described["position_ids"] = upload(np.arange(bounds[-1]) - self.starts.repeat(np.diff(bounds)), device)[None]
        if attention == "te":
            return described | {"qkv_format": "thd", "max_seqlen": max(sequences.lengths)}
        return described | {_SEQUENCES: sequences}  # or each attention layer would read `cu_seqlens`

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Returns `labels` flattened, with each document's first token ignored because nothing predicts it."""
        if labels.reshape(-1, labels.shape[-1]).shape != self.shape:
            raise ValueError(f"`labels` is shaped {list(labels.shape)}, but the ids {list(self.shape)}.")
        targets = labels.flatten()
        targets[self.starts] = IGNORE
        return targets


def _with_mask(starts: np.ndarray, mask: np.ndarray, width: int) -> tuple[np.ndarray, bool]:
    """Adjusts `starts` to a mask, which may number the documents. Also says if it hides tokens inside one."""
    real = np.flatnonzero(mask)
    opens = np.diff(starts.cumsum()[real], prepend=0) != 0
    opens[1:] |= np.diff(mask[real]) != 0
    merged = np.zeros_like(starts)
    merged[real[opens]] = merged[::width] = True
    return merged, bool((np.diff(real) > 1)[~opens[1:]].any())


class DocumentAttention(NemotronV3Attention):
    """AutoModel's attention, extended to respect `cu_seqlens` on the SDPA backend."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        bounds, sequences = kwargs.get("cu_seqlens"), None
        if bounds is not None and self.backend.attn == "sdpa":
            sequences = kwargs.get(_SEQUENCES) or Sequences(bounds.diff().tolist(), hidden_states.device)
        if sequences is None or sum(sequences.lengths) != hidden_states.shape[:-1].numel():
            return super().forward(hidden_states, *args, **kwargs)
        q, k, v = (
            projection(hidden_states).flatten(end_dim=-2).unflatten(1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        output = attend_within(q, k, v, sequences, causal=True)
        return self.o_proj(output.reshape(*hidden_states.shape[:-1], -1))
