"""Small towers of each kind that AutoModel loads, as its loader leaves them, with no weight at a plain value."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from nemo_automodel_patch.integrations.automodel import fast_tower

KINDS = ["timm", "transformers", "dinov2"]
SIZES = [(64, 64), (32, 96), (32, 96), (96, 64)]


def tower_of(kind, layers=2):
    """A tower of one of `KINDS`. "dinov2" is transformers' RADIO on DINOv2's layers, as in Super 3.5's own code."""
    from nemo_automodel_patch.tools.doctor import toy

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2}
    if kind == "timm":
        from nemo_automodel_patch.tools.doctor.timm_tower import TimmTower

        tower = TimmTower(TimmTower.config_class(**sizes, max_img_size=128))
    else:
        radio = pytest.importorskip("transformers.models.radio")
        tower = radio.RadioModel(radio.RadioConfig(**sizes, max_img_size=128))
        tower.make_preprocessor_external()
    if kind == "dinov2":
        from transformers import Dinov2Config, Dinov2Model

        tower.encoder = Dinov2Model(Dinov2Config(**sizes)).encoder
    with torch.no_grad():
        for weight in tower.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    return toy.as_loaded(tower).eval()


class _Trained(torch.nn.Module):
    def __init__(self, dino):
        super().__init__()
        self.input_conditioner = torch.nn.Identity()
        self.config, self.embeddings, self.encoder = dino.config, dino.embeddings, dino.encoder

    def forward(self, pixels):
        return SimpleNamespace(features=self.encoder(self.embeddings(pixels)).last_hidden_state[:, 1:])


def trained_tower(**options):
    """Meta's DINOv2-small, laid out as transformers' RADIO is. `options` go to `from_pretrained`."""
    from transformers import Dinov2Model

    try:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False):  # collecting the vLLM tests sets it
            dino = Dinov2Model.from_pretrained("facebook/dinov2-small", **options)
    except OSError as error:
        pytest.skip(f"facebook/dinov2-small cannot be fetched: {error}")
    return _Trained(dino).eval().requires_grad_(False)


def fused_calls(tower):
    """How often `tower` calls PyTorch's fused attention for one image."""
    functional = torch.nn.functional
    with mock.patch.object(
        functional, "scaled_dot_product_attention", wraps=functional.scaled_dot_product_attention
    ) as fused:
        tower(torch.zeros(1, 3, 32, 32).to(next(tower.parameters())))
    return fused.call_count


@contextmanager
def attention_calls():
    """A list that gets the lengths of the sequences in each of the fast tower's calls for attention."""
    calls, attend = [], fast_tower.attend_within

    def counting(q, k, v, sequences, **options):
        calls.append(sequences.lengths)
        return attend(q, k, v, sequences, **options)

    with mock.patch.object(fast_tower, "attend_within", counting):
        yield calls
