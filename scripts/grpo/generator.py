"""The generator: transformers' own Nemotron Omni, on media from vLLM's own processor. It imports nothing of ours.

It writes the first policy, and then answers each line of JSON on its input with one on its output.
"""

import json
import sys
from pathlib import Path
from typing import Any

# ruff: noqa: E402
# transformers would call these packages' CUDA kernels on our CPU tensors.
sys.modules.update(dict.fromkeys(["mamba_ssm", "causal_conv1d"]))

import encoding
import task
import torch
import transformers
from safetensors import safe_open
from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config


def toy_super(hears: bool) -> Any:
    """Mamba, attention and latent expert layers, and the final vision norm that an MTP head brings with it."""
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_img_size": 256}
    language = {"vocab_size": 32, "hidden_size": 64, "hybrid_override_pattern": "ME*E", "num_nextn_predict_layers": 1}
    language |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
    language |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
    language |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_latent_size": 32, "moe_intermediate_size": 32}
    language |= {"moe_shared_expert_intermediate_size": 64, "time_step_limit": [0.001, float("inf")]}
    sound = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sound |= {"num_mel_bins": task.MEL_BINS, "subsampling_conv_channels": 8, "projection_hidden_size": 64}
    sound |= {"model_type": "parakeet", "sampling_rate": 16000, "initializer_range": 0.2, "projection_bias": False}
    return NemotronH_Omni_Reasoning_V3(
        NemotronH_Omni_Reasoning_V3_Config(
            vision_config=tower | {"video_temporal_patch_size": 2},
            text_config=language,
            vision_hidden_size=32,
            projector_hidden_size=64,
            image_token_id=task.IMAGE,
            video_temporal_patch_size=2,
            **{"audio_config": sound, "audio_token_id": task.SOUND} if hears else {},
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


@torch.no_grad()
def sample(
    model: Any, kind: str, paths: list[str], *, group: int, top_k: int, temperature: float
) -> list[dict[str, Any]]:
    features = getattr(encoding, kind)(model, paths) if paths else []
    prompt = task.prompt(kind, list(map(len, features)))
    ids = torch.tensor([prompt])
    embeds = model.get_input_embeddings()(ids)
    if features:
        embeds[ids == task.placeholder(kind)] = torch.cat(features)

    gates = [layer.mixer.gate for layer in model.language_model.model.layers if layer.block_type == "moe"]
    chosen: dict[Any, list[torch.Tensor]] = {gate: [] for gate in gates}
    hooks = [gate.register_forward_hook(lambda gate, _, out: chosen[gate].append(out[2])) for gate in gates]
    output = model.generate(
        input_ids=ids.expand(group, -1),
        inputs_embeds=embeds.expand(group, -1, -1),
        do_sample=True,
        top_k=top_k,
        temperature=temperature,
        max_new_tokens=(len(features) or task.FREE_CHOICES) + 1,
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


def serve(folder: Path, seed: int, dtype: torch.dtype, kind: str) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    toy_super(hears=kind == "sound").save_pretrained(folder)
    print("REPLY ready", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        model, version = load(folder, dtype)
        groups = [sample(model, kind, paths, **request["sampling"]) for paths in request["files"]]
        print("REPLY", json.dumps({"version": version, "groups": groups}), flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), getattr(torch, sys.argv[3]), sys.argv[4])
