"""Marks the models that opt in, for the wrapping to find."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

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
    """How the FSDP unit above an opted-in model treats its encoders."""

    mesh: Any
    replicated: tuple[str, ...]  # attributes of the model
    compute_dtype: torch.dtype | None
    expect_gradients: Callable[[list[Tensor]], None]  # told, during backward, which gathered weights will get one


def register(model: nn.Module, *, opted_in: bool) -> None:
    """Marks a newly built model. One that has not opted in follows the setting when it is wrapped."""
    setattr(model, MODEL_MARK, opted_in)
    for part in parts(model).values():
        for module in part.modules():
            setattr(module, PART_MARK, opted_in)


def enable_fsdp_vision(model: nn.Module) -> None:
    """Lets the FSDP ranks of `model` hold any number of images, none included.

    Raises:
        TypeError: it is not a model that strict insertion protects.
        RuntimeError: it is sharded already.
    """
    if "vision_model" not in parts(model) or not hasattr(model, "img_context_token_id"):
        raise TypeError(f"enable_fsdp_vision takes a model with strict insertion, not {type(model).__name__}")
    if not hasattr(model, ROOT_MARK) and is_unit(model):
        raise RuntimeError("enable_fsdp_vision must be called before the model is sharded")
    require_wrapping()
    register(model, opted_in=True)


def parts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: getattr(model, name, None) for chain in CHAINS.values() for name in chain}
    return {name: part for name, part in found.items() if isinstance(part, nn.Module)}


def frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` has made a unit of the module, or of one within it."""
    return any(hasattr(each, "unshard") for each in module.modules())


def require_wrapping() -> None:
    """Stops an opted-in model from being sharded without our `fully_shard`, unless the user switched that off."""
    patch = status()["fsdp-vision"]
    if patch.state == "off":
        warn_once(f"FSDP hangs when this model's ranks hold different numbers of images, because {patch.detail}.")
    elif patch.state != "live" and "torch.distributed.fsdp" in sys.modules:
        raise refusal("this model under FSDP", f"fsdp-vision is {patch.state} ({patch.detail})")
