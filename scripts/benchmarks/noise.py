"""How far rounding alone puts vLLM's vision encoder from a learner's, at the released depth and width.

Both get the same random weights and the probe picture. This is where `rollout.probe.NOISE` comes from.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from common import show, verdict
from torch import Tensor, nn

from nemo_automodel_patch.integrations.vllm import observe
from nemo_automodel_patch.integrations.vllm.encoder import probe_features
from nemo_automodel_patch.model.config import NemotronHOmniConfig
from nemo_automodel_patch.model.projector import VisionProjector
from nemo_automodel_patch.model.tower import RadioTower
from nemo_automodel_patch.rollout import probe
from nemo_automodel_patch.rollout.pixels import normalise

sys.path.append(str(Path(__file__).parents[2]))
from tests.support import vllm_frontend, vllm_model
from tests.support.reference import RELEASED


def eager(q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
    """As AutoModel's tower attends: every step is rounded."""
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


def learner(layers: int, seed: int) -> nn.ModuleList:
    torch.manual_seed(seed)
    released = RELEASED["nano"]
    vision = released["vision_config"] | {"num_hidden_layers": layers, "args": vllm_model.TOWER}
    config = NemotronHOmniConfig(**released | {"vision_config": vision})
    parts = nn.ModuleList([RadioTower(config.vision_config), VisionProjector(config)]).requires_grad_(False)
    for weight in (weight for weight in parts.parameters() if weight.dim() == 2):
        nn.init.normal_(weight, std=0.02)
    return parts.bfloat16()


def generator(folder: Path, layers: int) -> tuple[object, vllm_model.Core]:
    sizes = {name: RELEASED["nano"][name] for name in ("vit_hidden_size", "projector_hidden_size", "ps_version")}
    vision = {"args": vllm_model.TOWER | vllm_model.LIMITS | {"cpe_max_size": 2048}, "video_temporal_patch_size": 2}
    fields = {"text_config": {"hidden_size": 2688}, "vision_config": vision, "template": "", "image_tag_type": ""}
    vllm_frontend.write_checkpoint(folder, dtype="bfloat16", **sizes, **fields)
    llm, core = vllm_frontend.start(folder, core=vllm_model.Core(), dtype="bfloat16")
    core.model = vllm_model.build(llm.llm_engine.vllm_config, dimensions=(1280, layers, 16, 5120))
    return llm, core


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--layers", type=int, default=32)
    arguments.add_argument("--seeds", type=int, default=2)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        llm, core = generator(Path(folder), options.layers)
        settings, largest = observe(llm), 0.0
    pixels = normalise(torch.from_numpy(probe.probe_picture(settings)).permute(2, 0, 1)[None].float(), settings)

    for seed in range(options.seeds):
        tower, projector = parts = learner(options.layers, seed)
        weights = {f"vision_model.{name}": each for name, each in tower.state_dict().items()}
        weights |= {f"mlp1.{place}.weight": each for place, each in zip("013", projector.parameters(), strict=True)}
        vllm_model.refit(core.model, weights)
        with vllm_model.running(core.model.vllm_config):
            theirs = torch.frombuffer(bytearray(probe_features(llm, settings)[0]), dtype=torch.float32)

        found = {}
        for name, attention, dtype in (
            ("bfloat16, fused attention", nn.functional.scaled_dot_product_attention, torch.bfloat16),
            ("bfloat16, eager attention", eager, torch.bfloat16),
            ("float32", eager, torch.float32),
        ):
            parts.to(dtype)
            with mock.patch.object(nn.functional, "scaled_dot_product_attention", attention):
                found[name] = probe.gap(theirs, projector(tower(pixels.bfloat16()), tower.grids(pixels)).flatten())
        show(f"vLLM in bfloat16 against the learner: {options.layers} layers, seed {seed}", _percent(found))
        largest = max(largest, *found.values())
    verdict(f"at most {largest:.2%}", f"within NOISE, {probe.NOISE:.1%}", largest <= probe.NOISE)


def _percent(gaps: dict[str, float]) -> dict[str, str]:
    return {name: f"{gap:.2%}" for name, gap in gaps.items()}


if __name__ == "__main__":
    main()
