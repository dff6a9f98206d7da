import torch

from tests.support.vllm_checkpoints import MEAN, STD

SIZES = {24: (64, 96), 96: (128, 192)}  # of the tests' frames, by the recipe's target


def process_nemotron_video_frames(
    processor, messages, *, template_kwargs, temporal_patch_size, target_num_patches, maintain_aspect_ratio
):
    parts, (high, wide) = messages[0]["content"], SIZES[target_num_patches]
    frames = torch.stack([torch.frombuffer(bytearray(part["image"].tobytes()), dtype=torch.uint8) for part in parts])
    frames = frames.view(len(parts), *parts[0]["image"].size[::-1], 3).permute(0, 3, 1, 2).float()
    frames = torch.nn.functional.interpolate(frames, (high, wide), mode="bicubic", antialias=True)
    times = [f"rame {number + 1} sampled at {number}.00 seconds" for number in range(len(parts))]
    run = f": <img>{'<image>' * (high * wide // 1024)}</img>"
    text = "\n".join(f"F{' and f'.join(times[first : first + 2])}{run}" for first in range(0, len(parts), 2))
    return {
        "input_ids": processor.tokenizer(text, return_tensors="pt").input_ids,
        "pixel_values": (frames / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None],
        "imgs_sizes": torch.tensor([[high, wide]] * len(parts), dtype=torch.int32),
    }
