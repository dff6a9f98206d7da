"""The RADIO vision tower, with the parameter names of the released checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .attention import Sequences, attend_within
from .config import TowerConfig

CHANNELS = 3
CPU_ROWS = 1024  # tokens in the MLP at a time on a CPU, where larger buffers page-fault on every allocation


class RadioTower(nn.Module):
    """A vision transformer that encodes images of any sizes in one packed pass."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.config = config
        self.radio_model: Any = nn.Module()
        self.radio_model.model = nn.Module()
        self.radio_model.model.patch_generator = PatchGenerator(config)
        self.radio_model.model.blocks = nn.Sequential(*(TowerBlock(config) for _ in range(config.num_hidden_layers)))

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        """Returns the features of every patch, [patches, width], image by image and row by row.

        Each image is normalised pixels of any size, [3, height, width]. A tubelet is [frames * 3, height, width].
        """
        vit = self.radio_model.model
        prefix = self.config.num_cls_tokens + self.config.num_registers
        lengths = [prefix + rows * columns for rows, columns in self.grids(images)]
        tokens = vit.patch_generator(images)
        sequences = Sequences(lengths, tokens.device)
        for block in vit.blocks:
            tokens = block(tokens, sequences)
        return torch.cat([sequence[prefix:] for sequence in tokens.split(lengths)])

    def grids(self, images: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Returns each image's (rows, columns) of patches."""
        return [
            (image.shape[1] // self.config.patch_size, image.shape[2] // self.config.patch_size) for image in images
        ]


class PatchGenerator(nn.Module):
    """Turns each image into the learned prefix tokens and its positioned patches."""

    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.patch_size = config.patch_size
        self.table_side = config.max_img_size // config.patch_size
        # As in vLLM, a table that was made for the preferred resolution itself is cropped as it stands.
        self.stretches = (getattr(config, "preferred_resolution", None) or [None])[0] != config.max_img_size
        self.frames = getattr(config, "video_temporal_patch_size", None)
        width, pixels = config.hidden_size, CHANNELS * config.patch_size**2
        self.embedder = nn.Linear(pixels, width, bias=False)
        self.video_embedder = nn.Linear(self.frames * pixels, width, bias=False) if self.frames else None
        self.pos_embed = nn.Parameter(torch.empty(1, self.table_side**2, width))
        self.cls_token: Any = nn.Module()
        self.cls_token.token = nn.Parameter(torch.empty(config.num_cls_tokens + config.num_registers, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.pos_embed, std=0.02)
        nn.init.normal_(self.cls_token.token, std=0.02)

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        size = self.patch_size
        table = rearrange(self.pos_embed, "1 (h w) c -> 1 c h w", h=self.table_side).float()
        squares: dict[int, Tensor] = {}
        tokens = []
        for image in images:
            patches = rearrange(image.to(self.pos_embed), "c (h y) (w x) -> h w (c y x)", y=size, x=size)
            rows, columns = patches.shape[:2]
            if self.stretches:  # to a square on the image's longer side, which is then cropped
                if (side := max(rows, columns)) not in squares:
                    squares[side] = _resized(table, side, side).to(patches.dtype)
                positions = squares[side][:rows, :columns]
            else:
                positions = _resized(table[..., :rows, :columns], rows, columns).to(patches.dtype)
            positioned = self._embedder(len(image))(patches) + positions
            tokens += [self.cls_token.token, positioned.flatten(end_dim=1)]
        return torch.cat(tokens)

    def _embedder(self, channels: int) -> nn.Module:
        if channels == CHANNELS:
            return self.embedder
        if self.video_embedder is None or channels != CHANNELS * (self.frames or 1):
            raise ValueError(f"Pixels must have {CHANNELS} channels, first of their three axes, but have {channels}.")
        return self.video_embedder


def _resized(table: Tensor, rows: int, columns: int) -> Tensor:
    """Interpolates a position table, [1, width, down, across], to [rows, columns, width]."""
    resized = F.interpolate(table, size=(rows, columns), mode="bilinear", align_corners=False)
    return rearrange(resized, "1 c h w -> h w c")


class TowerBlock(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.attn = Attention(config)
        self.norm2 = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = Mlp(config)

    def forward(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens), sequences)
        return tokens + self.mlp(self.norm2(tokens))


class Attention(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=config.qkv_bias)
        self.proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(1, (3, self.heads, -1)).unbind(1)
        return self.proj(attend_within(q, k, v, sequences).flatten(1))


class Mlp(nn.Module):
    def __init__(self, config: TowerConfig) -> None:
        super().__init__()
        inner = int(config.hidden_size * config.mlp_ratio)
        self.fc1 = nn.Linear(config.hidden_size, inner)
        self.fc2 = nn.Linear(inner, config.hidden_size)

    def forward(self, tokens: Tensor) -> Tensor:
        outputs = [self.fc2(F.gelu(self.fc1(rows))) for rows in (tokens.split(CPU_ROWS) if tokens.is_cpu else [tokens])]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
