"""Video and sound on their way through NeMo-RL, for the checkpoint of tests/support/vllm_media.py."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import torch
from PIL import Image

from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints, vllm_media
from tests.support.nemo_rl_job import rl

TAGS = {"video": "<video>", "audio": "<so_embedding>"}


class Processor(job.Processor):
    """As the released checkpoint's: it returns a sound's whole waveform, and counts one mel frame more than vLLM."""

    chat_template = True

    def __init__(self):
        self.tokenizer = vllm_checkpoints.letter_tokenizer()
        self.tokenizer.name_or_path, self.tokenizer.pad_token = str(vllm_media.checkpoint()), "<unk>"

    def apply_chat_template(self, messages, tokenize=False, **options):
        parts = messages[0]["content"]
        text = "".join(TAGS.get(part["type"]) or part["text"] for part in parts)
        if not tokenize:
            return text
        sounds = [part["audio"] for part in parts if "audio" in part]
        runs = [f"<so_start>{TAGS['audio'] * -(-(len(each) // 160 + 1) // 8)}<so_end>" for each in sounds]
        ids = self.tokenizer(text.replace(TAGS["audio"], "{}").format(*runs), return_tensors="pt").input_ids
        return {"input_ids": ids, "sound_clips": sounds}


@functools.cache
def processor():
    return type(type(job.NANO).__name__, (Processor,), {})()


def saved_frames(frames, folder):
    """The parts of a Gym request for these frames, once they are cached in `folder`."""
    parts = []
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(path := folder / f"{number}.png")
        parts.append({"type": "input_image", "image_url": str(path), "_is_video_frame": True, "_video_source": "a"})
    return parts


def video_prompt(frames, folder, target_patches=vllm_media.TARGET_PATCHES, max_length=4096):
    """The learner's message log for a Gym row whose video is these frames, or `saved_frames`, a second apart."""
    parts = frames if isinstance(frames, list) else saved_frames(frames, folder)
    recipe = {"num_frames": len(frames), "video_temporal_patch_size": 2, "video_maintain_aspect_ratio": True}
    with mock.patch.dict(os.environ, NEMO_RL_VIDEO_MEDIA_ROOT=str(folder)):
        return rl("environments.nemo_gym_video").nemo_gym_example_to_video_datum_spec(
            {"responses_create_params": {"input": [{"role": "user", "content": parts}]}},
            processor=processor(),
            max_seq_length=max_length,
            idx=0,
            task_name="video",
            data_config=SimpleNamespace(**recipe, video_target_num_patches=target_patches),
        )["message_log"]


def video_rollout(prompt, ids):
    """The log that Gym returns for the engine's `ids`, once the prompt's video has been attached to it."""
    log = [job.message(ids), job.message([5], "assistant")]
    rl("experience.rollouts").attach_static_multimodal_payload(log, prompt)
    return log


def sound_prompts(*rows):
    """A batch with these sounds in each row, tokenised by the learner."""
    made = []
    for sounds in rows:
        content = [*({"type": "audio", "audio": each} for each in sounds), {"type": "text", "text": "who"}]
        datum = {"task_name": "audiomcq", "messages": [{"content": content}, {"content": ""}]}
        process = rl("data.processors").PROCESSOR_REGISTRY["vlm_hf_data_processor"]
        made.append(process(datum, SimpleNamespace(prompt=None), processor(), 4096, 0))
    batch = {key: [row[key] for row in made] for key in ("message_log", "vllm_content", "vllm_images", "vllm_audios")}
    lengths = torch.tensor([len(row["message_log"][0]["token_ids"]) for row in made])
    return rl("distributed.batched_data_dict").BatchedDataDict(batch, length=lengths)
