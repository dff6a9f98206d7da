"""Encodes the probe picture with a learner's vision encoder, sharded or not, and leaves the model unchanged.

FSDP takes the first unit that runs as the root, and prefetches in the order in which units ran. So the probe avoids
FSDP: each rank gathers copies of the weights, and runs the modules on those without FSDP's hooks.
"""

import importlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...families.family import Family
from ...fsdp.opt_in import CHAINS, frozen
from ...insertion.tower_state import CACHE
from ...media.image.settings import ImageSettings
from ...rollout.probe import Probe, gap, probe_pixels


def encode_probe(model: Any, family: Family, settings: ImageSettings, *, with_noise: bool) -> Probe:
    """Encodes the probe picture in bfloat16. Every rank must call this, because sharded weights are gathered."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")
    tower, projector = (getattr(model, name) for name in CHAINS["vision"])
    pixels = probe_pixels(settings)
    sizes = {"imgs_sizes": np.array([pixels.shape[2:]])} if settings.dynamic else {}

    def features(dtype: torch.dtype) -> Tensor:
        (media,) = family.items({"pixel_values": pixels.to(device, dtype)}, sizes)
        with _whole(tower, device, dtype):
            if own := getattr(model, "_encode", None):  # the composite's
                return own(media)[0].float().flatten(end_dim=-2).cpu()
            return family.encode(model, media, None)[0].float().flatten(end_dim=-2).cpu()

    trains = not (frozen(tower) and frozen(projector))
    with (
        torch.no_grad(),
        torch.random.fork_rng([device] * (device.type == "cuda")),
        _whole(tower, device, torch.bfloat16),
        _whole(projector, device, torch.bfloat16),
    ):
        found = features(torch.bfloat16)
        return Probe(found, gap(found, features(torch.float32)) if with_noise else 0.0, trains)


def as_loaded(tower: nn.Module) -> nn.Module:
    """Returns `tower` after the step of AutoModel's loader that switches timm's blocks to fused attention."""
    steps = importlib.import_module("nemo_automodel.components.utils.model_utils")
    if hasattr(steps, "enable_radio_vit_fused_attn"):  # before 0.5 the loader leaves the tower eager
        steps.enable_radio_vit_fused_attn(SimpleNamespace(vision_model=tower))
    return tower


@contextmanager
def _whole(part: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Within the block, gives `part` gathered weights in `dtype`, evaluation mode, no FSDP hooks and no cache."""
    before = [(module, dict(vars(module))) for module in part.modules()]
    try:
        for module, own in before:
            weights = {name: _gathered(weight, device, dtype) for name, weight in own["_parameters"].items()}
            vars(module).update(
                _parameters={
                    name: each if each is None else nn.Parameter(each, False) for name, each in weights.items()
                },
                _buffers={name: _gathered(buffer, device, None) for name, buffer in own["_buffers"].items()},
                _modules={name: child for name, child in own["_modules"].items() if name != CACHE},
                _forward_hooks=_local(own["_forward_hooks"]),
                _forward_pre_hooks=_local(own["_forward_pre_hooks"]),
                training=False,
            )
        yield
    finally:
        for module, own in before:
            vars(module).clear()
            vars(module).update(own)


def _gathered(tensor: Any, device: torch.device, dtype: torch.dtype | None) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _local(hooks: dict[int, Any]) -> OrderedDict[int, Any]:
    return OrderedDict(
        (key, hook)
        for key, hook in hooks.items()
        if not getattr(hook, "__module__", "").startswith("torch.distributed")
    )
