"""Video and sound through a real vLLM engine, with the toy checkpoints' settings and no weights."""

import functools

import torch

from tests.support import vllm_checkpoints, vllm_engine
from tests.support.media_files import url
from tests.support.vllm_checkpoints import TOY_LIMITS, TOY_SOUND, TOY_VIDEO, letter_tokenizer

IMAGE, SOUND = 18, 27
TARGET_PATCHES = TOY_VIDEO["video_target_num_patches"]


@functools.cache
def checkpoint(mel_bins=16, **video):
    fields = {"force_image_size": 64, "vision_config": {"args": TOY_LIMITS} | TOY_VIDEO | video}
    fields["sound_config"] = TOY_SOUND | {"num_mel_bins": mel_bins, "num_hidden_layers": 1}
    return vllm_checkpoints.write_checkpoint(vllm_checkpoints.new_folder(), tokenizer=letter_tokenizer(), **fields)


def generate(llm, core, text, **media):
    """The output for decoded media, and each item that the engine was sent."""
    (output,) = llm.generate({"prompt": text, "multi_modal_data": media}, vllm_engine.one_token(), use_tqdm=False)
    return output, [feature.data for feature in core.requests[-1].mm_features]


def chat(llm, core, modality, *files):
    """The same for files, which vLLM decodes."""
    content = [{"type": f"{modality}_url", f"{modality}_url": {"url": url(modality, file)}} for file in files]
    (output,) = llm.chat([{"role": "user", "content": content}], vllm_engine.one_token(), use_tqdm=False)
    return output, [feature.data for feature in core.requests[-1].mm_features]


def counts(output, token):
    """The length of each run of `token` in the prompt."""
    values, lengths = torch.tensor(output.prompt_token_ids).unique_consecutive(return_counts=True)
    return lengths[values == token].tolist()


def tower_frames(item):
    """[frames, 3, height, width] as vLLM's model hands a video to its tower."""
    frames = item.get_data()["pixel_values_flat_video"]
    return vllm_engine.tower_input(type("Item", (), {"get_data": lambda: {"pixel_values_flat": frames}}))
