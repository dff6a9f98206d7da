"""The steps in a model's forward that give every rank the same set of gradients, as FSDP's reduce-scatter needs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import settings
from .opt_in import CHAINS, DECLINED_MARK, MODEL_MARK, ROOT_MARK, Root, frozen, is_unit, parts, require_wrapping

KINDS = ("image", "tubelet", "clip")


def root_of(model: nn.Module) -> Root | None:
    """Returns the model's `Root`, if it is sharded. Raises on all ranks if an encoder would train unsynchronised."""
    root = getattr(model, ROOT_MARK, None)
    if not torch.is_grad_enabled() or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return root
    opted_in = MODEL_MARK in vars(model) and (vars(model)[MODEL_MARK] or settings.fsdp_vision())
    if root is None and opted_in and any(map(is_unit, [model, *parts(model).values()])):
        require_wrapping()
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
    """Within the block, casts the replicated encoders to the dtype and device that FSDP computes with."""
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
    """Returns `embeds`, linked to the trainable encoders so that each parameter has a gradient on all ranks or none."""
    trainable = [
        (parameter, _kinds(part_name, name))
        for part_name, part in parts(model).items()
        for name, parameter in part.named_parameters()
        if parameter.requires_grad
    ]
    if not trainable or not torch.is_grad_enabled():
        return embeds
    parameters, kinds = zip(*trainable, strict=True)
    return _ZeroGradients.apply(embeds, root, used, kinds, *parameters)


def _kinds(part: str, parameter: str) -> set[str]:
    """Returns the kinds of media whose gradient reaches a parameter."""
    if part in CHAINS["sound"]:
        return {"clip"}
    if "video_embedder" in parameter or "video_patch_projection" in parameter:
        return {"tubelet"}
    if ".embedder." in parameter or ".patch_projection." in parameter:
        return {"image"}
    return {"image", "tubelet"}


class _ZeroGradients(torch.autograd.Function):
    """Adds a zero gradient to each parameter that some rank used, and leaves the rest None, as one process would.

    A dummy image would cost a pass through the tower, disturb the sound encoder's batch statistics, and turn a step
    with no image anywhere into one on which AdamW moves the weights.
    """

    @staticmethod
    def forward(ctx: Any, embeds: Tensor, root: Root, used: Collection[str], kinds: Any, *weights: Tensor) -> Tensor:
        ctx.root, ctx.used, ctx.kinds, ctx.weights = root, used, kinds, weights
        return embeds.clone()  # a view could not be changed in place by what follows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ranks = torch.tensor([kind in ctx.used for kind in KINDS], dtype=torch.int32, device=gradient.device)
        for group in ctx.root.mesh.get_all_groups():
            torch.distributed.all_reduce(ranks, group=group)
        anywhere = {kind for kind, count in zip(KINDS, ranks.tolist(), strict=True) if count}
        due = [weight if kinds & anywhere else None for weight, kinds in zip(ctx.weights, ctx.kinds, strict=True)]
        ctx.root.expect_gradients([weight for weight in due if weight is not None])
        zeros = [None if weight is None else weight.new_zeros(()).expand(weight.shape) for weight in due]
        return gradient, None, None, None, *zeros
