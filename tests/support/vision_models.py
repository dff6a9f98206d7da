"""The real classes of the checked families at toy size, each with its processor."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers as hf

from nemo_automodel_patch.activation.table import PATCHES
from tests.support import vision_processors as processors
from tests.support.vision_processors import ID, PATCH

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
QWEN_IDS |= {"vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"]}


def qwen(config, text=(), vision=(), **others):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": PATCH, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return getattr(hf, config)(
        text_config=TEXT | {"rope_parameters": rope} | dict(text),
        vision_config=tower | dict(vision),
        **QWEN_IDS | {"tie_word_embeddings": False} | others,
    )


def qwen35(config, **text):
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    linear |= {"linear_num_value_heads": 2, "layer_types": ["full_attention"], "partial_rotary_factor": 1.0}
    return qwen(config, linear | text, {"deepstack_visual_indexes": []})


def qwen35_moe(**text):
    return qwen35("Qwen3_5MoeConfig", **EXPERTS, shared_expert_intermediate_size=16, **text)


def qwen_omni(config, text=(), vision=()):
    audio = {"encoder_layers": 1, "d_model": 8, "encoder_attention_heads": 1, "encoder_ffn_dim": 8, "output_dim": 32}
    others = {"audio_token_id": ID["<|audio|>"], "audio_start_token_id": ID["<|boa|>"], "pad_token_id": 0}
    return qwen(config, text, vision, audio_config=audio | {"downsample_hidden_size": 4}, **others)


def gemma(config="Gemma4Config", **text):
    text = TEXT | {"layer_types": ["full_attention"], "global_head_dim": 16, "hidden_size_per_layer_input": 0} | text
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256}
    if "Unified" in config:
        tower = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 128}
    ids = {"image_token_id": ID["<|image|>"], "boi_token_id": ID["<|image>"], "eoi_token_id": ID["<image|>"]}
    ids |= {"video_token_id": ID["<|video|>"], "audio_token_id": ID["<|audio|>"]}
    vision = tower | {"patch_size": 2, "pooling_kernel_size": 2}
    return getattr(hf, config)(text_config=text, vision_config=vision, audio_config=None, **ids)


def mistral(kind, **text):
    vision = TOWER | {"model_type": "pixtral", "patch_size": PATCH, "image_size": 16 * PATCH, "head_dim": 8}
    text = TEXT | {"model_type": kind} | text
    return hf.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)


def kimi(name, config, **others):
    vision = TOWER | {"patch_size": PATCH, "init_pos_emb_height": 4, "init_pos_emb_width": 4}
    text = TEXT | LATENT | {"head_dim": 8, "first_k_dense_replace": 0}
    return getattr(module_of(name), config)(vision, text, media_placeholder_token_id=ID["<|media_pad|>"], **others)


def llama_nemotron():
    return module_of("llama-nemotron-vl").LlamaNemotronVLConfig(
        vision_config=TOWER | {"model_type": "siglip_vision_model", "patch_size": PATCH, "image_size": 4 * PATCH},
        llm_config=TEXT | {"architectures": ["LlamaBidirectionalModel"]},
        img_context_token_id=ID["<IMG_CONTEXT>"],
    )


class Toy(NamedTuple):
    config: Callable
    process: Callable  # from rows of pictures to a batch
    placeholder: str
    patch: str = ""  # its name in `status()`, if that is not its own


QWEN3, QWEN_PAD = processors.qwen("Qwen3VLProcessor"), "<|image_pad|>"
WINDOWS = {"fullatt_block_indexes": [0], "window_size": 16}
TOYS = {
    "qwen2.5-vl": Toy(lambda: qwen("Qwen2_5_VLConfig", vision=WINDOWS), processors.qwen("Qwen2_5_VLProcessor"),
                      QWEN_PAD, "loaded-models"),
    "qwen3-vl-hf": Toy(lambda: qwen("Qwen3VLConfig"), QWEN3, QWEN_PAD, "loaded-models"),
    "qwen3-vl": Toy(lambda: qwen("Qwen3VLConfig"), QWEN3, QWEN_PAD),
    "qwen3-vl-moe": Toy(lambda: qwen("Qwen3VLMoeConfig", EXPERTS), QWEN3, QWEN_PAD),
    "qwen3.5": Toy(lambda: qwen35("Qwen3_5Config"), QWEN3, QWEN_PAD),
    "qwen3.5-moe": Toy(qwen35_moe, QWEN3, QWEN_PAD),
    "qwen2.5-omni": Toy(lambda: qwen_omni("Qwen2_5OmniThinkerConfig", vision=WINDOWS),
                        processors.qwen("Qwen2_5OmniProcessor"), QWEN_PAD),
    "qwen3-omni": Toy(lambda: qwen_omni("Qwen3OmniMoeThinkerConfig", EXPERTS),
                      processors.qwen("Qwen3OmniMoeProcessor"), QWEN_PAD),
    "gemma4": Toy(gemma, processors.gemma("Gemma4"), "<|image|>"),
    "gemma4-moe": Toy(lambda: gemma(enable_moe_block=True, top_k_experts=2, **EXPERTS), processors.gemma("Gemma4"),
                      "<|image|>", "gemma4"),
    "gemma4-unified": Toy(lambda: gemma("Gemma4UnifiedConfig"), processors.gemma("Gemma4Unified"), "<|image|>"),
    "mistral3-hf": Toy(lambda: mistral("mistral"), processors.mistral, "[IMG]", "loaded-models"),
    "mistral3": Toy(lambda: mistral("ministral3"), processors.mistral, "[IMG]"),
    "mistral4": Toy(lambda: mistral("mistral4", **LATENT), processors.mistral, "[IMG]"),
    "kimi-vl": Toy(lambda: kimi("kimi-vl", "KimiVLConfig"), processors.kimi("image_grid_hws", 2), "<|media_pad|>"),
    "kimi-k2.5": Toy(lambda: kimi("kimi-k2.5", "KimiK25VLConfig"), processors.kimi("grid_thws", 3), "<|media_pad|>"),
    "llama-nemotron-vl": Toy(llama_nemotron, processors.llama_nemotron, "<IMG_CONTEXT>"),
}  # fmt: skip


def patch_of(name):
    return next(patch for patch in PATCHES if patch.name == (TOYS[name].patch or name))


def module_of(name):
    target = patch_of(name).target
    if not Path(importlib.import_module("nemo_automodel").__path__[0], *target.split(".")[1:-1]).is_dir():
        pytest.skip(f"this AutoModel has no {name}")
    return importlib.import_module(target)


def load(config, **options):
    """Through AutoModel's public loader, which asks for the current GPU."""
    from nemo_automodel import NeMoAutoModelForImageTextToText

    options = {"use_liger_kernel": False, "attn_implementation": "sdpa", "torch_dtype": torch.float32} | options
    with mock.patch("torch.cuda.current_device", return_value="cpu"):
        return NeMoAutoModelForImageTextToText.from_config(config, **options)


def build(name, config=None):
    from nemo_automodel.components.models.common import BackendConfig

    module, patch = module_of(name), patch_of(name)
    config = config or TOYS[name].config()
    config.dtype = torch.float32
    backend = BackendConfig(
        attn="sdpa", linear="torch", rms_norm="torch", experts="torch", dispatcher="torch", rope_fusion=False
    )
    takes_backend = name not in ("qwen3-vl", "gemma4-unified", "mistral3", "llama-nemotron-vl")
    with torch.random.fork_rng(devices=[]), mock.patch("torch.cuda.current_device", return_value="cpu"):
        torch.manual_seed(0)
        if not patch.model:
            model = load(config, force_hf=True)
        elif name == "llama-nemotron-vl":
            with mock.patch.object(hf.AutoProcessor, "from_pretrained", return_value=processors.retrieval_processor()):
                model = getattr(module, patch.model)(config)
        else:
            cls = getattr(module, patch.model)
            with mock.patch.object(cls, "initialize_weights", create=True):  # some would do it on a GPU
                model = cls(config, **{"backend": backend} if takes_backend else {})
        for parameter in model.float().parameters():  # AutoModel leaves some uninitialised, for a checkpoint to fill
            spread = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.1
            torch.nn.init.normal_(parameter, mean=float(parameter.dim() < 2) / 2, std=spread)
    return model


shared = functools.cache(build)


def batch_of(name, *rows):
    """The processor's batch for rows of (height, width)."""
    module_of(name)
    generator = torch.Generator().manual_seed(0)
    return TOYS[name].process([[processors.picture(*size, generator) for size in row] for row in rows])


PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")


def text_of(batch):
    return {name: value for name, value in batch.items() if name in PER_TOKEN}


def media_of(batch):
    return {name: value for name, value in batch.items() if name not in PER_TOKEN}


def run(model, batch):
    """The logits, or the last hidden states of a model that has none."""
    if type(model).__name__ == "LlamaNemotronVLModel":
        return model(**batch, output_hidden_states=True).hidden_states[-1]
    output = model(**batch)
    return output if isinstance(output, torch.Tensor) else output["logits"]
