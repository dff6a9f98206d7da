"""Fills a model from a checkpoint of any layout, one tensor at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from . import layouts, plan, validate
from .folder import StrPath, open_checkpoint
from .installed import layout_named
from .problems import refuse
from .shard import Stored
from .state import weights_of

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def stored_shapes(folder: StrPath) -> dict[str, tuple[int, ...]]:
    """What a checkpoint holds for the installed AutoModel with the legacy tower, from its headers alone."""
    outputs = plan.plan(open_checkpoint(folder).groups, layout_named("automodel"))
    return {output.name: output.shape for output in outputs if not output.aside}


@torch.no_grad()
def load_into(
    model: nn.Module, folder: StrPath, *, device: torch.device | str = "cpu", unused: tuple[str, ...] = ()
) -> None:
    """Casts each tensor to the dtype that the model has for it. Nothing is read unless everything fits.

    Args:
        model: in the `automodel` layout. Whatever it has on the meta device is created on `device`.
        unused: prefixes of the model's names that it may lack although the checkpoint has them.
    """
    checkpoint = open_checkpoint(folder)
    slots = weights_of(model.state_dict())
    layout = plan.detect(slots, layouts.AUTOMODELS)
    validate.check_unquantised_dtypes(checkpoint.groups)
    plan.check_values(checkpoint.groups, layout, lambda name: checkpoint.tensors[name].values())
    experts = max((len(slot) for name, slot in slots.items() if name.endswith(".experts.down_projs")), default=0)
    absent = [name for found in checkpoint.groups for name in plan.absent_parts(found, experts)]
    refuse(absent, "tensor", "missing")
    outputs = {
        output.name: output
        for output in plan.plan(checkpoint.groups, layout)
        if output.name in slots or not (output.aside or output.name.startswith(unused))
    }
    faults = [f"missing: {name}" for name in slots if name not in outputs]
    for name, output in outputs.items():
        if name not in slots:
            faults.append(f"unexpected: {output.pieces[0].source}")
        elif slots[name].shape != output.shape:
            faults.append(f"wrong shape: {name} is stored as {list(output.shape)}, not {list(slots[name].shape)}")
    refuse(faults, "tensor", "on which the checkpoint and the model disagree")

    for name, output in outputs.items():
        slot = slots[name]
        value = _read(output, checkpoint.tensors, slot.dtype)
        if isinstance(slot, DTensor):
            mesh = slot.device_mesh  # every rank has read it all, so keeping its own shard needs no collective
            value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, slot.placements)
        elif slot.is_meta:
            value = value.to(device)
        # The owner's own loader, because a state dict need not be its storage: Transformer Engine's experts are not.
        path, _, leaf = name.rpartition(".")
        model.get_submodule(path).load_state_dict({leaf: value}, strict=False, assign=slot.is_meta)


def read_tensor(stored: Stored) -> Tensor:
    return _read(plan.Output("", stored.shape, [plan.Piece("")], False), {"": stored}, _DTYPES[stored.dtype])


def _read(output: plan.Output, tensors: Mapping[str, Stored], dtype: torch.dtype) -> Tensor:
    result = torch.empty(output.shape, dtype=dtype, device="cpu")
    for piece, share in zip(output.pieces, result.view(len(output.pieces), -1), strict=True):
        stored = tensors[piece.source].select(piece)
        direct = _DTYPES[stored.dtype] == dtype
        buffer = share if direct else torch.empty(len(share), dtype=_DTYPES[stored.dtype], device="cpu")
        (stored.read_transposed if piece.flip else stored.read_into)(buffer.view(torch.uint8).numpy())
        if not direct:
            share.copy_(buffer)
    return result
