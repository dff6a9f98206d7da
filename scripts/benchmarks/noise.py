"""How far rounding alone puts vLLM's vision encoder from AutoModel's, at the released depth and width.

Both get the same random weights and the probe picture. The gap must stay well under the job's limit.
"""

import argparse
import math
import os
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}  # before the imports that read them

import torch
from common import show, verdict
from einops import rearrange
from nemo_automodel.components.models.nemotron_omni import model as omni
from stock import loaded
from torch import Tensor, nn
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.activation import ReLUSquaredActivation
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models import radio

from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.integrations.automodel.probe import Probe, encode_probe
from nemo_automodel_patch.media.pixels import normalise
from nemo_automodel_patch.rollout import ImageSettings, probe
from nemo_automodel_patch.tools.doctor import toy
from tests.support.timm_tower import TimmTower

WIDTH, HEADS, PROJECTOR_WIDTH, LANGUAGE_WIDTH = 1280, 16, 20480, 2688  # Nano Omni's
ARGS = {
    "model": "benchmark",
    "teachers": [{"name": name} for name in ("clip", "siglip", "dino")],
    "cls_token_per_teacher": True,
    "register_multiple": 10,
    "cpe_max_size": 2048,
}
SETTINGS = ImageSettings()


def learner(layers: int, seed: int) -> Any:
    """AutoModel's class in bfloat16 before its loader's steps, with a language model of one small layer."""
    small = toy.build(layers="-", tower=TimmTower)
    small.config.llm_config.hidden_size = LANGUAGE_WIDTH
    config = omni.NemotronOmniConfig(
        llm_config=small.config.llm_config,
        vision_config=TimmTower.config_class(num_hidden_layers=layers),
        vit_hidden_size=WIDTH,
        projector_hidden_size=PROJECTOR_WIDTH,
        name_or_path=small.config.name_or_path,
    )
    torch.manual_seed(seed)
    model = omni.NemotronOmniForConditionalGeneration(config, backend=small.backend).requires_grad_(False)
    for weight in (weight for weight in model.parameters() if weight.dim() == 2):
        nn.init.normal_(weight, std=0.02)
    return model


@torch.no_grad()
def vllm_features(model: Any, layers: int) -> Tensor:
    """The probe picture through vLLM's RADIO and the layers of its projector, with the weights of `model`."""
    pixels = normalise(torch.from_numpy(probe.probe_picture(SETTINGS)).permute(2, 0, 1)[None].float(), SETTINGS)
    patches = rearrange(pixels.bfloat16(), "1 c (h y) (w x) -> 1 (h w) (c y x)", y=16, x=16)
    with (
        mock.patch.dict(radio.VIT_TIMM_DIM_BY_NAME, benchmark=(WIDTH, layers, HEADS, 4 * WIDTH)),
        mock.patch.object(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0)),
        mock.patch("vllm.utils.torch_utils.PIN_MEMORY", False, create=True),
        set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))),
    ):
        tower = radio.RadioModel(radio.radio_config_from_args(ARGS, video_temporal_patch_size=2)).bfloat16()
        weights = model.vision_model.state_dict()
        if len(tower.load_weights(weights)) != len(weights):
            raise ValueError("vLLM's RADIO did not take every weight of the learner's")
        for layer in (layer for layer in tower.modules() if hasattr(layer, "quant_method")):
            layer.quant_method.process_weights_after_loading(layer)
        _, features = tower(patches, imgs_sizes=[tuple(pixels.shape[2:])])

        # vLLM builds its projector only inside the whole model, which needs an engine's config.
        ours, norm = model.vision_projector, RMSNorm(4 * WIDTH, eps=1e-5).bfloat16()
        norm.weight.copy_(ours.norm.weight)
        projector = nn.Sequential(norm, ours.linear1, ReLUSquaredActivation(), ours.linear2)
        merged = rearrange(features, "1 (h y w x) c -> (h w) (y x c)", h=pixels.shape[2] // 32, y=2, x=2)
        return projector(merged).float().flatten()


def learner_probe(model: Any, with_noise: bool) -> Probe:
    return encode_probe(model, NemotronOmni.of_model(model), SETTINGS, with_noise=with_noise)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--layers", type=int, default=32)
    arguments.add_argument("--seeds", type=int, default=2)
    options = arguments.parse_args()
    largest, margin = 0.0, math.inf
    for seed in range(options.seeds):
        model = learner(options.layers, seed)
        theirs, eager = vllm_features(model, options.layers), learner_probe(model, with_noise=False)
        fused = learner_probe(loaded(model, "cpu"), with_noise=True)
        gaps = {
            "vLLM from AutoModel as loaded": probe.gap(theirs, fused.features),
            "vLLM from eager attention": probe.gap(theirs, eager.features),
            "AutoModel from its float32 tower": fused.noise,
        }
        show(f"In bfloat16: {options.layers} layers, seed {seed}", {name: f"{gap:.2%}" for name, gap in gaps.items()})
        largest = max(largest, *gaps.values())
        margin = min(margin, probe.limit(fused.noise) / max(gaps.values()))
    verdict(f"at most {largest:.2%}, and the limit is {margin:.1f} times as much", "at least twice", margin >= 2)


if __name__ == "__main__":
    main()
