"""In AutoModel's policy worker: gives `forward` the record, the slots and the routes that the driver has sent."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ... import reporting
from ...activation.edits import Edits
from ...activation.wrapping import Call, wrap
from ...errors import warn_once
from ...families.registry import family_of_model
from ...insertion.check import MASK, RECORD
from ...model.replay import can_replay
from ..automodel import checked
from .actors import Actor
from .batches import REPLAYED, SEALS, SLOTS
from .learners import ROUTES


def install(module: ModuleType, edits: Edits) -> None:
    def forward(call: Call) -> object:
        def hook(model: nn.Module, args: object, arguments: dict[str, Any]) -> tuple[object, dict[str, Any]]:
            return args, _amended(model, arguments, call["processed_inputs"].vlm_kwargs)

        with call["model"].register_forward_pre_hook(hook, with_kwargs=True, prepend=True):
            return call()

    def build(call: Call) -> dict[str, Any]:
        return _amended(call["model"], call(), call["processed_inputs"].vlm_kwargs)

    if hasattr(module, "_build_model_batch"):  # later releases build the arguments first, and shard them
        wrap(edits, module, "_build_model_batch", build, "model processed_inputs")
    else:
        wrap(edits, module, "model_forward", forward, "model processed_inputs")


def replays(worker: Actor) -> bool:
    """Returns whether the worker's model can replay routes."""
    family = family_of_model(worker.model)
    return family is not None and can_replay(family.backbone(worker.model))


def _amended(model: nn.Module, given: Mapping[str, Any], packed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `forward`'s arguments. `packed` holds the microbatch's packed fields, as tensors."""
    arguments = {name: value for name, value in given.items() if name not in (SEALS, SLOTS, REPLAYED)}
    if checked.is_checked(model):  # the driver, which has the loss masks, looks for lost images
        return arguments | {checked.SAMPLED_IDS: True}
    family = family_of_model(model)
    if family is None:
        if SEALS in packed:
            warn_once(f"{type(model).__name__} has no strict insertion, so only the driver checks this job's images.")
        return arguments

    ids = arguments["input_ids"]
    width = ids.shape[-1]  # a microbatch may be padded otherwise than its rows were
    if packed.get(SEALS) is not None:
        arguments[RECORD] = packed[SEALS]
    if SLOTS in packed:
        arguments[MASK] = nn.functional.pad(packed[SLOTS], (0, width - packed[SLOTS].shape[1]))
    elif all(packed.get(name) is None for name in family.media_arguments):  # so any placeholder is text
        arguments[MASK] = torch.zeros_like(ids, dtype=torch.bool)
    if REPLAYED in packed:
        arguments[ROUTES] = packed[REPLAYED][:, :width]
        reporting.performed[reporting.REPLAY] += 1
    return arguments
