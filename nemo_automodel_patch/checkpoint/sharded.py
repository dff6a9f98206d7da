"""A stack of experts, [experts, in, out], seen as the HF tensors that this rank holds. Nothing is copied or sent."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils.weak import WeakIdKeyDictionary

_ORIGINS = WeakIdKeyDictionary()  # view -> (its stack, its expert, how many views there are)


def expert_views(stack: Tensor) -> dict[int, Tensor]:
    """[out, in] views by expert. One that is itself sharded, by FSDP over expert parallelism, is a DTensor."""
    views = _local_views(stack) if isinstance(stack, DTensor) else dict(enumerate(stack.detach().transpose(1, 2)))
    for position, view in enumerate(views.values()):
        _ORIGINS[view] = (stack, position, len(views))
    return views


def stack_behind(views: Sequence[Tensor]) -> Tensor | None:
    """The stack whose views these are, all of them and in order. What was loaded into them is already in it."""
    origins = [_ORIGINS.get(view) for view in views]
    stack = origins[0] and origins[0][0]
    intact = all(o and o[0] is stack and o[1:] == (position, len(views)) for position, o in enumerate(origins))
    return stack if intact else None


def _local_views(stack: DTensor) -> dict[int, Tensor]:
    mesh, outputs = stack.device_mesh, stack.shape[2]
    _, (first, *_) = compute_local_shape_and_global_offset(stack.shape, mesh, stack.placements)
    views = dict(enumerate(stack.to_local().detach().transpose(1, 2), first))
    # Dimensions 1 and 2 of the stack are 1 and 0 of a view.
    inner = {i: Shard(2 - p.dim) for i, p in enumerate(stack.placements) if isinstance(p, Shard) and p.dim > 0}
    if not inner:
        return views
    if len(inner) < mesh.ndim:
        mesh = mesh[tuple(name for i, name in enumerate(mesh.mesh_dim_names or ()) if i in inner)]
    shape, placements = stack.shape[:0:-1], list(inner.values())
    return {
        expert: DTensor.from_local(view, mesh, placements, shape=shape, stride=(1, outputs))
        for expert, view in views.items()
    }
