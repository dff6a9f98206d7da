import torch
from nemo_rl.data.multimodal_utils import extract_multimodal_model_inputs, resolve_to_image
from nemo_rl.environments.nemotron_utils import process_nemotron_video_frames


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
