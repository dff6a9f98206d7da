"""Converts tensors in memory: a state dict at once, or a model's weights as a stream for a refit."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError, raise_faults
from . import plan, validate
from .catalogue import is_lora, stays_float32
from .folder import spellings_in
from .installed import layout_named
from .layouts import HF, Layout

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")
_EXPERT_LORAS = {"gate_and_up_projs": "lora_gate_and_up", "down_projs": "lora_down"}


def convert_state_dict(
    state_dict: "Mapping[str, Tensor]", to: str, *, like: Iterable[str] = ()
) -> "tuple[dict[str, Tensor], dict[str, Tensor]]":
    """Converts a state dict to another layout. The results share memory with it where they can.

    Args:
        state_dict: all or part of a model's tensors. Their layout is detected.
        to: "hf", "prime", "automodel" (with the legacy tower) or "automodel:TOWER".
        like: HF names whose spelling to follow, for the few tensors that have two.

    Returns:
        `(placed, set_aside)`: the tensors that the layout has a place for, and the others under their HF names.
        Converting `placed | set_aside` back gives the original.

    Raises:
        CheckpointError: a tensor is unknown, quantised or misshapen, or an expert or one of q, k and v is missing.
        ValueError: `to` is unknown.
    """
    target, groups = layout_named(to), plan.group(state_dict)
    validate.check_shapes(groups, {})
    return rearrange(state_dict, groups, target, plan.servable(like) + plan.servable(state_dict))


def rearrange(
    tensors: "Mapping[str, Tensor]", groups: list[plan.Group], target: Layout, like: Iterable[str] = ()
) -> "tuple[dict[str, Tensor], dict[str, Tensor]]":
    """Converts grouped tensors without checking their shapes, and returns the placed and the set-aside ones."""
    plan.check_values(groups, target, lambda name: gathered(tensors[name]).flatten().tolist())
    placed: dict[str, Tensor] = {}
    aside: dict[str, Tensor] = {}
    for output in plan.outputs(groups, target, like):
        (aside if output.aside else placed)[output.name] = _build(output, tensors)
    return placed, aside


def _build(output: plan.Output, tensors: "Mapping[str, Tensor]") -> "Tensor":
    """Builds one planned tensor. One that is only renamed is returned as it is; any other is contiguous."""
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
    """Returns the whole of a DTensor, or any other tensor as it is. Every rank must call this in the same order."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "full_tensor") else tensor


def unwrapped(name: str) -> str:
    """Returns a parameter's name without what activation checkpointing, compilation and DDP add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix("module.")


def weights_of(state_dict: Mapping[str, Any]) -> "dict[str, Tensor]":
    """Returns a state dict's tensors by unwrapped name, without Transformer Engine's `_extra_state`."""
    return {unwrapped(name): value for name, value in state_dict.items() if not name.endswith("_extra_state")}


def refit_stream(
    source: "nn.Module | Mapping[str, Tensor]", *, dtype: "dtype | None" = None, like: Iterable[str] | None = None
) -> "Iterator[tuple[str, Tensor]]":
    """Returns an iterator of `(HF name, contiguous tensor)` over a model's weights, for a generator to load.

    Tensors outside the language model's layers come first, then layer by layer. One stored tensor is gathered at a
    time, so with a sharded model every rank must read the stream to its end. A tensor may share the model's memory.

    Args:
        source: a model, whose LoRAs are merged into the weights; or a whole or partial state dict of any layout.
        dtype: casts floating-point tensors, except the router's bias and Mamba's `A_log`, `D` and `dt_bias`.
        like: HF names whose spelling to follow. A model follows the local checkpoint that it came from.

    Raises:
        CheckpointError: at the call, before any tensor is sent, if one is unknown, quantised or cannot be merged.
    """
    if isinstance(source, Mapping):
        tensors, loras = weights_of(source), {}
    else:
        tensors = weights_of(source.state_dict())
        loras = _take_loras(source, tensors)
        if like is None:
            like = spellings_in(getattr(getattr(source, "config", None), "name_or_path", None))
    groups = plan.group(tensors)
    validate.check_unquantised_dtypes(groups)
    plan.check_values(groups, HF, lambda name: gathered(tensors[name]).flatten().tolist())
    names = plan.servable(like or ()) + plan.servable(tensors)
    return _stream([(found, plan.outputs([found], HF, names)) for found in groups], tensors, loras, dtype)


def _stream(
    steps: list[tuple[plan.Group, list[plan.Output]]],
    tensors: "Mapping[str, Tensor]",
    loras: "Mapping[str, tuple[Tensor, Tensor, float]]",
    dtype: "dtype | None",
) -> "Iterator[tuple[str, Tensor]]":
    for found, outputs in steps:
        whole = {name: _merged(tensors[name], loras.get(name)) for name in found.names.values()}
        for output in outputs:
            tensor = _build(output, whole)
            if dtype is not None and tensor.is_floating_point() and not stays_float32(output.name):
                tensor = tensor.to(dtype)
            yield output.name, tensor.contiguous()
        del whole, tensor  # or two stacks of experts would be alive during the next gather


def _merged(weight: "Tensor", lora: "tuple[Tensor, Tensor, float] | None") -> "Tensor":
    weight = gathered(weight.detach())
    if lora is None:
        return weight
    left, right = (gathered(factor.detach()).to(weight) for factor in lora[:2])
    return (weight.baddbmm if weight.dim() == 3 else weight.addmm)(left, right, alpha=lora[2])


def _take_loras(model: "nn.Module", tensors: "dict[str, Tensor]") -> "dict[str, tuple[Tensor, Tensor, float]]":
    """Moves AutoModel's LoRAs out of `tensors`. Each is (left, right, scale): the weight gains scale · left @ right."""
    modules: dict[str, Any] = {}
    for name, module in model.named_modules():  # a wrapper and its module share a name, and the module comes last
        modules[unwrapped(name)] = module
    loras = {}
    for name in list(tensors):
        path, _, leaf = name.rpartition(".")
        if leaf in _EXPERT_LORAS:
            left, right = (f"{path}.{_EXPERT_LORAS[leaf]}_{side}" for side in "AB")
        else:
            left, right = f"{path}.lora_B.{leaf}", f"{path}.lora_A.{leaf}"
        if left in tensors and right in tensors:
            if not isinstance(scale := getattr(modules[path], "scale", None), int | float):
                raise CheckpointError(f"{path} has a LoRA but no `scale`, so it cannot be merged")
            loras[name] = (tensors.pop(left), tensors.pop(right), float(scale))
    remedy = "merge the adapter into the model first."
    raise_faults(
        [name for name in tensors if is_lora(name)], "adapter tensor", "of a kind other than plain LoRA", remedy
    )
    return loras
