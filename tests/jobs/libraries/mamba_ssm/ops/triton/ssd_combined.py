"""The one kernel of mamba_ssm that AutoModel and Megatron train with, in PyTorch and quadratic in the length."""

import torch
import torch.nn.functional as F


def mamba_chunk_scan_combined():
    """Megatron imports it, and uses it only to generate."""


def mamba_split_conv1d_scan_combined(projected, *args, seq_idx=None, **options):
    if seq_idx is None:
        return _scan(projected, *args, **options)
    (packed,) = seq_idx
    parts = projected.split(packed.unique_consecutive(return_counts=True)[1].tolist(), dim=1)
    return torch.cat([_scan(part, *args, **options) for part in parts], dim=1)


def _scan(
    projected, conv_weight, conv_bias, dt_bias, A, *, D, headdim, ngroups, rmsnorm_weight=None, rmsnorm_eps=None,
    outproj_weight=None, outproj_bias=None, dt_limit=(0.0, float("inf")), **_,
):  # fmt: skip
    heads, length = len(A), projected.shape[1]
    inner = heads * headdim
    gate, mixed, dt = projected.float().split([inner, len(conv_weight), heads], dim=-1)
    mixed = F.pad(mixed.mT, (conv_weight.shape[-1] - 1, 0))
    mixed = F.silu(F.conv1d(mixed, conv_weight.float()[:, None], conv_bias.float(), groups=len(conv_weight))).mT
    x, B, C = mixed.split([inner, *[(len(conv_weight) - inner) // 2] * 2], dim=-1)
    x, B, C = x.unflatten(-1, (heads, -1)), B.unflatten(-1, (ngroups, -1)), C.unflatten(-1, (ngroups, -1))
    dt = F.softplus(dt + dt_bias.float()).clamp(*dt_limit)
    decay = (dt * A).cumsum(dim=1).mT
    later = torch.ones(length, length, dtype=torch.bool).triu(1)
    weights = (decay[..., :, None] - decay[..., None, :]).masked_fill(later, -torch.inf).exp()
    weights = weights * torch.einsum("btgn,bsgn->bgts", C, B).repeat_interleave(heads // ngroups, dim=1)
    y = torch.einsum("bhts,bshp->bthp", weights, x * dt[..., None]) + x * D.float()[:, None]
    y = (y.flatten(2) * F.silu(gate)).unflatten(-1, (ngroups, -1))
    if rmsnorm_weight is None:  # Megatron has layers of its own for the rest
        return y.flatten(2).to(projected.dtype)
    y = (y * (y.square().mean(-1, keepdim=True) + rmsnorm_eps).rsqrt()).flatten(2) * rmsnorm_weight.float()
    return F.linear(y.to(projected.dtype), outproj_weight, outproj_bias)
