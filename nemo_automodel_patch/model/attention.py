"""Attention within each of several sequences that lie end to end: a tower's images, or packed documents."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from einops import rearrange
from torch import Tensor


def attend_within(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    """Takes and returns [tokens, heads, head width]. `attend` works on [batch, heads, length, head width].

    A block-diagonal mask would cost the square of the total length, and rule out the flash kernels.
    Neighbours of equal length share a call.
    """
    groups = [(length, len(list(run))) for length, run in groupby(lengths)]
    pieces = (tensor.split([length * count for length, count in groups]) for tensor in (q, k, v))
    outputs = []
    for (length, _), *qkv in zip(groups, *pieces, strict=True):
        heads = [rearrange(tensor, "(b n) h d -> b h n d", n=length) for tensor in qkv]
        # The CPU's kernel reads each head many times, and is faster for a copy that lies together.
        output = attend(*(tensor.contiguous() if tensor.is_cpu else tensor for tensor in heads))
        outputs.append(rearrange(output, "b h n d -> (b n) h d"))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
