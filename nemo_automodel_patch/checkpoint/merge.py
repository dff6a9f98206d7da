"""Presents a checkpoint with a LoRA added to its weights. Each is computed as it is read, a few rows at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import CheckpointError, printable, raise_faults
from . import plan, validate
from .catalogue import PEFT_PREFIX
from .folder import Checkpoint, StrPath, open_checkpoint, read_json, require_file
from .layouts import HF, Form
from .lora import CONFIG
from .saves import base_of
from .shard import WIDTHS, Stored, as_floats

# PEFT's options that have no bearing on what a trained adapter adds to its base.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "r", "lora_alpha", "use_rslora"),
}
_ALLOWED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def merged(adapter: Checkpoint, base: StrPath | None) -> Checkpoint:
    """The checkpoint `base`, by default the recipe's, with `adapter` in it. Raises `CheckpointError`."""
    if not adapter.is_adapter:
        raise CheckpointError(f"{printable(adapter.folder)} holds other tensors than a LoRA's, so it cannot be merged")
    if not (base := base or base_of(adapter.folder)):
        raise CheckpointError("the adapter's base is not known.\nFix: name the checkpoint that it adapts with --base.")
    whole = open_checkpoint(base)
    if whole.layout is not HF or whole.is_adapter:
        raise CheckpointError(
            f"{printable(base)} is no whole checkpoint in the hf layout.\nFix: convert it to hf first."
        )
    require_file(adapter.folder / CONFIG)
    rank, scale = _rank_and_scale(read_json(adapter.folder / CONFIG))
    validate.check_unquantised_dtypes(adapter.groups)

    factors: dict[str, dict[str, list[plan.Piece]]] = {}  # by the weight's name, the pieces of A and of B
    for found in adapter.groups:
        fused = [plan.Output(found.pattern, (), [plan.Piece(name) for name in found.names.values()], False)]
        for output in fused if found.form is Form.COPIES else plan.outputs([found], HF):
            module, _, factor = output.name.removeprefix(PEFT_PREFIX).partition(".lora_")
            factors.setdefault(f"{module}.weight", {})[factor] = output.pieces

    tensors, faults = dict(whole.tensors), []
    for name, sides in factors.items():
        if sides.keys() != {"A.weight", "B.weight"}:
            faults.append(f"{name} has lora_{' and lora_'.join(sorted(sides))}, and not just A and B")
        elif name not in tensors:
            faults.append(f"{name} is not in the base")
        else:
            left, right = (
                [(adapter.tensors[p.source].select(p), p.flip) for p in sides[s]] for s in ("B.weight", "A.weight")
            )
            shapes = [[part.shape[:: -1 if flip else 1] for part, flip in side] for side in (left, right)]
            weight = tensors[name]
            fits = all(shape[1:] == (rank,) for shape in shapes[0]) and set(shapes[1]) == {(rank, *weight.shape[1:])}
            if not fits or len(weight.shape) != 2 or sum(shape[0] for shape in shapes[0]) != weight.shape[0]:
                faults.append(
                    f"{name} is {list(weight.shape)}, which B {shapes[0]} and A {shapes[1]} at rank {rank} do not give"
                )
            read = functools.partial(_factors, tuple(left), tuple(right))
            tensors[name] = _Merged(weight.path, 0, weight.dtype, weight.shape, weight, read, scale)
    raise_faults(faults, "weight", "that cannot be merged")
    return replace(whole, tensors=tensors)


def _rank_and_scale(options: Mapping[str, Any]) -> tuple[int, float]:
    unknown = [
        f"{name} = {value!r}"
        for name, value in options.items()
        if value and name not in _HARMLESS and value not in _ALLOWED.get(name, ())
    ]
    raise_faults(unknown, "option", f"in {CONFIG} that this merge does not implement", "merge with PEFT itself.")
    rank, alpha = options.get("r"), options.get("lora_alpha")
    if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float):
        raise CheckpointError(f"{CONFIG} must give `r` and `lora_alpha` as numbers")
    return rank, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


@functools.lru_cache(maxsize=8)  # a weight is read in several parts
def _factors(*sides: tuple[tuple[Stored, bool], ...]) -> tuple[np.ndarray, np.ndarray]:
    """B and A in float32. Where q, k and v each have their own A, B has a block for each."""
    left, right = (
        [_rows(part, 0, part.shape[0]).T if flip else _rows(part, 0, part.shape[0]) for part, flip in side]
        for side in sides
    )
    if len(right) > 1:
        left = [np.kron(row, block) for row, block in zip(np.eye(len(left), dtype=np.float32), left, strict=True)]
    return np.concatenate(left), np.concatenate(right)


def _rows(matrix: Stored, first: int, stop: int) -> np.ndarray:
    size = matrix.nbytes // matrix.shape[0]
    raw = matrix.read_into(np.empty((stop - first) * size, np.uint8), first * size)
    return as_floats(raw, matrix.dtype).astype(np.float32).reshape(stop - first, -1)


@dataclass(frozen=True, slots=True)
class _Merged(Stored):
    """`weight` + `scale` · B A, summed in float32 and rounded once, as PEFT does."""

    weight: Stored
    factors: Callable[[], tuple[np.ndarray, np.ndarray]]
    scale: float

    def read_into(self, out: np.ndarray, start: int = 0) -> np.ndarray:
        size, (left, right) = self.weight.nbytes // self.weight.shape[0], self.factors()
        first, skipped = divmod(self.offset + start, size)
        stop = first + math.ceil((skipped + len(out)) / size)
        values = _rows(self.weight, first, stop) + left[first:stop] @ right * np.float32(self.scale)
        if not np.isfinite(values).all():
            raise CheckpointError("the LoRA or its base holds values that are infinite or no numbers")
        if self.dtype == "BF16":  # to the nearest, and from a tie to the even one
            bits = values.view("<u4")
            values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
        else:
            values = values.astype(f"<f{WIDTHS[self.dtype]}")
        out[:] = values.reshape(-1).view(np.uint8)[skipped : skipped + len(out)]
        return out
