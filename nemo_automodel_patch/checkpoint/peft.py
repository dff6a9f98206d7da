"""Reads what is PEFT's own in a LoRA: each module's rank and scale, and its way of adapting a stack of experts."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import CheckpointError, printable
from .catalogue import PEFT_PREFIX
from .shard import WIDTHS, Stored

CONFIG = "adapter_config.json"
AUTOMODEL_CONFIG = "automodel_peft_config.json"
EXPERTS = r"experts\.(?:\d+\.)?(?:up|down)_proj"  # a key of `rank_pattern` for the routed experts, in any layout
_STACK = re.compile(r"(.+\.experts)(\.base_layer)?\.lora_([AB])\.weight")
_AUTOMODEL_STACKS = {"gate_and_up": "up_proj", "down": "down_proj"}

Options = Mapping[str, Any]


def module_of(name: str) -> str:
    """Returns the name of the module, or of the stack of experts, that a LoRA's tensor adapts."""
    module, _, factor = name.removeprefix(PEFT_PREFIX).partition(".lora_")
    stack = _AUTOMODEL_STACKS.get(factor[:-2])
    return f"{module}.{stack}" if stack else module


def rank_and_scale(options: Options, module: str) -> tuple[int, float]:
    """Returns a module's rank, and the factor of its update, by the `options` in adapter_config.json."""
    rank = _matched(options, "rank_pattern", module, options.get("r"))
    alpha = _matched(options, "alpha_pattern", module, options.get("lora_alpha"))
    if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float):
        raise CheckpointError(f"{CONFIG} must give `r` and `lora_alpha` as numbers")
    return rank, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _matched(options: Options, field: str, module: str, default: object) -> object:
    try:
        for pattern, value in (options.get(field) or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
    except (AttributeError, re.error):
        raise CheckpointError(f"`{field}` in {CONFIG} must map regular expressions to numbers") from None
    return default


def with_stacks_apart(tensors: Mapping[str, Stored], options: Options, rank_is_scaled: bool) -> dict[str, Stored]:
    """Returns an adapter's tensors with a matrix for each expert, and without the levels of PEFT's wrappers.

    PEFT adapts a stack with two matrices: A is [experts x rank, in], and B is [out, rank x experts].
    """
    reordered = functools.lru_cache(maxsize=2)(_experts_first)  # each is read once for every expert
    found = {}
    for name, tensor in tensors.items():
        stack = _STACK.fullmatch(name)
        if not stack or len(tensor.shape) != 2:
            found[name.replace(".base_layer.", ".")] = tensor
            continue
        if rank_is_scaled and not options.get("rank_pattern"):
            raise CheckpointError(
                f"{CONFIG} does not state the rank that `moe_rank_scaling` gave the experts.\n"
                "Fix: convert the training step itself."
            )
        module = f"{stack[1]}.{_parameter(stack, tensors, options)}"
        rank, _ = rank_and_scale(options, module.removeprefix(PEFT_PREFIX))
        rows, columns = tensor.shape
        experts, rest = divmod(rows if stack[3] == "A" else columns, rank)
        if rest:
            raise CheckpointError(f"{printable(name)} is {list(tensor.shape)}, which is no stack at rank {rank}")
        if stack[3] == "A":
            found[f"{module}.lora_A.weight"] = replace(tensor, shape=(experts, rank, columns))
        else:
            read = functools.partial(reordered, replace(tensor, shape=(rows, rank, experts)))
            found[f"{module}.lora_B.weight"] = _Computed(tensor.path, 0, tensor.dtype, (experts, rows, rank), read)
    return found


def _parameter(stack: re.Match[str], tensors: Mapping[str, Stored], options: Options) -> str:
    """Returns which of the experts' two parameters a tensor adapts. PEFT does not put that in its name."""
    if f"{stack[1]}.base_layer.lora_A.weight" in tensors:  # both, and the wrapper of the first is inside
        return "up_proj" if stack[2] else "down_proj"
    endings = tuple(f".{target}" for target in options.get("target_parameters") or ())
    targets = [name for name in ("up_proj", "down_proj") if f"{stack[1]}.{name}".endswith(endings)]
    if len(targets) != 1:
        raise CheckpointError(f"`target_parameters` in {CONFIG} does not say what {printable(stack[0])} adapts")
    return targets[0]


def _experts_first(stack: Stored) -> np.ndarray:
    values = stack.read_into(np.empty(stack.nbytes, np.uint8)).view(f"u{WIDTHS[stack.dtype]}")
    return values.reshape(stack.shape).transpose(2, 0, 1).flatten().view(np.uint8)


@dataclass(frozen=True, slots=True)
class _Computed(Stored):
    all_bytes: Callable[[], np.ndarray]

    def read_into(self, out: np.ndarray, start: int = 0) -> np.ndarray:
        out[:] = self.all_bytes()[self.offset + start :][: len(out)]
        return out
