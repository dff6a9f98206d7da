"""Marks a model and its media encoders, so that the patched `fully_shard` can recognise them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import settings
from ..activation.control import status
from ..errors import refusal, warn_once

# For each modality, the model's attributes that encode it, in the order in which they run.
CHAINS = {"vision": ("vision_model", "vision_projector"), "sound": ("sound_encoder", "sound_projection")}

# Marks are plain attributes so that they survive copying, pickling and FSDP's change of class.
MODEL_MARK = "_media_model_opted_in"
PART_MARK = "_media_part_opted_in"  # on every module of an encoder: `fully_shard` is not told whose part it gets
DECLINED_MARK = "_media_left_to_root"
ROOT_MARK = "_media_root"


@dataclass(frozen=True)
class Root:
    """What a model's forward must know about the FSDP root unit that holds it."""

    mesh: Any
    replicated: tuple[str, ...]  # attributes of the model
    compute_dtype: torch.dtype | None
    expect_gradients: Callable[[list[Tensor]], None]  # called in backward with the weights that will get a gradient


def register(model: nn.Module, *, opted_in: bool) -> None:
    """Marks a newly built model. Unless `opted_in`, the environment's setting decides when it is sharded."""
    setattr(model, MODEL_MARK, opted_in)
    for part in parts(model).values():
        for module in part.modules():
            setattr(module, PART_MARK, opted_in)


def enable_fsdp_vision(model: nn.Module) -> None:
    """Lets each FSDP rank of `model` hold any number of images, including none. Call it before sharding.

    The media encoders then get no FSDP units: a frozen one is replicated, and a trainable one joins the root unit.
    In report mode this does nothing.

    Args:
        model: a model that strict insertion protects, not yet sharded. It is marked in place.

    Raises:
        TypeError: it is not a model that strict insertion protects.
        RuntimeError: it is sharded already.
        UnsupportedUpstreamError: the patch of `fully_shard` could not be applied.
    """
    if settings.reporting():
        return
    if "vision_model" not in parts(model) or not hasattr(model, "img_context_token_id"):
        raise TypeError(f"enable_fsdp_vision takes a model with strict insertion, not {type(model).__name__}")
    if not hasattr(model, ROOT_MARK) and is_unit(model):
        raise RuntimeError("enable_fsdp_vision must be called before the model is sharded")
    require_wrapping()
    register(model, opted_in=True)


def parts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the model's media encoders and projectors, by attribute name."""
    found = {name: getattr(model, name, None) for chain in CHAINS.values() for name in chain}
    return {name: part for name, part in found.items() if isinstance(part, nn.Module)}


def frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def is_unit(module: nn.Module) -> bool:
    """True if `fully_shard` has been applied to the module or to one inside it."""
    return any(hasattr(each, "unshard") for each in module.modules())


def require_wrapping() -> None:
    """Raises unless `fully_shard` is patched. If the user switched that patch off, it only warns."""
    patch = status()["fsdp-vision"]
    if patch.state == "off":
        warn_once(f"FSDP hangs when this model's ranks hold different numbers of images, because {patch.detail}.")
    elif patch.state != "live" and "torch.distributed.fsdp" in sys.modules:
        raise refusal("this model under FSDP", f"fsdp-vision is {patch.state} ({patch.detail})")
