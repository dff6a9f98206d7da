"""Writes the toy Nemotron 3.5 Super that a run starts from."""

import copy
from pathlib import Path

import task
from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config

from tests.support.reference import toy_config
from tests.support.vllm_checkpoints import TOY_SOUND, TOY_VIDEO, word_tokenizer, write_config

LIMITS = {"min_num_patches": 16, "max_num_patches": 64}  # of one picture; four patches make a token


def write(folder: Path, dtype: str, hears: bool) -> None:
    """Saves a config, a tokenizer and random weights. The model has a sound encoder if it `hears`."""
    tokenizer = word_tokenizer()
    tokenizer.add_tokens([f"w{number}" for number in range(len(tokenizer), task.SOUND)])  # up to sound's released ids
    tokenizer.add_tokens(["<so_embedding>", "<so_start>", "<so_end>"], special_tokens=True)

    config = toy_config("super") | {"projector_hidden_size": 64}
    config["vision_config"] |= LIMITS | TOY_VIDEO | {"args": LIMITS}
    config["llm_config"] |= {"vocab_size": 32, "hybrid_override_pattern": "ME*E", "initializer_range": 0.1}
    config["llm_config"] |= {"n_routed_experts": 8, "moe_latent_size": 32, "routed_scaling_factor": 1.0}
    if hears:
        config["sound_config"] = TOY_SOUND | {"num_hidden_layers": 1, "initializer_range": 0.2}
        config["sound_context_token_id"] = task.SOUND

    fields = copy.deepcopy({name: value for name, value in config.items() if name != "model_type"})
    NemotronH_Omni_Reasoning_V3(NemotronH_Omni_Reasoning_V3_Config(**fields)).save_pretrained(folder)
    write_config(folder, config, tokenizer, dtype=dtype)  # vLLM casts the pixels to the config's dtype
