"""AutoModel's real Omni class at toy size on the CPU, for `doctor`, `demo` and the tests.

Only the vision tower is a stand-in: the real one is remote code that ships with each checkpoint.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, NemotronHConfig, PretrainedConfig

from ...families.nemotron_omni import MODULE, NemotronOmni
from ...integrations.automodel.probe import as_loaded
from ...model.config import TowerConfig
from ...model.tower import RadioTower

CLASS = NemotronOmni.model_classes[0]
IMAGE, IMAGE_START, IMAGE_END = NemotronOmni.of_config({}).tokens["image"]
PATCH, TOWER_WIDTH, WIDTH = 16, 16, 32


class ToyTowerConfig(TowerConfig):
    model_type = "nemo_automodel_patch_toy_tower"
    __init__ = TowerConfig.__init__  # transformers would otherwise generate one


class _Output(NamedTuple):
    features: Tensor


class ToyTower(RadioTower):
    """The composite's tower, with the parts of the checkpoint's RADIO that AutoModel reaches into."""

    config_class = ToyTowerConfig

    @classmethod
    def _from_config(cls, config: ToyTowerConfig, **options: Any) -> "ToyTower":
        tower = cls(config)
        tower.radio_model.make_preprocessor_external = type(None)  # a call that does nothing, and can be pickled
        tower.radio_model.model.patch_generator.embed_dim = TOWER_WIDTH
        return tower

    def forward(self, pixels: Tensor) -> _Output:  # type: ignore[override]
        return _Output(super().forward(list(pixels)).unflatten(0, (len(pixels), -1)))


def build(*, layers: str = "*-", sound: bool = False, seed: int = 0, tower: Any = ToyTower) -> Any:
    """Builds a seeded model in bfloat16, as AutoModel's media paths need. `layers`: * attention, - MLP, E experts."""
    module = importlib.import_module(MODULE)
    AutoModel.register(tower.config_class, tower, exist_ok=True)
    sizes = {"hidden_size": TOWER_WIDTH, "num_hidden_layers": 2, "num_attention_heads": 1, "max_img_size": 128}
    config = module.NemotronOmniConfig(
        llm_config=_language_config(layers),
        vision_config=tower.config_class(**sizes, video_temporal_patch_size=2),
        sound_config=_sound_config() if sound else None,
        vit_hidden_size=TOWER_WIDTH,
        projector_hidden_size=2 * WIDTH,
        video_temporal_patch_size=2,
        name_or_path=str(Path(__file__).parent),  # 0.7 first looks there for the tower's code, and finds none
    )
    backend = module.BackendConfig(attn="sdpa", linear="torch", rms_norm="torch", experts="torch", dispatcher="torch")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(module, CLASS)(config, backend=backend)
        for parameter in model.parameters():  # AutoModel leaves some uninitialised, for a checkpoint to fill
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    as_loaded(model.vision_model)
    return model


def prompt(runs: Sequence[int]) -> Tensor:
    """Returns ids, [1, length], with one run of image placeholders of each length, between start and end tokens."""
    ids = [1]
    for length in runs:
        ids += [IMAGE_START, *[IMAGE] * length, IMAGE_END, 5]
    return torch.tensor([[*ids, 6, 7]])


def _language_config(layers: str) -> Any:
    config = NemotronHConfig(
        vocab_size=64,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=WIDTH,
        moe_shared_expert_intermediate_size=WIDTH,
        layers_block_type=["attention"] * len(layers),
        dtype=torch.bfloat16,
    )
    # Set afterwards: transformers' releases disagree on these names, and AutoModel reads them as they stand.
    config.layers_block_type = [{"*": "attention", "-": "mlp", "E": "moe"}[layer] for layer in layers]
    return config


def _sound_config() -> Any:
    return PretrainedConfig(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=1,
        intermediate_size=32,
        subsampling_conv_channels=4,
        num_mel_bins=16,
        projection_hidden_size=32,
    )
