import torch
from nemo_rl.data.multimodal_utils import PackedTensor, resolve_to_image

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


def extract_multimodal_model_inputs(processor, processed):
    names = ("pixel_values", "imgs_sizes", "num_frames")
    return {name: PackedTensor(processed[name], 0, pad_to_max_shape=name == names[0]) for name in names}


def nemo_gym_example_to_video_datum_spec(example, *, processor, max_seq_length, idx, task_name, data_config):
    parts = example["responses_create_params"]["input"][0]["content"]
    parts = [
        part | {"image": resolve_to_image(part["image_url"]), "_video_frame_index": number, "_video_fps": 1.0}
        for number, part in enumerate(parts)
    ]
    made = process_nemotron_video_frames(
        processor,
        [{"role": "user", "content": parts}],
        template_kwargs={},
        temporal_patch_size=data_config.video_temporal_patch_size,
        target_num_patches=data_config.video_target_num_patches,
        maintain_aspect_ratio=data_config.video_maintain_aspect_ratio,
    )
    made.setdefault("num_frames", torch.tensor([len(parts)], dtype=torch.int32))
    message = {"role": "user", "token_ids": made["input_ids"][0], **extract_multimodal_model_inputs(processor, made)}
    return {"message_log": [message]}
