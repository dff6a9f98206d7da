"""Stands in for the released checkpoint's RADIO: timm's blocks under the same names, and nothing of ours."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel


class RADIOConfig(PretrainedConfig):
    pass


class Output(NamedTuple):
    summary: torch.Tensor
    features: torch.Tensor


class Patches(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.patch_size, self.embed_dim = config.patch_size, config.hidden_size
        self.side = config.max_img_size // config.patch_size
        self.embedder = nn.Linear(3 * self.patch_size**2, self.embed_dim, bias=False)
        self.pos_embed = nn.Parameter(torch.zeros(1, self.side**2, self.embed_dim))
        self.cls_token = nn.Module()
        self.cls_token.token = nn.Parameter(torch.zeros(10, self.embed_dim))

    def forward(self, pixels):
        rows, columns = (side // self.patch_size for side in pixels.shape[2:])
        table = self.pos_embed.mT.unflatten(2, (self.side, self.side)).float()
        table = F.interpolate(table, size=(max(rows, columns),) * 2, mode="bilinear", align_corners=False)
        patches = self.embedder(F.unfold(pixels, self.patch_size, stride=self.patch_size).mT)
        patches = patches + table[..., :rows, :columns].flatten(2).mT.to(patches.dtype)
        return torch.cat([self.cls_token.token.expand(len(pixels), -1, -1), patches], dim=1)


class Radio(nn.Module):
    def __init__(self, config):
        from timm.models.vision_transformer import Block

        super().__init__()
        block = partial(Block, config.hidden_size, config.num_attention_heads, qkv_bias=True)
        norm = partial(nn.LayerNorm, eps=1e-6)
        self.model = nn.Module()
        self.model.patch_generator = Patches(config)
        self.model.blocks = nn.Sequential(*(block(norm_layer=norm) for _ in range(config.num_hidden_layers)))
        self.register_buffer("summary_idxs", torch.tensor([0, 1]))

    def make_preprocessor_external(self):
        pass

    def forward(self, pixels):
        tokens = self.model.blocks(self.model.patch_generator(pixels))
        return Output(tokens[:, :2].flatten(1), tokens[:, 10:])


class RADIOModel(PreTrainedModel):
    config_class = RADIOConfig

    def __init__(self, config):
        super().__init__(config)
        self.radio_model = Radio(config)

    def forward(self, pixels):
        return self.radio_model(pixels)
