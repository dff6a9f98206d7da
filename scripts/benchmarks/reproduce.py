"""Times `rollout.reproduce`, record included, beside vLLM's own preprocessing of the same 1080p images.

Both sides start from decoded images and end with normalised float32 pixels. vLLM's side is its EXIF and transparency
handling, the hash that names each image, its tiler and, where it resizes in uint8, its model's normalisation.
"""

import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import vllm
from common import parser, show, time_in_turns, verdict
from PIL import Image

from nemo_automodel_patch import rollout

TARGET = 1.2


def vllm_preprocessing(settings: rollout.ImageSettings) -> Callable[[list[Image.Image]], list[torch.Tensor]] | None:
    """None if this vLLM has no such resize."""
    from vllm.multimodal.hasher import MultiModalHasher
    from vllm.multimodal.image import convert_image_mode, normalize_image
    from vllm.transformers_utils.processors.nano_nemotron_vl import DynamicResolutionImageTiler

    options: dict[str, Any] = {}
    finish: Callable[[torch.Tensor], torch.Tensor] = torch.as_tensor
    if settings.resize == "uint8":
        if "do_cpu_normalize" not in inspect.signature(DynamicResolutionImageTiler).parameters:
            return None
        from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.fusion.mm_input_norm import FusedMMInputNorm

        options["do_cpu_normalize"] = False
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            norm = FusedMMInputNorm(settings.mean, settings.std, 1 / 255, layout="bchw")
        finish = lambda pixels: norm.forward_native(pixels[None], torch.float32)[0]  # noqa: E731

    tiler = DynamicResolutionImageTiler(
        max_model_len=settings.max_model_len,
        patch_size=settings.patch_size,
        min_num_patches=settings.min_num_patches,
        max_num_patches=settings.max_num_patches,
        downsample_ratio=0.5,
        norm_mean=settings.mean,
        norm_std=settings.std,
        **options,
    )
    algorithm = ["blake3"] * ("algorithm" in inspect.signature(MultiModalHasher.hash_kwargs).parameters)

    def preprocess(images: list[Image.Image]) -> list[torch.Tensor]:
        opaque = [convert_image_mode(normalize_image(image), "RGB") for image in images]
        for image in opaque:
            MultiModalHasher.hash_kwargs(*algorithm, image=image)
        chosen = tiler.compute_params(opaque, tiler.max_num_tokens_available(0))
        return [finish(tiler.apply_params(image)[0]) for image in chosen]

    return preprocess


def measure(images: list[Image.Image], settings: rollout.ImageSettings, repeats: int) -> None:
    if (peer := vllm_preprocessing(settings)) is None:
        return
    expected = peer(images)
    counts = [pixels[0].numel() // 1024 for pixels in expected]
    found = rollout.reproduce(images, counts, settings).pixel_values
    torch.testing.assert_close(found, torch.stack(expected))  # equal bit for bit unless vLLM's side is compiled
    works = {
        "ours": lambda: rollout.reproduce(images, counts, settings).record.to_tensor(),
        f"vLLM {vllm.__version__}, {'eager' if os.environ.get('TORCHDYNAMO_DISABLE') == '1' else 'compiled'}": lambda: (
            peer(images)
        ),
    }
    timings = time_in_turns(works, repeats)
    show(f"Reproduce and record: {len(images)} x 1080p, {counts[0]} tokens each, {settings.resize} resize", timings)
    ours, theirs = (timing.median for timing in timings.values())
    verdict(f"{ours / theirs:.2f} times vLLM's time", f"at most {TARGET}", ours <= TARGET * theirs)


if __name__ == "__main__":
    options = parser(__doc__, repeats=15).parse_args()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (1080, 1920, 3), dtype=np.uint8)) for _ in range(4)]
    for resize in ("float32", "uint8"):
        for number in (1, 4):
            measure(images[:number], rollout.ImageSettings(max_model_len=6144, resize=resize), options.repeats)
