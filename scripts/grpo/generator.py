"""The generator: transformers' own Nemotron Omni, on pixels from vLLM's own tiler. It imports nothing of ours.

It writes the first policy, and then answers each line of JSON on its input with one on its output.
"""

import json
import sys
from pathlib import Path
from typing import Any

# ruff: noqa: E402
# transformers would call these packages' CUDA kernels on our CPU tensors.
sys.modules.update(dict.fromkeys(["mamba_ssm", "causal_conv1d"]))

import task
import torch
import transformers
from PIL import Image
from safetensors import safe_open
from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import convert_image_to_patches
from vllm.transformers_utils.processors.nano_nemotron_vl import DynamicResolutionImageTiler

TILER = DynamicResolutionImageTiler(
    **task.LIMITS, patch_size=16, downsample_ratio=0.5, norm_mean=OPENAI_CLIP_MEAN, norm_std=OPENAI_CLIP_STD
)


def toy_super() -> Any:
    """Mamba, attention and latent expert layers, and the final vision norm that an MTP head brings with it."""
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_img_size": 256}
    language = {"vocab_size": 32, "hidden_size": 64, "hybrid_override_pattern": "ME*E", "num_nextn_predict_layers": 1}
    language |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
    language |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
    language |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_latent_size": 32, "moe_intermediate_size": 32}
    language |= {"moe_shared_expert_intermediate_size": 64, "time_step_limit": [0.001, float("inf")]}
    return NemotronH_Omni_Reasoning_V3(
        NemotronH_Omni_Reasoning_V3_Config(
            vision_config=tower | {"video_temporal_patch_size": 2},
            text_config=language,
            vision_hidden_size=32,
            projector_hidden_size=64,
            image_token_id=task.IMAGE,
        )
    )


def load(folder: Path, dtype: torch.dtype) -> tuple[Any, int]:
    """The policy that the learner sent, and its version."""
    model, report = NemotronH_Omni_Reasoning_V3.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    report["missing_keys"] -= {"vision_model.summary_idxs"}  # a constant of the config, not a weight
    if any(report.values()):
        raise RuntimeError(f"the refit does not fit the model: {report}")
    with safe_open(folder / "model.safetensors", "pt") as weights:
        return model, int(weights.metadata()["version"])


def sample(model: Any, paths: list[str], *, group: int, top_k: int, temperature: float) -> list[dict[str, Any]]:
    pixels, counts = TILER._images_to_pixel_values_lst(task.TEXT_TOKENS, [Image.open(path) for path in paths])
    prompt = task.prompt(counts)
    images = {}
    if pixels:
        images["pixel_values"] = torch.cat([convert_image_to_patches(each[None], 16)[0] for each in pixels] * group)
        images["image_grid_hw"] = torch.tensor([each.shape[1:] for each in pixels] * group) // 16

    gates = [layer.mixer.gate for layer in model.language_model.model.layers if layer.block_type == "moe"]
    chosen: dict[Any, list[torch.Tensor]] = {gate: [] for gate in gates}
    hooks = [gate.register_forward_hook(lambda gate, _, out: chosen[gate].append(out[2])) for gate in gates]
    output = model.generate(
        input_ids=torch.tensor([prompt] * group),
        **images,
        do_sample=True,
        top_k=top_k,
        temperature=temperature,
        max_new_tokens=(len(paths) or task.FREE_CHOICES) + 1,
        eos_token_id=None,
        output_scores=True,
        return_dict_in_generate=True,
    )
    for hook in hooks:
        hook.remove()

    responses, scores = output.sequences[:, len(prompt) :], torch.stack(output.scores, dim=1)
    routes = [torch.cat([call.unflatten(0, (group, -1)) for call in calls], dim=1) for calls in chosen.values()]
    widest = int(scores.isfinite().sum(-1).max())  # ties keep more than k
    kept = scores.topk(widest)
    fields = {
        "response": responses,
        "logprobs": scores.log_softmax(-1).gather(-1, responses[..., None])[..., 0],
        "allowed": kept.indices.where(kept.values.isfinite(), -1),
        "experts": torch.stack(routes, dim=2),  # [tokens - 1, layers, top-k]: the last token is never fed back
    }
    return [{"prompt": prompt} | {name: rows[n].tolist() for name, rows in fields.items()} for n in range(group)]


def serve(folder: Path, seed: int, dtype: torch.dtype) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    toy_super().save_pretrained(folder)
    print("REPLY ready", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        model, version = load(folder, dtype)
        groups = [sample(model, paths, **request["sampling"]) for paths in request["images"]]
        print("REPLY", json.dumps({"version": version, "groups": groups}), flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), getattr(torch, sys.argv[3]))
