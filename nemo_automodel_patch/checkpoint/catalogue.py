"""Lists every tensor that a Nemotron Omni checkpoint may hold, with its shape.

A *pattern* is a tensor's name in the released checkpoints, with `*` in place of an expert's number. A *row* of the
table also has `#` in place of the layer's number.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

PEFT_PREFIX = "base_model.model."
VIT = "vision_model.radio_model.model"
OLD_EMBEDDING = "language_model.backbone.embedding.weight"  # what transformers saved before 5.16

# Names that some writers use instead of the released ones.
SPELLINGS = {
    OLD_EMBEDDING: "language_model.backbone.embeddings.weight",
    "vision_final_layernorm.weight": "vision_projector.vision_final_layernorm.weight",
    "vision_final_layernorm.bias": "vision_projector.vision_final_layernorm.bias",
    "vision_model.summary_idxs": "vision_model.radio_model.summary_idxs",
}

_LAYER = "language_model.{backbone,mtp}.layers.#"
_SOUND = "sound_encoder.encoder"

# section -> name -> shape. A dimension is a number, a name, a multiple of a name, or `?` for any size.
# A checkpoint that has a section has all of it; `~` marks what is optional. Any weight may have a bias and a LoRA.
_TABLE = {
    "core": {
        "language_model.{backbone.embeddings,lm_head}.weight": "vocab hidden",
        "language_model.backbone.norm_f.weight": "hidden",
        "mlp1.0.weight": "shuffled",
        "mlp1.1.weight": "projector shuffled",
        "mlp1.3.weight": "hidden projector",
        "~vision_projector.vision_final_layernorm.weight": "vit",
        f"{VIT}.patch_generator.embedder.weight": "vit patch",
        f"~{VIT}.patch_generator.video_embedder.weight": "vit tubelet",
        f"{VIT}.patch_generator.pos_embed": "1 positions vit",
        f"{VIT}.patch_generator.cls_token.token": "prefix vit",
        "~vision_model.radio_model.input_conditioner.norm_{mean,std}": "? 1 1",
        "~vision_model.radio_model.summary_idxs": "?",
    },
    "block": {
        f"{VIT}.blocks.#.norm{{1,2}}.weight": "vit",
        f"{VIT}.blocks.#.attn.qkv.weight": "3*vit vit",
        f"{VIT}.blocks.#.attn.proj.weight": "vit vit",
        f"{VIT}.blocks.#.mlp.fc1.weight": "vit_inner vit",
        f"{VIT}.blocks.#.mlp.fc2.weight": "vit vit_inner",
        f"~{VIT}.blocks.#.layer_scale{{1,2}}.lambda1": "vit",
    },
    "layer": {
        f"{_LAYER}.norm.weight": "hidden",
        "~language_model.mtp.layers.#.{enorm,hnorm,final_layernorm}.weight": "hidden",
        "~language_model.mtp.layers.#.eh_proj.weight": "hidden 2*hidden",
    },
    "mamba": {
        f"{_LAYER}.mixer.{{A_log,D,dt_bias}}": "mamba_heads",
        f"{_LAYER}.mixer.in_proj.weight": "mamba_in hidden",
        f"{_LAYER}.mixer.conv1d.weight": "mamba_conv 1 mamba_kernel",
        f"{_LAYER}.mixer.norm.weight": "mamba_inner",
        f"{_LAYER}.mixer.out_proj.weight": "hidden mamba_inner",
    },
    "attention": {
        f"{_LAYER}.mixer.q_proj.weight": "queries hidden",
        f"{_LAYER}.mixer.{{k,v}}_proj.weight": "keys hidden",
        f"{_LAYER}.mixer.o_proj.weight": "hidden queries",
    },
    "mlp": {
        f"{_LAYER}.mixer.up_proj.weight": "mlp_inner hidden",
        f"{_LAYER}.mixer.down_proj.weight": "hidden mlp_inner",
    },
    "moe": {
        f"{_LAYER}.mixer.gate.weight": "experts hidden",
        f"{_LAYER}.mixer.gate.e_score_correction_bias": "experts",
        f"{_LAYER}.mixer.experts.*.up_proj.weight": "expert_inner latent",
        f"{_LAYER}.mixer.experts.*.down_proj.weight": "latent expert_inner",
        f"{_LAYER}.mixer.shared_experts.up_proj.weight": "shared_inner hidden",
        f"{_LAYER}.mixer.shared_experts.down_proj.weight": "hidden shared_inner",
        f"~{_LAYER}.mixer.fc1_latent_proj.weight": "latent hidden",
        f"~{_LAYER}.mixer.fc2_latent_proj.weight": "hidden latent",
    },
    "sound": {
        "sound_projection.norm.weight": "sound",
        "sound_projection.linear1.weight": "sound_projector sound",
        "sound_projection.linear2.weight": "hidden sound_projector",
        f"{_SOUND}.subsampling.linear.weight": "sound ?",
        f"~{_SOUND}.subsampling.layers.#.weight": "sound_channels ? ? ?",
        f"~{_SOUND}.feature_extractor.featurizer.fb": "1 ? ?",
        f"~{_SOUND}.feature_extractor.featurizer.window": "?",
    },
    "conformer": {
        f"{_SOUND}.layers.#.{{conv.norm,norm_conv,norm_out,norm_self_att}}.weight": "sound",
        f"{_SOUND}.layers.#.norm_feed_forward{{1,2}}.weight": "sound",
        f"{_SOUND}.layers.#.conv.norm.running_{{mean,var}}": "sound",
        f"~{_SOUND}.layers.#.conv.norm.num_batches_tracked": "",
        f"{_SOUND}.layers.#.conv.depthwise_conv.weight": "sound 1 sound_kernel",
        f"{_SOUND}.layers.#.conv.pointwise_conv1.weight": "2*sound sound 1",
        f"{_SOUND}.layers.#.conv.pointwise_conv2.weight": "sound sound 1",
        f"{_SOUND}.layers.#.feed_forward{{1,2}}.linear1.weight": "sound_inner sound",
        f"{_SOUND}.layers.#.feed_forward{{1,2}}.linear2.weight": "sound sound_inner",
        f"{_SOUND}.layers.#.self_attn.{{q,k,v,o,relative_k}}_proj.weight": "sound sound",
        f"{_SOUND}.layers.#.self_attn.bias_{{u,v}}": "sound_heads sound_head",
    },
}

_NUMBER = re.compile(r"(?<=\.(?:layers|blocks)\.)(?:0|[1-9][0-9]{0,5})(?=\.)")
_BIAS_OR_LORA = re.compile(r"(.+?)\.(bias|lora_magnitude(?:_vector)?|lora_[AB](?=(?:\.\w+)?\.weight$))(?:\.\w+){0,2}")
_FLOAT32_ONLY = (".mixer.A_log", ".mixer.D", ".mixer.dt_bias", ".e_score_correction_bias")


@dataclass(frozen=True)
class TensorSpec:
    section: str
    shape: tuple[str, ...]
    required: bool = False


def _expand(line: str) -> Iterator[str]:
    """Expands braces as a shell does: "a{1,2}" gives "a1" and "a2"."""
    return map("".join, itertools.product(*(chunk.split(",") for chunk in re.split("[{}]", line))))


SPECS = {
    name: TensorSpec(section, tuple(shape.split()), required=not line.startswith("~"))
    for section, rows in _TABLE.items()
    for line, shape in rows.items()
    for name in _expand(line.removeprefix("~"))
}


def row(pattern: str) -> str:
    """Returns the table's name for a pattern: without PEFT's prefix, and with `#` for the layer's number."""
    return _NUMBER.sub("#", pattern.removeprefix(PEFT_PREFIX))


def layer_number(pattern: str) -> int | None:
    found = _NUMBER.search(pattern)
    return int(found[0]) if found else None


def look_up(pattern: str) -> TensorSpec | None:
    """Returns a pattern's section and shape, or None if it is unknown. A bias or a LoRA follows its weight."""
    if "#" in pattern:
        return None
    name = row(pattern)
    if name in SPECS:
        return SPECS[name]
    extra = _BIAS_OR_LORA.fullmatch(name)
    weight = extra and SPECS.get(f"{extra[1]}.weight")
    if not extra or not weight or (extra[2] == "bias" and not name.endswith(".bias")):
        return None
    rows, *columns = weight.shape
    return TensorSpec(weight.section, {"lora_A": ("?", *columns), "lora_B": (rows, "?")}.get(extra[2], (rows,)))


def is_lora(name: str) -> bool:
    return ".lora_" in name


def stays_float32(hf_name: str) -> bool:
    """True for the router's bias and Mamba's decay: rounding would change the experts, or compound over tokens."""
    return hf_name.endswith(_FLOAT32_ONLY)
