"""The model's side of FSDP with uneven media: marks for the wrapping to find, and what `forward` owes it.

An opted-in encoder is never an FSDP unit, so calling it or not issues no collective. A frozen one is replicated.
A trainable one belongs to the root unit, whose one reduce-scatter needs the same gradients present on every rank.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# For each modality, the model's attributes that encode it, in the order in which they run.
CHAINS = {"vision": ("vision_model", "vision_projector"), "sound": ("sound_encoder", "sound_projection")}
METHODS = ("images", "videos", "sound")

# Marks are plain attributes so that they survive copying, pickling and FSDP's change of class.
MODEL_MARK = "_omni_model_opted_in"
PART_MARK = "_omni_part_opted_in"  # on every module of an encoder: `fully_shard` is not told whose part it gets
DECLINED_MARK = "_omni_left_to_root"
ROOT_MARK = "_omni_root"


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
    """Lets the ranks of one Nemotron Omni model hold any number of images. Call it before the model is sharded."""
    if "vision_model" not in parts(model) or not hasattr(model, "img_context_token_id"):
        raise TypeError(f"enable_fsdp_vision takes a Nemotron Omni model, not {type(model).__name__}")
    if not hasattr(model, ROOT_MARK) and any(hasattr(module, "unshard") for module in model.modules()):
        raise RuntimeError("enable_fsdp_vision must be called before the model is sharded")
    register(model, opted_in=True)


def parts(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: getattr(model, name, None) for chain in CHAINS.values() for name in chain}
    return {name: part for name, part in found.items() if isinstance(part, nn.Module)}


def frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def root_of(model: nn.Module) -> Root | None:
    """Raises where training would go on with gradients that no rank shares. Every rank decides alike."""
    root = getattr(model, ROOT_MARK, None)
    if not torch.is_grad_enabled() or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return root
    for name, part in parts(model).items():
        if root is not None and name in root.replicated and not frozen(part):
            raise RuntimeError(
                f"`{name}` was frozen when the model was sharded, so each rank holds its own copy, which must not "
                "train. Unfreeze it before sharding."
            )
        if root is None and not frozen(part) and any(DECLINED_MARK in vars(module) for module in part.modules()):
            raise RuntimeError(
                f"`{name}` was left to the model's root FSDP unit, and there is none. Call `fully_shard` on the whole "
                "model too (in AutoModel, `wrap_outer_model: true`)."
            )
    return root


@contextmanager
def as_if_gathered(model: nn.Module, root: Root | None, device: torch.device) -> Iterator[None]:
    """Gives the replicas the dtype and device that FSDP would compute with, and leaves what is stored as it is."""
    stored = []
    try:
        for name in root.replicated if root else ():
            for parameter in getattr(model, name).parameters():
                stored.append((parameter, parameter.data))
                parameter.data = parameter.data.to(device, root and root.compute_dtype)
        yield
    finally:
        for parameter, data in stored:
            parameter.data = data


def share_gradients(model: nn.Module, root: Root, embeds: Tensor, used: Collection[str]) -> Tensor:
    """`embeds`, tied to the trainable encoders so that a parameter has a gradient on every rank or on none."""
    trainable = [
        (parameter, _methods(part_name, name))
        for part_name, part in parts(model).items()
        for name, parameter in part.named_parameters()
        if parameter.requires_grad
    ]
    if not trainable or not torch.is_grad_enabled():
        return embeds
    parameters, methods = zip(*trainable, strict=True)
    return _ZeroGradients.apply(embeds, root, used, methods, *parameters)


def _methods(part: str, parameter: str) -> set[str]:
    """The encoder methods that reach a parameter."""
    if part in CHAINS["sound"]:
        return {"sound"}
    if "video_embedder" in parameter or "video_patch_projection" in parameter:
        return {"videos"}
    if ".embedder." in parameter or ".patch_projection." in parameter:
        return {"images"}
    return {"images", "videos"}


class _ZeroGradients(torch.autograd.Function):
    """Adds a zero gradient to each parameter that some rank used, and leaves the rest None, as one process would.

    A dummy image would cost a pass through the tower, disturb the sound encoder's batch statistics, and turn a step
    with no image anywhere into one on which AdamW moves the weights.
    """

    @staticmethod
    def forward(ctx: Any, embeds: Tensor, root: Root, used: Collection[str], methods: Any, *weights: Tensor) -> Tensor:
        ctx.root, ctx.used, ctx.methods, ctx.weights = root, used, methods, weights
        return embeds.clone()  # a view could not be changed in place by what follows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ranks = torch.tensor([method in ctx.used for method in METHODS], dtype=torch.int32, device=gradient.device)
        for group in ctx.root.mesh.get_all_groups():
            torch.distributed.all_reduce(ranks, group=group)
        anywhere = {method for method, count in zip(METHODS, ranks.tolist(), strict=True) if count}
        due = [weight if methods & anywhere else None for weight, methods in zip(ctx.weights, ctx.methods, strict=True)]
        ctx.root.expect_gradients([weight for weight in due if weight is not None])
        zeros = [None if weight is None else weight.new_zeros(()).expand(weight.shape) for weight in due]
        return gradient, None, None, None, *zeros
