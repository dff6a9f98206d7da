"""Attention over concatenated sequences that must not see each other: a tower's images, or packed documents."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module, util
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ..errors import warn_once
from ..readback import upload

_VARLEN = "torch.nn.attention.varlen"
_KERNEL_DEVICES = {"cuda"}
_refused: dict[tuple[object, ...], str] = {}  # the kinds of input that the kernel has turned down, and why


class Sequences:
    """The lengths of concatenated sequences, kept on the host. All layers of a forward pass share one instance."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self._device = list(lengths), device

    @cached_property
    def bounds(self) -> Tensor:
        """The cumulative lengths on the device (`cu_seqlens`): int32 [sequences + 1]."""
        return upload(list(accumulate(self.lengths, initial=0)), self._device, torch.int32)


def attend_within(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, *, causal: bool = False) -> Tensor:
    """Attends within each sequence. Takes and returns [tokens, heads, head width]; `k` and `v` may have fewer heads.

    It is one call of PyTorch's variable-length kernel where that takes the input. Elsewhere it is one call for each
    length: a block-diagonal mask would cost the square of the total length, and rule out the fused kernels.
    """
    kind = q.device, q.dtype, q.shape[1:], k.shape[1], causal
    halved = q.dtype in (torch.bfloat16, torch.float16)
    if q.device.type in _KERNEL_DEVICES and halved and kind not in _refused and util.find_spec(_VARLEN):
        try:
            return _in_one_call(import_module(_VARLEN).varlen_attn, q, k, v, sequences, causal)
        except (RuntimeError, ValueError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            _refused[kind] = str(error)
            warn_once(f"Attention takes a call for each length, since PyTorch's `varlen_attn` refuses: {error}")
    return _by_length(q, k, v, sequences.lengths, causal)


def refusals() -> list[str]:
    """Returns the messages with which the variable-length kernel has refused inputs in this process."""
    return sorted(set(_refused.values()))


def _in_one_call(
    kernel: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, causal: bool
) -> Tensor:
    takes, longest = inspect.signature(kernel).parameters, max(sequences.lengths)
    # A window that covers everything selects the flash kernel. cuDNN's would build a plan for each new size.
    window = (-1, 0) if causal else (longest, longest)
    options: dict[str, Any] = {"window_size": window} if "window_size" in takes else {"is_causal": causal}
    if k.shape[1] != q.shape[1] and "enable_gqa" in takes:
        options["enable_gqa"] = True
    elif k.shape[1] != q.shape[1]:
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    return kernel(q, k, v, sequences.bounds, sequences.bounds, longest, longest, **options)


def _by_length(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], causal: bool) -> Tensor:
    """Attends with one SDPA call for each group of consecutive sequences of equal length."""
    groups = [(length, len(list(run))) for length, run in groupby(lengths)]
    pieces = (tensor.split([length * count for length, count in groups]) for tensor in (q, k, v))
    outputs = []
    for (length, _), *qkv in zip(groups, *pieces, strict=True):
        heads = (rearrange(tensor, "(b n) h d -> b h n d", n=length) for tensor in qkv)
        # The CPU's kernel reads each head many times, so a contiguous copy is faster.
        query, key, value = (tensor.contiguous() if tensor.is_cpu else tensor for tensor in heads)
        output = F.scaled_dot_product_attention(
            query, key, value, is_causal=causal, enable_gqa=k.shape[1] != q.shape[1]
        )
        outputs.append(rearrange(output, "b h n d -> (b n) h d"))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
