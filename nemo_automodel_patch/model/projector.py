"""Projects the vision tower's patch features to the language model's token embeddings."""

from collections.abc import Sequence

import torch
from einops import rearrange
from nemo_automodel.components.models.nemotron_omni.model import SoundProjection
from torch import Tensor, nn

from .config import NemotronHOmniConfig


class VisionProjector(SoundProjection):
    """Applies Super 3.5's LayerNorm if there is one, the pixel shuffle, and the same MLP as the sound path has.

    The first two happen inside `forward`, so that FSDP has gathered the norm's weights by then.
    """

    def __init__(self, config: NemotronHOmniConfig) -> None:
        merge, width = round(1 / config.downsample_ratio), config.vit_hidden_size
        super().__init__(width * merge**2, config.projector_hidden_size, config.llm_config.hidden_size)
        self.merge = merge
        self.vision_final_layernorm = (
            nn.LayerNorm(width, eps=config.vision_config.layer_norm_eps) if config.vision_final_layernorm else None
        )

    def forward(self, features: Tensor, grids: Sequence[tuple[int, int]]) -> Tensor:
        """Maps [patches, tower width] to [tokens, hidden]. `grids` are each image's (rows, columns) of patches."""
        features = features.to(self.norm.weight.dtype)
        if self.vision_final_layernorm is not None:
            features = self.vision_final_layernorm(features)
        images = features.split([rows * columns for rows, columns in grids])
        merged = [
            rearrange(image, "(h y w x) c -> (h w) (y x c)", h=rows // self.merge, y=self.merge, x=self.merge)
            for image, (rows, _) in zip(images, grids, strict=True)
        ]
        return super().forward(torch.cat(merged))
