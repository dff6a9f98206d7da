"""Translates the composite's state dict to and from HF names, for AutoModel's checkpointer and NeMo-RL's refits.

NeMo-RL looks for a module of this name beside the model's.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from nemo_automodel.components.checkpoint import state_dict_adapter as upstream
from nemo_automodel.components.moe import state_dict_utils
from nemo_automodel.components.moe.state_dict_mixin import MoESplitExpertsStateDictMixin
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils.weak import WeakIdKeyDictionary

from ..checkpoint import layouts, plan
from ..checkpoint.catalogue import is_lora, stays_float32
from ..checkpoint.folder import spellings_in
from ..checkpoint.layouts import HF, Form
from ..checkpoint.state import rearrange, unwrapped, weights_of
from ..errors import raise_faults

_ORIGINS = WeakIdKeyDictionary()  # view -> (its stack, its expert, how many views there are)


# The mixin is only a marker here: AutoModel lists experts in a LoRA's config for adapters that have it.
class NemotronHOmniStateDictAdapter(upstream.StateDictAdapter, MoESplitExpertsStateDictMixin):
    """Converts by the layout tables, and spells HF names as the model's checkpoint does. It does not keep the model."""

    supports_low_memory_dcp_load = True  # the checkpointer reads straight into the model's storage
    _is_gated_moe = False
    _expert_path_segment = "mixer.experts"

    def __init__(self, model: nn.Module) -> None:
        weights = weights_of(model.state_dict())
        self._variant = layouts.AUTOMODELS.index(plan.detect(weights, layouts.AUTOMODELS))
        self._experts = max((len(w) for name, w in weights.items() if name.endswith(".gate.weight")), default=0)
        self._like = spellings_in(getattr(getattr(model, "config", None), "name_or_path", None))

    def to_hf(self, state_dict: dict[str, Any], exclude_key_regex: str | None = None, **options: Any) -> dict[str, Any]:
        """Returns the state dict under HF names. Each rank gets its own sharded experts, as views of the model."""
        return {
            key: converted
            for name, value in state_dict.items()
            for key, converted in self.convert_single_tensor_to_hf(
                name, value, exclude_key_regex=exclude_key_regex, **options
            )
        }

    def convert_single_tensor_to_hf(self, fqn: str, tensor: Any, **options: Any) -> list[tuple[str, Any]]:
        name, exclude = unwrapped(fqn), options.get("exclude_key_regex")
        if exclude and re.match(exclude, name):
            return []
        if name.endswith("_extra_state"):
            return [(name, tensor)]
        (found,) = plan.group({name: tensor}, self._layout)
        outputs = plan.outputs([found], HF, self._like)
        if found.form is Form.TRANSPOSED and (isinstance(tensor, DTensor) or options.get("for_checkpoint_load")):
            pairs = [(outputs[expert].name, view) for expert, view in _expert_views(tensor).items()]
        else:
            pairs = list(rearrange({name: tensor}, [found], HF, self._like)[0].items())
        return [(key, value) for key, value in pairs if not (exclude and re.match(exclude, key))]

    def from_hf(
        self, hf_state_dict: dict[str, Any], device_mesh: DeviceMesh | None = None, **options: Any
    ) -> dict[str, Any]:
        """Returns the tensors that the model has, under its names. It empties `hf_state_dict` to free memory early."""
        extra = {name: hf_state_dict.pop(name) for name in list(hf_state_dict) if name.endswith("_extra_state")}
        converted = {}
        for found in plan.group(hf_state_dict):
            tensors = {name: hf_state_dict.pop(name) for name in found.stored}
            place = self._layout.place(found.pattern)
            if place and found.form is Form.EXPERTS and place.form is Form.TRANSPOSED:
                converted[place.name] = self._stack(found, tensors, device_mesh)
            else:
                converted |= rearrange(tensors, [found], self._layout)[0]
        return converted | extra

    def get_hf_state_dict_keys(self, state_dict: dict[str, Any]) -> list[str]:
        """Returns the HF names of all ranks' tensors, without touching any values."""
        return [
            output.name for output in plan.outputs(plan.group(weights_of(state_dict), self._layout), HF, self._like)
        ]

    def forced_hf_dtype_mapping(self, state_dict: Mapping[str, Any]) -> dict[str, str]:
        return {name: "F32" for name in state_dict if stays_float32(name)}

    def map_peft_target_module_to_hf(self, name: str, **options: Any) -> str:
        key = self._layout.parse(re.sub(r"(?<=\.experts\.)\d+\.\w+$", "down_projs", name))
        if key:  # one expert's projection: only the path up to the layer changes
            return key.pattern.partition(".experts.")[0] + name[name.index(".experts.") :]
        key = self._layout.parse(f"{name}.weight")
        return key.pattern.removesuffix(".weight") if key else name

    @property
    def _layout(self) -> layouts.Layout:
        return layouts.AUTOMODELS[self._variant]

    def _stack(self, found: plan.Group, tensors: dict[str, Tensor], mesh: DeviceMesh | None) -> Tensor:
        """Stacks this rank's experts as [experts, in, out], sharded over `mesh` if there is one."""
        if (stack := _stack_behind(list(tensors.values()))) is not None:
            return stack
        if mesh is None or is_lora(found.pattern):  # AutoModel shards a LoRA itself, from the whole
            start, stop, mesh = 0, self._experts, None
        else:
            start, stop = state_dict_utils.get_expert_range_for_rank_from_mesh(mesh, self._experts)
        template = found.pattern.replace("*", "{}")
        raise_faults([template.format(n) for n in range(start, stop) if n not in found.names], "tensor", "missing")
        raise_faults(
            [name for n, name in found.names.items() if (n or 0) >= self._experts], "tensor", "past the last expert"
        )
        parts = [tensors[found.names[expert]] for expert in range(start, stop)]
        local = torch.stack([(part.to_local() if isinstance(part, DTensor) else part).T for part in parts])
        if mesh is not None and "ep_shard" in (mesh.mesh_dim_names or ()) and not isinstance(parts[0], DTensor):
            local = local.chunk(mesh["ep_shard"].size(), dim=1)[mesh["ep_shard"].get_local_rank()].contiguous()
        return state_dict_utils.create_dtensor_from_local(local, mesh, None if mesh is None else mesh.get_rank())


def _expert_views(stack: Tensor) -> dict[int, Tensor]:
    """Returns an [out, in] view of each expert that this rank holds. One that FSDP shards further is a DTensor."""
    views = _local_views(stack) if isinstance(stack, DTensor) else dict(enumerate(stack.detach().transpose(1, 2)))
    for position, view in enumerate(views.values()):
        _ORIGINS[view] = (stack, position, len(views))
    return views


def _stack_behind(views: Sequence[Tensor]) -> Tensor | None:
    """Returns the stack if `views` are all its `_expert_views` in order: loading into them has already filled it."""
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
