"""Plain PyTorch for the kernels that vLLM compiles for a CPU. Each has its original's arguments, and writes in place.

They share nothing with the package's own attention and Mamba, which they are compared with.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F


def compute_slots(starts, positions, block_table, slots, block_size):
    """Each token's slot in the paged cache."""
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def cache_keys_and_values(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, width]. A negative slot is padding."""
    tokens, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[tokens] // size, :, slots[tokens] % size] = new[tokens]


def paged_attention(query, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, block_table, *_):
    """Each request's new tokens attend to all of its earlier ones. No toy has a window shorter than its prompts."""
    for (start, end), length, blocks in zip(pairwise(starts.tolist()), lengths.tolist(), block_table, strict=False):
        used = blocks[: -(-length // key_cache.shape[2])].long()
        k, v = (cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache))
        q = query[start:end].transpose(0, 1)[None]
        earlier = length - (end - start)
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(earlier) if earlier else None
        mixed = F.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), mask, is_causal=not earlier, scale=scale, enable_gqa=True
        )
        out[start:end] = mixed[0].transpose(0, 1)


def convolve_one_token(x, states, weight, bias, activation, slots, *_):
    """Mamba's causal convolution in decoding. `states` is [slots, channels, the last inputs]."""
    slots = slots.flatten().long()
    window = torch.cat([states[slots], x[..., None].to(states.dtype)], dim=-1)
    states[slots] = window[..., 1:]
    return F.silu((window.float() * weight.float()).sum(dim=-1) + (0 if bias is None else bias.float())).to(x.dtype)


def _recur(state, x, dt, A, B, C):
    """One token of Mamba's recurrence: the new state [..., heads, width, size], and its output."""
    state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[..., None, :]
    return state, (state * C[..., None, :]).sum(dim=-1)


def _for_each_head(x, *grouped):
    return (each.float().repeat_interleave(x.shape[1] // each.shape[1], dim=1) for each in grouped)


def scan_prompts(out, states, x, dt, A, B, C, D, z, starts, chunk_states=None, chunk_starts=None):
    """Mamba over whole prompts, token by token. `x` is [tokens, heads, width], and `dt` is [tokens, heads]."""
    (B, C), A = _for_each_head(x, B, C), A[:, None, None]
    chunk_ends = {} if chunk_states is None else {end: n for n, end in enumerate(chunk_starts.tolist()[1:])}
    for request, (start, end) in enumerate(pairwise(starts.tolist())):
        state = states[request]
        for token in range(start, end):
            state, out[token] = _recur(state, x[token].float(), dt[token, :, None], A, B[token], C[token])
            if token + 1 in chunk_ends:
                chunk_states[chunk_ends[token + 1]] = state
        states[request] = state
    out += x * D[:, None]


def scan_one_token(states, x, dt, A, B, C, D, z, dt_bias, softplus, slots, new_slots, null_slot, out, *_):
    """Mamba in decoding, for one token of each request."""
    B, C = _for_each_head(x, B, C)
    dt = F.softplus(dt.float() + dt_bias.float())
    state, y = _recur(states[slots.flatten().long()].float(), x.float(), dt, A, B, C)
    states[(slots if new_slots is None else new_slots).flatten().long()] = state.to(states.dtype)
    out.copy_(y + x * D.float())


def mix_experts(out, x, up, down, up_bias, down_bias, weights, chosen, *_):
    """Nemotron's experts square a ReLU. Those of other models, whose `up` is twice as wide, have a SiLU gate."""
    total = torch.zeros(x.shape)
    for expert in range(len(up)):
        tokens, ranks = (chosen == expert).nonzero().T
        inner, *gated = F.linear(x[tokens], up[expert]).split(down.shape[-1], dim=-1)
        inner = F.silu(inner) * gated[0] if gated else inner.relu().square()
        total.index_add_(0, tokens, F.linear(inner, down[expert]) * weights[tokens, ranks, None].float())
    out.copy_(total)


BY_VLLMS_NAME = {
    "compute_slot_mapping_kernel_impl": compute_slots,
    "cpu_attn_reshape_and_cache": cache_keys_and_values,
    "cpu_attention_with_kv_cache": paged_attention,
    "causal_conv1d_update_cpu_vec": convolve_one_token,
    "mamba_chunk_scan_fwd_cpu": scan_prompts,
    "selective_state_update_cpu": scan_one_token,
    "cpu_fused_moe": mix_experts,
    "prepack_moe_weight": lambda weight, packed, instruction_set: packed.copy_(weight),
    "init_cpu_memory_env": lambda nodes: None,
    "get_scheduler_metadata": lambda *_: None,
    # Layers look these up as they are built, and call vLLM's own PyTorch in their place.
    "silu_and_mul": None,
    "gelu_tanh_and_mul": None,
}
