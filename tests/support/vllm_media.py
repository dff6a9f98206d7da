"""vLLM's real front end for a toy checkpoint that takes video and sound."""

import functools
import json
import shutil
import string

import torch

from tests.support import vllm_frontend, vllm_model
from tests.support.media_files import url
from tests.support.reference import toy_config

IMAGE, VIDEO, SOUND = 18, 21, 27
TARGET_PATCHES = 24
SOUND_CONFIG = toy_config("nano")["sound_config"] | {
    "sampling_rate": 16000,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
TEMPLATE = (
    "{% for message in messages %}{{ message.content if message.content is string }}"
    "{% for part in message.content if message.content is not string %}"
    "{{ {'image': '<image>', 'video': '<video>', 'audio': '<so_embedding>'}.get(part.type) or part.text }}"
    "{% endfor %}{% endfor %}"
)


def tokenizer():
    """One token a character, so that timestamps show in the ids."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    special = {IMAGE: "<image>", 19: "<img>", 20: "</img>", VIDEO: "<video>"}
    special |= {SOUND: "<so_embedding>", 28: "<so_start>", 29: "<so_end>"}
    characters = iter(dict.fromkeys(string.digits + "\n .:F" + string.ascii_lowercase + string.ascii_uppercase))
    words = ["<unk>", "</s>", *(special.get(number) or next(characters) for number in range(2, 64))]
    model = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [], unk_token="<unk>"))
    model.decoder = decoders.Fuse()
    model.add_special_tokens(list(special.values()))
    return PreTrainedTokenizerFast(tokenizer_object=model, unk_token="<unk>", eos_token="</s>", chat_template=TEMPLATE)


@functools.cache
def checkpoint(mel_bins=16, **video):
    source = vllm_model.checkpoint("nano")
    folder = shutil.copytree(source, source.with_name(f"media-{checkpoint.cache_info().currsize}"))
    tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= {"video_target_num_patches": TARGET_PATCHES, "video_maintain_aspect_ratio": True} | video
    config |= {"sound_config": SOUND_CONFIG | {"num_mel_bins": mel_bins}, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def generate(llm, core, text, **media):
    """The output for decoded media, and each item that the engine was sent."""
    from vllm import SamplingParams

    (output,) = llm.generate({"prompt": text, "multi_modal_data": media}, SamplingParams(max_tokens=1), use_tqdm=False)
    return output, [feature.data for feature in core.requests[-1].mm_features]


def chat(llm, core, modality, *files):
    """The same for files, which vLLM decodes."""
    from vllm import SamplingParams

    content = [{"type": f"{modality}_url", f"{modality}_url": {"url": url(modality, file)}} for file in files]
    (output,) = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1), use_tqdm=False)
    return output, [feature.data for feature in core.requests[-1].mm_features]


def counts(output, token):
    """The length of each run of `token` in the prompt."""
    values, lengths = torch.tensor(output.prompt_token_ids).unique_consecutive(return_counts=True)
    return lengths[values == token].tolist()


def tower_frames(item):
    """[frames, 3, height, width] as vLLM's model hands a video to its tower."""
    frames = item.get_data()["pixel_values_flat_video"]
    return vllm_frontend.tower_input(type("Item", (), {"get_data": lambda: {"pixel_values_flat": frames}}))
