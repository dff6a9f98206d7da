"""Conversion of tensors in memory."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import plan, validate
from .installed import layout_named
from .layouts import Layout

if TYPE_CHECKING:
    from torch import Tensor

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


def convert_state_dict(
    state_dict: "Mapping[str, Tensor]", to: str, *, like: Iterable[str] = ()
) -> "tuple[dict[str, Tensor], dict[str, Tensor]]":
    """Converts a whole or partial state dict of any layout. Results share memory with it where they can.

    Args:
        to: "hf", "prime", "automodel" (with the legacy tower) or "automodel:TOWER".
        like: HF names whose spelling to follow, for the few tensors that have two.

    Returns:
        The tensors that the layout has a place for, and the others under their HF names.
        Converting `placed | set_aside` back gives the original.
    """
    target, groups = layout_named(to), plan.group(state_dict)
    validate.check_shapes(groups, {})
    return rearrange(state_dict, groups, target, plan.spellings(like) + plan.spellings(state_dict))


def rearrange(
    tensors: "Mapping[str, Tensor]", groups: list[plan.Group], target: Layout, like: Iterable[str] = ()
) -> "tuple[dict[str, Tensor], dict[str, Tensor]]":
    plan.check_values(groups, target, lambda name: gathered(tensors[name]).flatten().tolist())
    placed: dict[str, Tensor] = {}
    aside: dict[str, Tensor] = {}
    for output in plan.plan(groups, target, like):
        (aside if output.aside else placed)[output.name] = assemble(output, tensors)
    return placed, aside


def assemble(output: plan.Output, tensors: "Mapping[str, Tensor]") -> "Tensor":
    """A tensor that is only renamed is returned as it is; any other is contiguous."""
    import torch  # not at the top: converting files does without its half gigabyte

    first = output.pieces[0]
    if len(output.pieces) == 1 and first == plan.Piece(first.source) and tensors[first.source].shape == output.shape:
        return tensors[first.source].clone() if output.repeat else tensors[first.source]  # files cannot share memory
    parts = [tensors[p.source] if p.rows is None else tensors[p.source][p.rows] for p in output.pieces]
    parts = [part.T if piece.flip else part for part, piece in zip(parts, output.pieces, strict=True)]
    if parts[0].dim() < len(output.shape):
        return torch.stack(parts).contiguous()
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def gathered(tensor: Any) -> "Tensor":
    """The whole of a DTensor, which every rank must ask for in the same order. Offloaded shards go to their device."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "full_tensor") else tensor


def unwrapped(name: str) -> str:
    """A name without what activation checkpointing, compilation and DDP add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix("module.")


def weights_of(state_dict: Mapping[str, Any]) -> "dict[str, Tensor]":
    """Without wrappers' names and Transformer Engine's `_extra_state`, which is not a weight."""
    return {unwrapped(name): value for name, value in state_dict.items() if not name.endswith("_extra_state")}
