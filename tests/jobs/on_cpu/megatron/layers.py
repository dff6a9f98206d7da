"""Transformer Engine's layers in plain PyTorch, over Megatron's local ones.

They keep the names of the classes and of the parameters, by which Megatron-Bridge imports and exports the weights.
"""

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.tensor_parallel import layers
from torch import nn


def install(module):
    vars(module).update({name: value for name, value in globals().items() if name.startswith("TE")})


def _norm_parameters(config, width):
    """The weight and the bias of a norm. RMSNorm has no bias."""
    weight = nn.Parameter(torch.ones(width, dtype=config.params_dtype))
    bias = nn.Parameter(torch.zeros(width, dtype=config.params_dtype))
    weight.sequence_parallel = bias.sequence_parallel = config.sequence_parallel
    return weight, bias if config.normalization == "LayerNorm" else None


def _normalise(values, weight, bias, eps):
    if bias is None:
        return F.rms_norm(values.float(), weight.shape, weight.float(), eps).to(weight.dtype)
    return F.layer_norm(values.float(), weight.shape, weight.float(), bias.float(), eps).to(weight.dtype)


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.eps = eps
        self.weight, self.bias = _norm_parameters(config, hidden_size)

    def forward(self, values):
        return _normalise(values, self.weight, self.bias, self.eps)


class TELinear(nn.Linear):
    """The projections into and out of the experts' latent space, which every rank holds whole."""

    def __init__(self, input_size, output_size, *, config, bias, parallel_mode, **_):
        assert parallel_mode == "duplicated"
        super().__init__(input_size, output_size, bias, dtype=config.params_dtype)
        self.parallel_mode = parallel_mode

    def forward(self, values):
        return super().forward(values), None


def allow_latent_experts(moe_layer):
    moe_layer.HAVE_TE, moe_layer.TELinear = True, TELinear


class TEColumnParallelLinear(layers.ColumnParallelLinear):
    def __init__(self, *args, pg_collection=None, **options):
        super().__init__(*args, **options)


class TERowParallelLinear(layers.RowParallelLinear):
    def __init__(self, *args, pg_collection=None, **options):
        super().__init__(*args, **options)


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    def __init__(self, input_size, *args, config, **options):
        super().__init__(input_size, *args, config=config, **options)
        self.layer_norm_weight, self.layer_norm_bias = _norm_parameters(config, input_size)

    def forward(self, values):
        eps = self.config.layernorm_epsilon
        return super().forward(_normalise(values, self.layer_norm_weight, self.layer_norm_bias, eps))


class TEDotProductAttention(nn.Module):
    def __init__(self, config, attn_mask_type, softmax_scale=None, **_):
        super().__init__()
        assert config.context_parallel_size == 1, "context parallelism is not supported"
        self.config, self.causal, self.scale = config, "causal" in attn_mask_type.name, softmax_scale

    def forward(self, query, key, value, attention_mask, attn_mask_type=None, packed_seq_params=None, **_):
        if packed_seq_params is None:  # [length, batch, heads, size]
            attended = self._attend(*(part.permute(1, 2, 0, 3) for part in (query, key, value)))
            return attended.permute(2, 0, 1, 3).flatten(2)
        bounds = packed_seq_params.cu_seqlens_q_padded  # [tokens, heads, size]
        if bounds is None:
            bounds = packed_seq_params.cu_seqlens_q
        split = (part.transpose(0, 1).tensor_split(bounds[1:-1].tolist(), 1) for part in (query, key, value))
        return torch.cat([self._attend(*row) for row in zip(*split, strict=True)], 1).transpose(0, 1).flatten(1)

    def _attend(self, query, key, value):
        options = {"is_causal": self.causal, "scale": self.scale, "enable_gqa": True}
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), **options).to(query.dtype)


class _GroupedLinear(nn.Module):
    """This rank's experts, as `weight0`, `weight1` and so on."""

    def __init__(self, count, input_size, output_size, *, config, bias, pg_collection, **_):
        super().__init__()
        assert not bias and config.expert_tensor_parallel_size == 1, "experts cannot be split, or have a bias"
        self.config, self.num_gemms, self.groups = config, count, pg_collection
        for number in range(count):
            weight = nn.Parameter(torch.zeros(output_size, input_size, dtype=config.params_dtype))
            weight.allreduce = config.expert_model_parallel_size == 1 and config.tensor_model_parallel_size == 1
            layers.set_tensor_model_parallel_attributes(weight, True, self.axis, 1)
            self.register_parameter(f"weight{number}", weight)

    def forward(self, values, counts):
        pairs = zip(values.split(counts), self.parameters(), strict=True)
        return torch.cat([F.linear(tokens, weight) for tokens, weight in pairs]), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        first, total = self.groups.ep.rank() * self.num_gemms, self.groups.ep.size() * self.num_gemms
        options = {"prepend_axis_num": len(sharded_offsets) + 1, "replica_id": (0, 0, self.groups.expt_dp.rank())}
        shards = {}
        for number, (name, weight) in enumerate(self.named_parameters()):
            offsets = (*sharded_offsets, (len(sharded_offsets), first + number, total))
            shards[prefix + name] = ShardedTensor.from_rank_offsets(f"{prefix}weight", weight, *offsets, **options)
        return shards


class TEColumnParallelGroupedLinear(_GroupedLinear):
    axis = 0


class TERowParallelGroupedLinear(_GroupedLinear):
    axis = 1
