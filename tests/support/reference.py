"""The independent reference: checkpoints and results from transformers' own `NemotronH_Omni_Reasoning_V3`.

Older releases of transformers lack that class. There, this file runs in the newest environment and takes calls.
"""

import atexit
import contextlib
import copy
import functools
import importlib.util
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from subprocess import PIPE, Popen

import torch
from safetensors.torch import load_file, save_file

from tests.support.processes import QUICK_IMPORTS, ROOT, python_in

IMAGE, IMAGE_START, IMAGE_END = 18, 19, 20
SOUND, SOUND_START, SOUND_END = 27, 28, 29
FIRST_WORD = 30  # ids from here on are plain text

_SHARED = {
    "model_type": "nemotron_h_omni",
    "force_image_size": 512,
    "patch_size": 16,
    "downsample_ratio": 0.5,
    "ps_version": "v2",
    "projector_hidden_size": 20480,
    "vit_hidden_size": 1280,
    "video_temporal_patch_size": 2,
    "img_context_token_id": IMAGE,
}
_BACKBONE = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "chunk_size": 128,
}
_PATCH_LIMITS = {"min_num_patches": 1024, "max_num_patches": 13312}
_TOWER = {"patch_size": 16, "video_temporal_patch_size": 2}  # the rest is ViT-H, which is RADIO's default

# The released models' dimensions, in the released spelling.
RELEASED = {
    "nano": _SHARED
    | {
        "architectures": ["NemotronH_Nano_Omni_Reasoning_V3"],
        "model_type": "NemotronH_Nano_Omni_Reasoning_V3",
        "sound_context_token_id": SOUND,
        "vision_config": _TOWER | {"args": {"model": "vit_huge_patch16_224"} | _PATCH_LIMITS},
        "llm_config": _BACKBONE
        | {
            "hidden_size": 2688,
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "mamba_num_heads": 64,
            "intermediate_size": 1856,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            "routed_scaling_factor": 2.5,
        },
        "sound_config": {
            "model_type": "parakeet",
            "hidden_size": 1024,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "intermediate_size": 4096,
            "conv_kernel_size": 9,
            "convolution_bias": False,
            "num_mel_bins": 128,
            "subsampling_conv_channels": 256,
            "subsampling_factor": 8,
            "projection_hidden_size": 4096,
            "projection_bias": False,
        },
    },
    "super": _SHARED
    | {
        "architectures": ["NemotronH_Omni_Reasoning_V3"],
        "vision_config": _TOWER | _PATCH_LIMITS,
        "llm_config": _BACKBONE
        | {
            "hidden_size": 4096,
            "hybrid_override_pattern": (
                "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
            ),
            "mamba_num_heads": 128,
            "intermediate_size": 2688,
            "n_routed_experts": 512,
            "num_experts_per_tok": 22,
            "moe_intermediate_size": 2688,
            "moe_latent_size": 1024,
            "moe_shared_expert_intermediate_size": 5376,
            "routed_scaling_factor": 5.0,
            "num_nextn_predict_layers": 1,
            "mtp_hybrid_override_pattern": "*E",
        },
    },
}


def toy_config(kind):
    """The released config of "super" or "nano", shrunk."""
    config = copy.deepcopy(RELEASED[kind])
    config |= {"vit_hidden_size": 32, "projector_hidden_size": 48, "force_image_size": 64}
    config["vision_config"] |= {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_img_size": 128,
    }
    config["llm_config"] |= {
        "vocab_size": 128,
        "hidden_size": 64,
        "hybrid_override_pattern": "ME*EM",
        "num_attention_heads": 4,
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        # transformers takes `time_step_min` for the floor, whatever this says. AutoModel goes by this.
        "time_step_limit": [0.001, float("inf")],
        "intermediate_size": 24,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
    }
    if kind == "super":
        config["llm_config"]["moe_latent_size"] = 16
    else:
        config["sound_config"] |= {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "intermediate_size": 48,
            "num_mel_bins": 16,
            "subsampling_conv_channels": 8,
            "projection_hidden_size": 40,
        }
    return config


def toy_checkpoint(kind):
    """A float32 folder that transformers saved, for "super" or "nano". It is shared: copy it before changing it."""
    return _toys() / kind


@functools.cache
def _toys():
    return _call("write_toys")


def reference_results(folder, cases, adapter=None):
    """What transformers makes of a checkpoint, for each named dict of its own forward's tensor arguments.

    Each result holds "logits"; with labels, also "loss" and "grad.KEY" for each key of the checkpoint.
    With an `adapter`, real PEFT loads that over it.
    """
    inputs = _scratch()
    for name, tensors in cases.items():
        save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, inputs / name)
    outputs = _call("write_results", folder, inputs, *[adapter] * bool(adapter))
    return {name: load_file(outputs / name) for name in cases}


@functools.cache
def released_shapes():
    """{"nano" or "super": {key: shape}} of what transformers would save at the released dimensions."""
    return json.loads((_call("write_shapes") / "shapes.json").read_text())


def write_toys(out):
    for kind in RELEASED:
        torch.manual_seed(0)
        model = _build(toy_config(kind))
        # Fresh norms are ones and fresh biases zeros, which would hide a tensor that was swapped or never loaded.
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point() and "layer_scale" not in name:
                tensor.add_(0.08 * torch.randn_like(tensor))
        model.save_pretrained(out / kind)


def write_results(out, folder, inputs, adapter=None):
    from transformers import NemotronH_Omni_Reasoning_V3

    model, report = NemotronH_Omni_Reasoning_V3.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    # The released name of Super's final norm means nothing to transformers, so a folder may hold it under both.
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not key.startswith("vision_projector.")]
    assert not any(report.values()), report
    if adapter:
        from peft import PeftModel

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            model = PeftModel.from_pretrained(model, str(adapter))
    for case in Path(inputs).iterdir():
        model.zero_grad()
        arguments = load_file(case)
        if "pixel_values_videos" in arguments:  # 5.18's forward fails on its own video features, wanting a tuple
            video = model.get_video_features(arguments.pop("pixel_values_videos"))
            video.pooler_output = video.pooler_output.unbind()
            arguments["mm_encoder_outputs"] = {"video": video}
        output = model(**arguments, use_cache=False)
        results = {"logits": output.logits}
        if output.loss is not None:
            output.loss.backward()
            grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
            results |= {"loss": output.loss} | {f"grad.{key}": grad for key, grad in _as_saved(model, grads).items()}
        save_file({key: tensor.detach().contiguous().clone() for key, tensor in results.items()}, out / case.name)


def write_shapes(out):
    shapes = {}
    for kind, config in RELEASED.items():
        with torch.device("meta"):
            model = _build(config)
        shapes[kind] = {key: list(tensor.shape) for key, tensor in _as_saved(model, model.state_dict()).items()}
    (out / "shapes.json").write_text(json.dumps(shapes))


def _build(config):
    from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config

    fields = {key: value for key, value in copy.deepcopy(config).items() if key != "model_type"}
    return NemotronH_Omni_Reasoning_V3(NemotronH_Omni_Reasoning_V3_Config(**fields)).eval()


def _as_saved(model, tensors):
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _call(function, *arguments):
    out = _scratch()
    if importlib.util.find_spec("transformers.models.nemotron_h_omni"):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            globals()[function](out, *arguments)
    else:
        worker, log = _worker()
        print(json.dumps([function, *map(str, (out, *arguments))]), file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            _worker.cache_clear()
            raise AssertionError(f"the reference failed:\n{log.read_text()}")
    return out


@functools.cache
def _worker():
    """One process serves every call, because its imports take longer than its work. It ends with its input."""
    log = _scratch() / "log"
    command = [*python_in("automodel-0.7.0"), "-c", f"{QUICK_IMPORTS}import {__name__} as it; it.serve()"]
    with log.open("w") as errors:
        return Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, stderr=errors, text=True), log


def _scratch():
    folder = Path(tempfile.mkdtemp(prefix="nemotron-reference-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def serve():
    """Answers the calls that `_call` writes to standard input."""
    sys.modules.update(mamba_ssm=None, causal_conv1d=None)  # as tests/conftest.py
    for name, *paths in map(json.loads, sys.stdin):
        with contextlib.redirect_stdout(sys.stderr):
            globals()[name](*map(Path, paths))
        print("done", flush=True)
