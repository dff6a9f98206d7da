"""A RADIO tower on timm's blocks. It stands in for the released checkpoints' own code, which we cannot ship."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from timm.models import checkpoint_seq
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from nemo_automodel_patch.model.config import TowerConfig
from nemo_automodel_patch.model.tower import PatchGenerator


class TimmTowerConfig(TowerConfig):
    model_type = "nemo_automodel_patch_timm_tower"
    __init__ = TowerConfig.__init__  # transformers would otherwise generate one


class _Patches(PatchGenerator):
    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(list(pixels)).unflatten(0, (len(pixels), -1))


class TimmTower(nn.Module):
    """A RADIO tower as AutoModel's constructor leaves it, with eager attention. Its loader then switches to fused."""

    config_class = TimmTowerConfig

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.config = config
        vit: Any = nn.Module()
        vit.patch_generator, vit.grad_checkpointing = _Patches(config), False
        vit.patch_generator.embed_dim = config.hidden_size
        norm: Any = partial(nn.LayerNorm, eps=config.layer_norm_eps)
        sizes = config.hidden_size, config.num_attention_heads
        vit.blocks = nn.Sequential(
            *(Block(*sizes, qkv_bias=True, norm_layer=norm) for _ in range(config.num_hidden_layers))
        )
        for block in vit.blocks:
            block.attn.fused_attn = False
        radio: Any = nn.Module()
        radio.model, radio.make_preprocessor_external = vit, type(None)  # a call that does nothing
        self.radio_model = radio

    @classmethod
    def _from_config(cls, config: TimmTowerConfig, **options: Any) -> "TimmTower":
        return cls(config)

    def forward(self, pixels: Tensor) -> Any:
        """Maps pixels, [images, 3, height, width], to an output with `.features`, [images, patches, width]."""
        vit = self.radio_model.model
        tokens = vit.patch_generator(pixels)
        tokens = checkpoint_seq(vit.blocks, tokens) if vit.grad_checkpointing else vit.blocks(tokens)
        return SimpleNamespace(features=tokens[:, self.config.num_cls_tokens + self.config.num_registers :])
