"""Megatron-Bridge's real Omni model on a CPU, with a toy checkpoint's encoders.

Its tower, projectors, sound encoder and merging are its own. Stand-ins replace only the attention kernel, the norm that
Transformer Engine fuses into a linear layer, and the language model, which returns the embeddings that it is given.
"""

import functools
import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from einops import rearrange

from tests.support.reference import IMAGE, SOUND, toy_config
from tests.support.vllm_checkpoints import weights

AVAILABLE = importlib.util.find_spec("megatron") is not None and importlib.util.find_spec("megatron.bridge") is not None
_TOWER = "vision_model.radio_model.model."
_BLOCK = {"norm1": "input_layernorm", "norm2": "pre_mlp_layernorm", "attn.proj": "self_attention.linear_proj"}
_BLOCK |= {"attn.qkv": "self_attention.linear_qkv", "mlp.fc1": "mlp.linear_fc1", "mlp.fc2": "mlp.linear_fc2"}


@functools.cache
def _module(name):
    """One of the Omni model's files, without its packages' `__init__`, which import every model and need a GPU."""
    for package in ("megatron.bridge", "megatron.bridge.models", "megatron.bridge.models.nemotron_omni"):
        sys.modules.setdefault(package, importlib.util.module_from_spec(importlib.util.find_spec(package)))
    sys.modules["megatron.bridge.training.utils.packed_seq_utils"] = mock.Mock()  # for context parallelism
    return importlib.import_module(f"megatron.bridge.models.nemotron_omni.{name}")


class _Attention(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, mask, packed_seq_params, **_):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        parts = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*part) for part in parts], 1).transpose(0, 1).flatten(1)


class _LanguageModel(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.embedding = lambda input_ids, position_ids: table[input_ids.T]

    def forward(self, decoder_input, **_):
        return decoder_input.transpose(0, 1)


def build(kind="nano"):
    """Needs a process group of one rank."""
    from megatron.core import parallel_state
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector
    from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.mlp import MLPSubmodules

    class NormedLinear(ColumnParallelLinear):
        def forward(self, values):
            return super().forward(F.rms_norm(values, values.shape[-1:], self.layer_norm_weight, 1e-5))

    def config(width, inner, activation, bias, layers=1, heads=1):
        plain = {"hidden_dropout": 0, "attention_dropout": 0, "layernorm_epsilon": 1e-6, "use_cpu_initialization": True}
        sizes = {"num_layers": layers, "hidden_size": width, "num_attention_heads": heads, "ffn_hidden_size": inner}
        return TransformerConfig(**sizes, **plain, activation_func=activation, add_bias_linear=bias)

    def projector_config(first):
        return config(len(table[0]), len(held[first]), lambda values: F.relu(values).square(), False)

    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()
    held, vision = weights(kind), toy_config(kind)["vision_config"]
    table, spec = held["language_model.backbone.embeddings.weight"], get_vit_layer_with_local_spec()
    spec.submodules.self_attention.submodules.core_attention = _Attention
    inner, projector = len(held[f"{_TOWER}blocks.0.mlp.fc1.weight"]), MLPSubmodules(NormedLinear, RowParallelLinear)
    depth, heads = vision["num_hidden_layers"], vision["num_attention_heads"]
    sound = _sound_encoder(kind, held)
    model = _module("modeling_nemotron_omni").NemotronOmniModel(
        language_transformer_config=projector_config("mlp1.1.weight"),
        **dict.fromkeys(["language_transformer_layer_spec", "language_vocab_size", "language_max_sequence_length"]),
        vision_transformer_config=config(vision["hidden_size"], inner, F.gelu, True, depth, heads),
        vision_transformer_layer_spec=spec,
        vision_projection_config=projector_config("mlp1.1.weight"),
        vision_projection_layer_spec=projector,
        image_token_index=IMAGE,
        sound_token_index=SOUND,
        sound_model=sound,
        sound_projection=MultimodalProjector(
            projector_config("sound_projection.linear1.weight"), projector, "mlp", sound.config.hidden_size
        ),
        **dict.fromkeys(["radio_force_eval_mode", "radio_force_cpe_eval_mode", "separate_video_embedder"], True),
        temporal_patch_dim=2,
        add_decoder=False,
    )
    model.language_model = _LanguageModel(table)
    _load_tower(model.vision_model, held, heads)
    _load_projector(model.vision_projection.encoder, [held[f"mlp1.{n}.weight"] for n in "013"])
    parts = ("norm", "linear1", "linear2")
    _load_projector(model.sound_projection.encoder, [held[f"sound_projection.{part}.weight"] for part in parts])
    return model.train()


def _sound_encoder(kind, held):
    module, fields = _module("nemotron_omni_sound"), toy_config(kind)["sound_config"]
    narrow = functools.partial(
        module.ParakeetEncoderConfig, subsampling_conv_channels=fields["subsampling_conv_channels"]
    )
    with mock.patch.object(module, "ParakeetEncoderConfig", narrow):
        sound = module.BridgeSoundEncoder(SimpleNamespace(**fields, use_bias=fields["convolution_bias"]))
    sound.load_state_dict({name: held[f"sound_encoder.{name}"] for name in sound.state_dict()})
    return sound


def _load_projector(mlp, tensors):
    mlp.linear_fc1.layer_norm_weight, mlp.linear_fc1.weight.data, mlp.linear_fc2.weight.data = tensors


def _load_tower(tower, held, heads):
    own = {name.removeprefix(_TOWER).removeprefix("patch_generator."): each for name, each in held.items()}
    tower.class_token.data, tower.position_embeddings.data = own["cls_token.token"], own["pos_embed"]
    tower.max_num_rows = tower.max_num_cols = round(own["pos_embed"].shape[1] ** 0.5)
    for name in ("embedder", "video_embedder"):
        getattr(tower, name).weight.data = own[f"{name}.weight"]
    for number, layer in enumerate(tower.decoder.layers):
        for theirs, ours, leaf in ((*pair, leaf) for pair in _BLOCK.items() for leaf in ("weight", "bias")):
            value = own[f"blocks.{number}.{theirs}.{leaf}"]
            if theirs == "attn.qkv":  # Megatron keeps each head's q, k and v together
                value = rearrange(value, "(part head size) ... -> (head part size) ...", part=3, head=heads)
            layer.get_parameter(f"{ours}.{leaf}").data = value


def embeddings(model, batch):
    """As NeMo-RL's Megatron worker calls it: every packed field is an argument."""
    with torch.no_grad():
        return model(input_ids=batch["input_ids"], **batch.get_multimodal_dict(as_tensors=True))
