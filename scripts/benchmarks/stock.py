"""Stock AutoModel as a recipe runs it. Its constructor alone is no baseline: the loader changes attention."""

from collections.abc import Sequence
from typing import Any

import torch
from nemo_automodel._transformers.infrastructure import apply_model_infrastructure
from torch import Tensor, nn

from tests.support.timm_tower import TimmTower


def loaded(model: nn.Module, device: str, **options: Any) -> Any:
    """Returns `model` after all that AutoModel's `from_pretrained` does to a built model on one device."""
    return apply_model_infrastructure(model, is_meta_device=False, device=torch.device(device), **options)


def loaded_tower(layers: int, device: str, dtype: torch.dtype) -> nn.Module:
    """RADIO on timm's blocks at the released width, with random weights, after the loader's steps."""
    model = nn.Module()
    model.vision_model = TimmTower(TimmTower.config_class(num_hidden_layers=layers)).to(dtype)
    return loaded(model, device).vision_model.eval()


def by_image(tower: nn.Module, images: Sequence[Tensor]) -> Tensor:
    """The features of all images, [patches, width], from a call for each, as AutoModel makes them."""
    return torch.cat([tower(image[None]).features[0] for image in images])
