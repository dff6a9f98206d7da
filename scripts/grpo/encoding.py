"""The generator's media: decoded and processed by vLLM's own code, and encoded by transformers' model."""

from pathlib import Path
from typing import Any

import task
import torch
from PIL import Image
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import convert_image_to_patches
from vllm.transformers_utils.processors.nano_nemotron_vl import DynamicResolutionImageTiler, video_to_pixel_values

TILER = DynamicResolutionImageTiler(
    **task.LIMITS, patch_size=16, downsample_ratio=0.5, norm_mean=OPENAI_CLIP_MEAN, norm_std=OPENAI_CLIP_STD
)


def images(model: Any, paths: list[str]) -> list[torch.Tensor]:
    """The features of each run of placeholders, here and below."""
    pixels, _ = TILER._images_to_pixel_values_lst(task.TEXT_TOKENS, [Image.open(path) for path in paths])
    patches = torch.cat([convert_image_to_patches(each[None], 16)[0] for each in pixels])
    return list(
        model.get_image_features(patches, torch.tensor([each.shape[1:] for each in pixels]) // 16).pooler_output
    )


def video(model: Any, paths: list[str]) -> list[torch.Tensor]:
    from vllm.multimodal.video import VideoBackend

    sizing = {"input_size": 512, "video_target_num_patches": task.FRAME_PATCHES, "video_maintain_aspect_ratio": True}
    tubelets = []
    for path in paths:
        frames, _ = VideoBackend.load_bytes(Path(path).read_bytes(), num_frames=32)
        pixels = video_to_pixel_values(frames, **sizing, norm_mean=TILER.norm_mean, norm_std=TILER.norm_std)
        tubelets += model.get_video_features(pixels).pooler_output
    return tubelets


def sound(model: Any, paths: list[str]) -> list[torch.Tensor]:
    from vllm.model_executor.models.parakeet import ParakeetExtractor
    from vllm.multimodal.media.audio import load_audio

    extractor, clips = ParakeetExtractor(model.config.audio_config), []
    for path in paths:
        samples, _ = load_audio(Path(path), sr=16000)
        mel = extractor([samples])
        features = model.get_audio_features(mel["input_audio_features"], mel["feature_attention_mask"]).pooler_output
        clips.append(features[: extractor.audio_token_count(len(samples))])  # transformers may count one more
    return clips
