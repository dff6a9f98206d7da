"""Patches `fully_shard` so that an opted-in model's media encoders get no FSDP units of their own.

Every parallelizer of every AutoModel release, and a user's own loop, ends in `fully_shard`, so that is the one place
to act. A module without our marks goes through untouched.
"""

import functools
from itertools import takewhile
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import settings
from ..activation.edits import Edits, NotNeeded
from ..activation.wrapping import Call, wrap
from ..errors import refusal, warn_once
from .opt_in import CHAINS, DECLINED_MARK, MODEL_MARK, PART_MARK, ROOT_MARK, Root, frozen, is_unit, parts


def install(fsdp: ModuleType, edits: Edits) -> None:
    def fully_shard(call: Call) -> Any:
        given = call["module"] if isinstance(call["module"], list) else [call["module"]]
        inside = [each for top in given if isinstance(top, nn.Module) for each in top.modules()]
        models = [each for each in inside if MODEL_MARK in vars(each)]
        marks = [vars(each)[PART_MARK] for each in inside if PART_MARK in vars(each)]
        if not marks or any(ROOT_MARK in vars(each) for each in inside):
            return call()
        if not (any(marks) or settings.fsdp_vision()):
            trains = any(not frozen(part) for model in models for part in parts(model).values())
            if (trains or not models) and (call["mesh"] is None or call["mesh"].size() > 1):
                warn_once(
                    "This FSDP wrapping hangs or crashes when ranks hold different numbers of images or clips. "
                    f"Set {settings.FSDP_VISION}=1 to make it safe."
                )
            return call()
        if models:
            return _shard_root(call, given[0], models)
        for top in given:
            _decline(top, fsdp.FSDPModule)
        return call["module"]

    if not hasattr(fsdp, "fully_shard"):
        raise NotNeeded("this PyTorch has no fully_shard")
    # In report mode only the composite has marks, and stock has no such model.
    wrap(edits, fsdp, "fully_shard", fully_shard, "module mesh mp_policy", report=fully_shard)


def _decline(module: nn.Module, unit_class: type) -> None:
    """Leaves `module` unsharded, for the root unit to take."""
    setattr(module, DECLINED_MARK, True)
    # Callers go on to tune what they take to be a unit, as AutoModel does with prefetching.
    for name in vars(unit_class):
        if name.startswith("set_"):
            setattr(module, name, _ignore)


def _ignore(*args: object, **kwargs: object) -> None:
    pass


def _shard_root(call: Call, root: Any, models: list[nn.Module]) -> Any:
    """Shards the root unit without the frozen encoders, and gives each model in it a `Root`."""
    for name, part in (item for model in models for item in parts(model).items()):
        if is_unit(part):
            raise RuntimeError(f"`{name}` already has FSDP units. Call enable_fsdp_vision(model) before sharding it.")
    replicated = {model: _replicable(model) for model in models}
    replicas = [getattr(model, name) for model, names in replicated.items() for name in names]
    if replicas:
        if "ignored_params" not in call.parameters:
            raise refusal("a frozen encoder under FSDP", "`fully_shard` has no `ignored_params` before PyTorch 2.7")
        ignored = {parameter for part in replicas for parameter in part.parameters()}
        call["ignored_params"] = ignored | set(call["ignored_params"] or ())
    sharded = call()

    # The root's own parameters say which mesh it reduces over, also where `mesh` was left to the default.
    meshes = (getattr(parameter, "device_mesh", None) for model in models for parameter in model.parameters())
    mesh = call["mesh"] or next(filter(None, meshes))
    for part in replicas:
        if not any(parameter.is_meta for parameter in part.parameters()):
            part.to(mesh.device_type)
    dtype = getattr(call["mp_policy"], "param_dtype", None)
    state = root._get_fsdp_state()
    for model, names in replicated.items():
        setattr(model, ROOT_MARK, Root(mesh, names, dtype, functools.partial(_open_accumulators, state)))
    return sharded


def _open_accumulators(state: Any, weights: list[Tensor]) -> None:
    """Creates zeroed gradient accumulators for `weights`, whose first gradient may come in a late microbatch.

    FSDP accumulates in `reduce_dtype` but leaves a first gradient in the compute dtype, and then refuses the mixture.
    """
    due = set(map(id, weights))
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        if any(each.unsharded_accumulated_grad is not None for each in group.fsdp_params):
            for each in group.fsdp_params:
                if each.unsharded_accumulated_grad is None and id(each.unsharded_param) in due:
                    each.unsharded_accumulated_grad = torch.zeros_like(each.unsharded_param, dtype=each.reduce_dtype)


def _replicable(model: nn.Module) -> tuple[str, ...]:
    """Names the parts that can be replicated: frozen ones with no trainable part before them."""
    found = parts(model)
    chains = ([name for name in chain if name in found] for chain in CHAINS.values())
    return tuple(name for chain in chains for name in takewhile(lambda name: frozen(found[name]), chain))
