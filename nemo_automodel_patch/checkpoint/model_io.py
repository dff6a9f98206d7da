"""Moves weights between checkpoint files and a PyTorch model, one tensor or one shard at a time."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from ..errors import raise_faults
from . import layouts, plan, validate
from .folder import Checkpoint, StrPath, open_checkpoint
from .installed import layout_named
from .shard import TORCH_NAMES, Stored
from .state import weights_of
from .write import SHARD_BYTES, shard_name, write_index

_DTYPES = {stored: getattr(torch, name) for stored, name in TORCH_NAMES.items()}


def stored_shapes(folder: StrPath) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in a checkpoint, by its name in the composite model."""
    outputs = plan.outputs(open_checkpoint(folder).groups, layout_named("automodel"))
    return {output.name: output.shape for output in outputs if not output.aside}


@torch.no_grad()
def load_into(
    model: nn.Module, folder: StrPath, *, device: torch.device | str = "cpu", unused: tuple[str, ...] = ()
) -> None:
    """Loads a checkpoint of any layout into `model`, in the model's dtypes. Nothing is read unless all fits.

    Args:
        model: in the `automodel` layout. Whatever it has on the meta device is created on `device`.
        unused: prefixes of the model's names that it may lack although the checkpoint has them.
    """
    slots = weights_of(model.state_dict())
    for name, read in readers_for(slots, folder, unused).items():
        slot = slots[name]
        value = read(slot.dtype)
        if isinstance(slot, DTensor):
            mesh = slot.device_mesh  # every rank has read it all, so keeping its own shard needs no collective
            value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, slot.placements)
        elif slot.is_meta:
            value = value.to(device)
        # Not `slot.copy_`: the state dict of Transformer Engine's experts holds copies of their storage.
        path, _, leaf = name.rpartition(".")
        model.get_submodule(path).load_state_dict({leaf: value}, strict=False, assign=slot.is_meta)


def readers_for(
    slots: Mapping[str, Tensor], folder: StrPath | Checkpoint, unused: tuple[str, ...] = ()
) -> dict[str, Callable[[torch.dtype], Tensor]]:
    """For each of a model's tensors, a function that reads it in a dtype. Raises `CheckpointError` unless all fit."""
    checkpoint = folder if isinstance(folder, Checkpoint) else open_checkpoint(folder)
    layout = plan.detect(slots, layouts.AUTOMODELS)
    validate.check_unquantised_dtypes(checkpoint.groups)
    plan.check_values(checkpoint.groups, layout, lambda name: checkpoint.tensors[name].values())
    experts = max((len(slot) for name, slot in slots.items() if name.endswith(".experts.down_projs")), default=0)
    absent = [name for found in checkpoint.groups for name in plan.absent_parts(found, experts)]
    raise_faults(absent, "tensor", "missing")
    outputs = {
        output.name: output
        for output in plan.outputs(checkpoint.groups, layout)
        if output.name in slots or not (output.aside or output.name.startswith(unused))
    }
    faults = [f"missing: {name}" for name in slots if name not in outputs]
    for name, output in outputs.items():
        if name not in slots:
            faults.append(f"unexpected: {output.pieces[0].source}")
        elif slots[name].shape != output.shape:
            faults.append(f"wrong shape: {name} is stored as {list(output.shape)}, not {list(slots[name].shape)}")
    raise_faults(faults, "tensor", "on which the checkpoint and the model disagree")
    return {name: partial(_read, output, checkpoint.tensors) for name, output in outputs.items()}


def released_readers(checkpoint: Checkpoint) -> dict[str, Callable[[torch.dtype], Tensor]]:
    """For each tensor of a checkpoint in any layout, by its released name, a function that reads it in a dtype."""
    outputs = plan.outputs(checkpoint.groups, layouts.HF)
    return {output.name: partial(_read, output, checkpoint.tensors) for output in outputs}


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


def save_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, *, shard_bytes: int = SHARD_BYTES) -> None:
    """Writes `tensors` as safetensors shards with an index, into a `folder` that exists and holds no weights."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def write_shard() -> None:
        save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > shard_bytes:
            write_shard()
            size = 0
        # A slice would keep its whole stack of experts alive, and safetensors refuses tensors that share memory.
        held[name] = tensor.to("cpu", copy=tensor.untyped_storage().nbytes() > tensor.nbytes).contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    write_shard()

    files = [shard_name(number, len(shards)) for number in range(len(shards))]  # the count is known only now
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    write_index(folder, {name: file for file, names in zip(files, shards, strict=True) for name in names}, total)
