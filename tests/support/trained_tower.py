"""Trained vision transformers from the hub in RADIO's place, with healthy ways to round them and faults to plant.

Random weights round evenly. Trained ones have a few outlier tokens, on which rounding acts tens of times as hard.
"""

import contextlib
import functools
import math
from unittest import mock

import torch
import torch.nn.functional as F
from einops import rearrange
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import nn

from nemo_automodel_patch.model import tower
from nemo_automodel_patch.model.config import NemotronHOmniConfig
from nemo_automodel_patch.model.encoder import VisionProjector

SMALL, VIT, DINO = "facebook/dinov2-small", "google/vit-base-patch16-224", "facebook/dinov2-base"
PREFIX = "vision_model.radio_model.model."
LAYERS, HEAD_WIDTH, PATCH, TABLE_SIDE, LEADING_TOKENS = 12, 64, 16, 16, 10
LAST_BIAS = f"{PREFIX}blocks.{LAYERS - 1}.mlp.fc2.bias"
_BLOCK = {  # RADIO's name: ViT's, DINOv2's, and the layer scale that follows it in DINOv2
    "norm1": ("layernorm_before", "norm1", None),
    "attn.proj": ("attention.output.dense", "attention.output.dense", "layer_scale1"),
    "norm2": ("layernorm_after", "norm2", None),
    "mlp.fc1": ("intermediate.dense", "mlp.fc1", None),
    "mlp.fc2": ("output.dense", "mlp.fc2", "layer_scale2"),
}


def download(repository):
    """The path of the repository's weights. Where there is no network, they must be in the hub's cache already."""
    with contextlib.suppress(LocalEntryNotFoundError):
        return hf_hub_download(repository, "model.safetensors", local_files_only=True)
    with mock.patch.object(constants, "HF_HUB_OFFLINE", False):  # the tests switch the hub off for all else
        return hf_hub_download(repository, "model.safetensors")


@functools.cache
def tensors(repository):
    """The repository's twelve blocks and its embeddings in bfloat16, under the released checkpoints' names."""
    stored = load_file(download(repository))
    stored = {name.removeprefix("vit."): tensor for name, tensor in stored.items()}
    found = _embeddings(stored)
    for number in range(LAYERS):
        theirs, ours = f"encoder.layer.{number}.", f"blocks.{number}."
        for leaf in ("weight", "bias"):
            parts = [stored[f"{theirs}attention.attention.{part}.{leaf}"] for part in ("query", "key", "value")]
            found[f"{ours}attn.qkv.{leaf}"] = torch.cat(parts)
            for name, (in_vit, in_dino, scale) in _BLOCK.items():
                tensor = stored[f"{theirs}{in_vit if repository == VIT else in_dino}.{leaf}"]
                if scale and repository != VIT:  # RADIO has no layer scales, so they go into the weights
                    tensor = torch.einsum("o,o...->o...", stored[f"{theirs}{scale}.lambda1"], tensor)
                found[f"{ours}{name}.{leaf}"] = tensor
    return {PREFIX + name: tensor.bfloat16().contiguous() for name, tensor in found.items()}


def _embeddings(stored):
    """RADIO's patches have 16 pixels and no bias, and ten tokens lead each picture."""
    kernel, bias = (stored[f"embeddings.patch_embeddings.projection.{leaf}"] for leaf in ("weight", "bias"))
    kernel = F.interpolate(kernel, size=PATCH, mode="bilinear") * (kernel.shape[-1] / PATCH) ** 2
    first, table = stored["embeddings.position_embeddings"][0].tensor_split([1])
    table = rearrange(table, "(h w) c -> 1 c h w", h=math.isqrt(len(table)))
    table = F.interpolate(table, size=TABLE_SIDE, mode="bicubic")
    return {
        "patch_generator.embedder.weight": kernel.flatten(1),
        "patch_generator.pos_embed": rearrange(table, "1 c h w -> 1 (h w) c") + bias,
        "patch_generator.cls_token.token": (stored["embeddings.cls_token"][0] + first).repeat(LEADING_TOKENS, 1),
    }


def sizes(repository):
    """The fields of a `vision_config` for that tower."""
    width = len(tensors(repository)[LAST_BIAS])
    depth = {"num_hidden_layers": LAYERS, "num_attention_heads": width // HEAD_WIDTH}
    return depth | {"hidden_size": width, "max_img_size": TABLE_SIDE * PATCH, "patch_size": PATCH}


class Encoder(nn.Module):
    """The composite's tower with trained weights, and its projector with random ones, in bfloat16."""

    def __init__(self, repository, *, final_norm=False):
        super().__init__()
        vision = sizes(repository)
        widths = {"vit_hidden_size": vision["hidden_size"], "projector_hidden_size": 1024}
        config = NemotronHOmniConfig(
            vision_config=vision, llm_config={"hidden_size": 256}, vision_final_layernorm=final_norm, **widths
        )
        with torch.device("meta"):
            self.vision_model = tower.RadioTower(config.vision_config)
        self.load_state_dict(tensors(repository), assign=True)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.vision_projector = VisionProjector(config).bfloat16()

    @torch.no_grad()
    def forward(self, pixels):
        """Maps normalised pixels, [1, 3, height, width], to float32 features, [tokens, width]."""
        return self.vision_projector(self.vision_model(pixels), self.vision_model.grids(pixels)).float()

    def features(self, pixels, changes=None):
        """The features with other tensors in the place of some."""
        return torch.func.functional_call(self, changes or {}, (pixels,))

    def in_float32(self, pixels):
        return self.features(pixels.float(), {name: tensor.float() for name, tensor in self.state_dict().items()})

    def with_eager_attention(self, pixels):
        """As timm attends before AutoModel's loader switches it: the scores and their softmax are rounded."""

        def attend(q, k, v, _):
            scores = torch.einsum("qhd,khd->hqk", q * HEAD_WIDTH**-0.5, k)
            return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

        with mock.patch.object(tower, "attend_within", attend):
            return self(pixels)

    def on_four_ranks(self, pixels):
        def in_shares(layer, inputs, _):
            return linear_on_four_ranks(inputs[0], layer.weight, layer.bias)

        with contextlib.ExitStack() as hooks:
            for name, layer in self.named_modules():
                if name.endswith(("attn.proj", "mlp.fc2")):
                    hooks.enter_context(layer.register_forward_hook(in_shares))
            return self(pixels)


def linear_on_four_ranks(inputs, weight, bias):
    """As tensor parallelism rounds a block's two outputs: each rank's share, and then their sum."""
    return sum(map(F.linear, inputs.chunk(4, -1), weight.chunk(4, -1)), bias)


def in_fp8(weights):
    """The matrices of the tower's blocks, rounded to float8 with one scale each."""
    rounded = {}
    for name, matrix in weights.items():
        if name.startswith(f"{PREFIX}blocks.") and matrix.dim() == 2:
            scale = matrix.float().abs().max() / torch.finfo(torch.float8_e4m3fn).max
            rounded[name] = ((matrix.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(matrix.dtype)
    return rounded


def without_last_bias(weights):
    return {LAST_BIAS: torch.zeros_like(weights[LAST_BIAS])}


if __name__ == "__main__":  # for a run that will have no network
    download(SMALL)
