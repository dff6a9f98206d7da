"""AutoModel's Mamba-2 mixer, with a LoRA on its output, and in plain PyTorch where the kernels cannot run."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from nemo_automodel.components.models.nemotron_v3.layers import NemotronV3Mamba2Mixer
from torch import Tensor

CHUNK = 32  # tokens; the result does not depend on it. Work within a chunk grows with it, and between chunks shrinks.


class _NoProjection:
    """Stands in for `out_proj`. Given no weight, the fused kernel returns what it would have projected."""

    weight = bias = None

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden


def forward_calling_out_proj(mixer: NemotronV3Mamba2Mixer, *args: Any, **kwargs: Any) -> Tensor:
    """AutoModel's `forward`, but `out_proj` is called. AutoModel hands its weight to the kernel, which skips a LoRA."""
    vars(mixer)["out_proj"] = _NoProjection()  # hides the submodule, and leaves it registered
    try:
        inner = NemotronV3Mamba2Mixer.forward(mixer, *args, **kwargs)
    finally:
        del vars(mixer)["out_proj"]
    return mixer.out_proj(inner)


class PortableMamba(NemotronV3Mamba2Mixer):
    """AutoModel's Mamba mixer with a CPU path. On any other device it runs AutoModel's own code."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        if hidden_states.device.type != "cpu":
            forward = forward_calling_out_proj if hasattr(self.out_proj, "lora_A") else NemotronV3Mamba2Mixer.forward
            return forward(self, hidden_states, attention_mask=attention_mask, **kwargs)
        if kwargs.get("past_key_values") is not None or self.cp is not None or self.activation not in ("silu", "swish"):
            raise NotImplementedError("On a CPU, Mamba runs with SiLU only, with no cache and no context parallelism.")

        hidden = hidden_states.reshape(-1, *hidden_states.shape[-2:])
        if attention_mask is not None:
            hidden = hidden * attention_mask[..., None]
        documents = _documents(hidden, kwargs)
        gate, mixed, dt = (
            self.in_proj(hidden).float().split([self.intermediate_size, self.conv_dim, self.num_heads], -1)
        )
        mixed = F.silu(causal_conv(mixed, self.conv1d.weight[:, 0].float(), self.conv1d.bias, documents))
        state_width = self.n_groups * self.ssm_state_size
        x, b, c = (
            part.unflatten(-1, (self.n_groups, -1))
            for part in mixed.split([self.intermediate_size, state_width, state_width], -1)
        )
        x = x.unflatten(-1, (-1, self.head_dim))

        # From 0.6 on these three parameters are an FSDP unit, which gathers them only when it is called.
        held = self._fp32_params(hidden) if hasattr(self, "_fp32_params") else (self.A_log, self.dt_bias, self.D)
        a_log, dt_bias, skip = (parameter.float().view(self.n_groups, -1) for parameter in held)
        dt = F.softplus(dt.unflatten(-1, dt_bias.shape) + dt_bias).clamp(*self.time_step_limit)
        y = scan(x * dt[..., None], -a_log.exp() * dt, b, c, documents) + x * skip[..., None]

        gated = y.flatten(-2) * F.silu(gate).unflatten(-1, (self.n_groups, -1))
        normed = F.rms_norm(gated, gated.shape[-1:], eps=self.norm.variance_epsilon).flatten(-2) * self.norm.weight
        return self.out_proj(normed.to(hidden.dtype)).view(hidden_states.shape)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor) -> Tensor:
    """A depthwise convolution of [batch, length, channels] that sees zeros before each document's start."""
    length, reach = x.shape[1], weight.shape[1] - 1
    earlier, owners = F.pad(x, (0, 0, reach, 0)), F.pad(documents, (reach, 0), value=-1)
    output = x * weight[:, reach] if bias is None else torch.addcmul(bias.to(x.dtype), x, weight[:, reach])
    for tap in range(reach):
        same = owners[:, tap : tap + length] == documents
        output = output.addcmul(earlier[:, tap : tap + length].where(same[..., None], 0), weight[:, tap])
    return output


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, documents: Tensor) -> Tensor:
    """Runs Mamba's recurrence, which restarts at each document, and returns y in the shape of `x`.

    state[t] = exp(log_decay[t]) state[t-1] + x[t] b[t]ᵀ, and y[t] = state[t] c[t]. Matrix products do the work within
    chunks, and a loop carries the state from chunk to chunk.

    Args:
        x: [batch, length, groups, heads, head width]
        log_decay: [batch, length, groups, heads]
        b, c: [batch, length, groups, state size]
        documents: [batch, length], each token's document number, ascending
    """
    length = x.shape[1]

    def chunked(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, -length % CHUNK)).unflatten(1, (-1, CHUNK))

    x, b, c, documents = chunked(x), chunked(b), chunked(c), chunked(documents)
    # Differences of running sums cancel badly, so the sums are taken in double precision.
    decayed = rearrange(chunked(log_decay), "b k t g h -> b k g h t").double().cumsum(-1)
    spans = (decayed[..., :, None] - decayed[..., None, :]).to(x.dtype)
    visible = (documents[..., :, None] == documents[..., None, :]).tril()[:, :, None, None]
    # Masking twice keeps infinities, which are slow, out of the exponential.
    decay = (spans * visible).exp() * visible
    scores = einsum(c, b, "b k t g n, b k s g n -> b k g t s")[:, :, :, None]
    within = einsum(decay * scores, x, "b k g h t s, b k s g h p -> b k t g h p")

    to_end = rearrange(decay[..., -1, :], "b k g h s -> b k s g h 1")
    added = einsum(x * to_end, b, "b k s g h p, b k s g n -> b k g h p n")
    continues = documents == documents[:, :, -1:].roll(1, dims=1)  # the first chunk's state is zero anyway
    from_start = decayed.to(x.dtype).exp() * continues[:, :, None, None]
    states = [torch.zeros_like(added[:, 0])]
    for kept, new in zip(from_start[..., -1].unbind(1)[:-1], added.unbind(1), strict=False):
        states.append(new.addcmul(states[-1], kept[..., None, None]))
    carried = einsum(torch.stack(states, 1), c, "b k g h p n, b k t g n -> b k t g h p")
    return within.addcmul(carried, rearrange(from_start, "b k g h t -> b k t g h 1")).flatten(1, 2)[:, :length]


def _documents(hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """Returns each token's document number, [batch, length], from the arguments that the GPU kernels use."""
    batch, length = hidden.shape[:2]
    if (given := kwargs.get("seq_idx")) is not None:
        return F.pad(given.view(batch, length).diff() != 0, (1, 0)).cumsum(1)
    for name in ("cu_seqlens_padded", "cu_seqlens"):
        if (bounds := kwargs.get(name)) is not None:
            return torch.bucketize(torch.arange(batch * length), bounds, right=True).view(batch, length)
    return torch.zeros(batch, length, dtype=torch.long)
