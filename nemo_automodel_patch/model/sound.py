"""Nano Omni's sound path: transformers' Parakeet and AutoModel's projection."""

import copy
from typing import Any

import torch.nn.functional as F
from nemo_automodel.components.models.nemotron_omni.model import SoundProjection
from torch import Tensor, nn
from transformers import ParakeetEncoder

from .config import NemotronHOmniConfig


class FixedBatchNorm(nn.BatchNorm1d):
    """Uses the stored statistics in the weights' dtype: FSDP's mixed precision casts parameters and no buffers."""

    def forward(self, features: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean.to(self.weight), self.running_var.to(self.weight)
        return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)


def build(config: NemotronHOmniConfig) -> tuple[Any, nn.Module]:
    """The encoder, in evaluation mode, and the projection."""
    sound: Any = copy.copy(config.sound_config)
    sound._attn_implementation = "sdpa"  # its relative positions rule out flash attention
    encoder = ParakeetEncoder(sound).eval()
    for module in encoder.modules():
        if type(module) is nn.BatchNorm1d:
            module.__class__ = FixedBatchNorm
    widths = sound.hidden_size, sound.projection_hidden_size, config.llm_config.hidden_size
    return encoder, SoundProjection(*widths, bias=sound.projection_bias)
