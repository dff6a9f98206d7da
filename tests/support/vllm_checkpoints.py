"""Checkpoints for vLLM's Nemotron Omni, laid out as the released ones are."""

import functools
import json
import string
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import IMAGE, RELEASED, SOUND, toy_checkpoint, toy_config

MEAN, STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
TOY_LIMITS = {"min_num_patches": 16, "max_num_patches": 1024}
TOY_VIDEO = {"video_temporal_patch_size": 2, "video_target_num_patches": 24, "video_maintain_aspect_ratio": True}
TOY_SOUND = toy_config("nano")["sound_config"] | {
    "sampling_rate": 16000,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_SPECIAL = dict(enumerate(["<image>", "<img>", "</img>", "<video>"], IMAGE))
_SOUND_SPECIAL = dict(enumerate(["<so_embedding>", "<so_start>", "<so_end>"], SOUND))
_TEMPLATE = (
    "{% for message in messages %}{{ message.content if message.content is string }}"
    "{% for part in message.content if message.content is not string %}"
    "{{ {'image': '<image>', 'video': '<video>', 'audio': '<so_embedding>'}.get(part.type) or part.text }}"
    "{% endfor %}{% endfor %}"
)
# vLLM has no config class for this model, and runs the checkpoint's.
_CONFIG_CODE = """
from transformers import NemotronHConfig, PretrainedConfig


class Part(PretrainedConfig):
    pass


class OmniConfig(PretrainedConfig):
    model_type = "{model_type}"

    def __init__(self, vision_config=None, llm_config=None, sound_config=None, **fields):
        self.vision_config = Part(**vision_config or {{}})
        self.llm_config = NemotronHConfig(**llm_config or {{}})
        self.sound_config = sound_config and Part(**sound_config)
        super().__init__(**fields)

    @property
    def text_config(self):
        return self.llm_config
"""
_folders = tempfile.TemporaryDirectory()


def word_tokenizer():
    """The words `w2` to `w17`, each with its number for an id."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "</s>", *(f"w{number}" for number in range(2, IMAGE)), *_SPECIAL.values()]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _for_transformers(tokenizer, _SPECIAL)


def letter_tokenizer():
    """One token a character, so that a video's timestamps show in the ids."""
    from tokenizers import Tokenizer, decoders, models

    special = _SPECIAL | _SOUND_SPECIAL
    characters = iter(dict.fromkeys(string.digits + "\n .:F" + string.ascii_letters))
    words = ["<unk>", "</s>", *(special.get(number) or next(characters) for number in range(2, 64))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return _for_transformers(tokenizer, special)


def _for_transformers(tokenizer, special):
    from transformers import PreTrainedTokenizerFast

    tokenizer.add_special_tokens(list(special.values()))
    named = {"unk_token": "<unk>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE, **named)


def write_config(folder, config, tokenizer, *, tower="toy", dtype="float32"):
    """Writes `config`, completed with what vLLM reads and the learner does not, and the tokenizer."""
    teachers = [{"name": name} for name in ("clip", "siglip", "dino")]
    radio = {"teachers": teachers, "cls_token_per_teacher": True, "register_multiple": 10, "cpe_max_size": 128}
    vision = config["vision_config"] | {"args": radio | config["vision_config"].get("args", {}) | {"model": tower}}
    language = config["llm_config"] | {"max_position_embeddings": 2**18, "eos_token_id": 1, "dtype": dtype}
    language.pop("time_step_limit", None)  # vLLM has none
    defaults = {"template": "", "image_tag_type": "", "use_thumbnail": True, "norm_mean": MEAN, "norm_std": STD}
    config = defaults | config | {"vision_config": vision, "llm_config": language, "dtype": dtype}
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "configuration.OmniConfig"}}))
    (folder / "configuration.py").write_text(_CONFIG_CODE.format(model_type=config["model_type"]))
    return folder


def write_checkpoint(folder, *, dynamic=True, dtype="float32", tokenizer=None, min_num_patches=1024, **fields):
    """The released image settings and `fields`, over the smallest model that runs. It has no weights."""
    limits = {"min_num_patches": min_num_patches, "max_num_patches": 13312} if dynamic else {}
    config = {name: value for name, value in RELEASED["nano"].items() if "sound" not in name}
    language = {"vocab_size": 64, "hidden_size": 8, "hybrid_override_pattern": "*", "head_dim": 8}
    config["llm_config"] = language | {"model_type": "nemotron_h", "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"vit_hidden_size": 8, "projector_hidden_size": 8, "vision_config": {"args": limits}}
    return write_config(folder, config | fields, tokenizer or word_tokenizer(), tower="shallow", dtype=dtype)


def new_folder():
    """An empty folder that lasts as long as this process."""
    return Path(tempfile.mkdtemp(dir=_folders.name))


def weights(kind, dtype=torch.float32):
    """The tensors of the toy "nano" or "super" that transformers saved, under the released names."""
    stored = load_file(toy_checkpoint(kind) / "model.safetensors")
    return {
        f"vision_projector.{name}" if name.startswith("vision_final") else name: (
            tensor.to(dtype) if tensor.is_floating_point() else tensor
        )
        for name, tensor in stored.items()
        if "layer_scale" not in name
    }


def saved(tensors, folder=None):
    """The path of a safetensors file with these tensors."""
    save_file(tensors, path := (folder or new_folder()) / "model.safetensors", {"format": "pt"})
    return path


@functools.cache
def toy(kind, dtype="float32"):
    """The toy "nano" or "super" with its weights, for vLLM and the learner alike. Do not change it."""
    config = toy_config(kind)
    config["vision_config"] |= TOY_LIMITS | TOY_VIDEO | {"args": TOY_LIMITS}
    config |= {"sound_config": TOY_SOUND} if "sound_config" in config else {}
    folder = write_config(new_folder(), config, letter_tokenizer(), dtype=dtype)
    return saved(weights(kind), folder).parent
