"""Builds Nano Omni's sound encoder, transformers' Parakeet, so that it computes as it does in the generator."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class FixedBatchNorm(nn.BatchNorm1d):
    """A batch norm that casts its statistics to the weights' dtype, because FSDP casts no buffers."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            return super().forward(features)
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean.to(self.weight), self.running_var.to(self.weight)
        return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)


def as_generator(encoder: nn.Module) -> None:
    """Switches off the encoder's dropout, layer drop and batch statistics. Gradients still flow."""
    for module in encoder.eval().modules():
        if type(module) is nn.BatchNorm1d:
            module.__class__ = FixedBatchNorm


def build(config: Any) -> tuple[Any, nn.Module]:
    """Returns the composite's sound encoder, in evaluation mode, and its projection."""
    # Not at the top: the patch for AutoModel's own class imports this file while that module loads.
    from nemo_automodel.components.models.nemotron_omni.model import SoundProjection
    from transformers import ParakeetEncoder

    sound = copy.copy(config.sound_config)
    sound._attn_implementation = "sdpa"  # its relative positions rule out flash attention
    encoder = ParakeetEncoder(sound)
    as_generator(encoder)
    widths = sound.hidden_size, sound.projection_hidden_size, config.llm_config.hidden_size
    return encoder, SoundProjection(*widths, bias=sound.projection_bias)
