"""Toy checkpoints in bfloat16, with their own code, as the released ones have."""

import json
import shutil
import string
from pathlib import Path

import torch

from tests.support import vllm_checkpoints as toys
from tests.support.reference import toy_config

NANO, SUPER = "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3"
_LANGUAGE = "language_model."
_CODE = Path(__file__).with_name("checkpoint_code")
_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content if message.content is string }}"
    "{% for part in message.content if message.content is not string %}"
    "{{ IMAGE if 'image' in part.type else '<video>' if 'video' in part.type else "
    "'<so_embedding>' if part.type == 'audio' else part.text }}{% endfor %}"
    "{{ '</s>' if message.role == 'assistant' }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
_OMNI_TOKENS = {18: "<image>", 19: "<img>", 20: "</img>", 21: "<video>"}
_OMNI_TOKENS |= {27: "<so_embedding>", 28: "<so_start>", 29: "<so_end>"}
VOCABULARY = 128


def _tokenizer(special, image):
    """One token a character. The last ones spell a whole answer, so that a random policy's rewards vary."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    special = {0: "<unk>", 1: "</s>"} | special
    answers = [f"</think><answer>{n % 2}</answer>\\boxed{{{n % 2}}}{'.' * (n // 2)}" for n in range(VOCABULARY)]
    plain = iter([*string.digits, *string.ascii_letters, *string.punctuation, " ", "\n", *answers])
    words = {special.get(number) or next(plain): number for number in range(VOCABULARY)}
    made = Tokenizer(models.BPE(words, [], unk_token="<unk>"))
    made.decoder = decoders.Fuse()
    made.add_special_tokens(list(special.values()))
    named = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<unk>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=_TEMPLATE.replace("IMAGE", repr(image)), **named
    )


def write_nano(folder):
    without_mtp = {"mtp_layers_block_type": []}  # transformers' config class has a head's pattern by default
    _write_omni(folder, toy_config("nano")["llm_config"] | without_mtp, toys.weights("nano", torch.bfloat16))


def write_super(folder):
    """The Super Omni of NeMo-RL's recipes: Nano's encoders, latent experts and an MTP head.

    For this label, NeMo-RL starts vLLM with random weights and relies on the first refit.
    """
    tensors = {name: tensor for name, tensor in toys.weights("nano", torch.bfloat16).items() if _LANGUAGE not in name}
    language = {name: tensor for name, tensor in toys.weights("super", torch.bfloat16).items() if _LANGUAGE in name}
    _write_omni(folder, toy_config("super")["llm_config"], tensors | language | _mtp_head(language))
    for file in (folder / "config.json", folder / "configuration.py"):
        file.write_text(file.read_text().replace(f"{NANO}_Config", "SuperConfig").replace(f'"{NANO}"', f'"{SUPER}"'))


def _mtp_head(language):
    """An attention layer and a layer of experts, as copies of the backbone's."""
    width, head = len(language[f"{_LANGUAGE}backbone.norm_f.weight"]), {}
    for number, source in enumerate((f"{_LANGUAGE}backbone.layers.2.", f"{_LANGUAGE}backbone.layers.1.")):
        for name, tensor in language.items():
            if name.startswith(source):
                head[name.replace(source, f"mtp.layers.{number}.")] = tensor.clone()
    for norm in ("0.enorm", "0.hnorm", "1.final_layernorm"):
        head[f"mtp.layers.{norm}.weight"] = torch.ones(width, dtype=torch.bfloat16)
    return head | {"mtp.layers.0.eh_proj.weight": torch.eye(width, dtype=torch.bfloat16).repeat(1, 2) / 2}


def _write_omni(folder, language, tensors):
    folder.mkdir(parents=True)
    config = toy_config("nano") | {"sound_config": toys.TOY_SOUND, "llm_config": language}
    config["vision_config"] |= toys.TOY_VIDEO | {"args": toys.TOY_LIMITS, "separate_video_embedder": True}
    config["vision_config"]["video_target_num_patches"] = 64
    config["vision_config"]["auto_map"] = {"AutoModel": f"{folder}--radio.RADIOModel"}
    # Every token takes every expert, so that rounding cannot change its route and a healthy error stays small.
    config["llm_config"] |= {"architectures": ["NemotronHForCausalLM"], "num_experts_per_tok": 4}
    toys.write_config(folder, config, _tokenizer(_OMNI_TOKENS, "<image>\n"), dtype="bfloat16")

    for name, values in {"norm_mean": toys.MEAN, "norm_std": toys.STD}.items():  # Megatron-Bridge exports these too
        tensors[f"vision_model.radio_model.input_conditioner.{name}"] = torch.tensor(values)[:, None, None]
    toys.saved(tensors, folder)

    for file in _CODE.glob("*.py"):
        shutil.copy(file, folder)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": f"configuration.{NANO}_Config"}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    classes = {"AutoImageProcessor": f"processing.{NANO}ImageProcessor", "AutoProcessor": f"processing.{NANO}Processor"}
    processor = {"auto_map": classes, "image_processor_type": f"{NANO}ImageProcessor", "patch_size": 16}
    processor |= {"downsample_ratio": 0.5, "norm_mean": toys.MEAN, "norm_std": toys.STD} | toys.TOY_LIMITS
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=1))


def write_qwen(folder):
    """Qwen2.5-VL with transformers' own model and processor."""
    import transformers

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.1}
    text |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"fullatt_block_indexes": [0], "initializer_range": 0.1}
    ids = {"image_token_id": 18, "vision_start_token_id": 19, "vision_end_token_id": 20, "video_token_id": 21}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids)
    torch.manual_seed(0)
    transformers.Qwen2_5_VLForConditionalGeneration(config).bfloat16().save_pretrained(folder)

    special = dict(enumerate(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"], 18))
    tokenizer = _tokenizer(special, "<|vision_start|><|image_pad|><|vision_end|>")
    sizes = {"size": {"shortest_edge": 56**2, "longest_edge": 200**2}}
    transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen2VLVideoProcessor(**sizes),
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)


WRITERS = {"nano": write_nano, "super": write_super, "qwen": write_qwen}
