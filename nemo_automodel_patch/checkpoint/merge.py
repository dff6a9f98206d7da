"""Presents a checkpoint with a LoRA added to its weights. Each is computed as it is read, a few rows at a time."""

import functools
import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import CheckpointError, printable, raise_faults
from . import catalogue, origin, peft, plan, validate
from .catalogue import PEFT_PREFIX, SPELLINGS, is_lora
from .complete import open_whole
from .folder import MERGES, Checkpoint, StrPath, read_json, require_file
from .layouts import HF, Form
from .rounding import MOST_LOST, Loss, Rounding, rounded
from .shard import TORCH_NAMES, Stored, as_floats

MERGES_VERSION = 1
_SAMPLES, _SAMPLED_ROWS = 4, 8  # of each weight, to see what rounding loses

# PEFT's options that this merge follows, or that have no bearing on what a trained adapter adds to its base.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "modules_to_save"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Merge(NamedTuple):
    """A merged checkpoint, the content of its file `MERGES`, and the largest share of an update that rounding lost."""

    checkpoint: Checkpoint
    record: dict[str, object]
    lost: float


class _Factor(NamedTuple):
    """A stored A or B, which AutoModel's experts keep transposed, and the module's name in the adapter."""

    stored: Stored
    flip: bool
    module: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self.flip else self.stored.shape


class _Update(NamedTuple):
    """`scale` · B A, for a weight's rows from `top` on. Where q, k and v have their own LoRAs, each covers a third."""

    top: int
    b: _Factor
    a: _Factor
    scale: float


def merged(adapter: Checkpoint, base: StrPath | None, rounding: Rounding | None) -> Merge:
    """Returns the checkpoint `base`, by default the run's, with `adapter` in it. Raises `CheckpointError`."""
    if not adapter.is_adapter:
        raise CheckpointError(f"{printable(adapter.folder)} holds other tensors than a LoRA's, so it cannot be merged")
    in_full = adapter.options.get("modules_to_save")
    if in_full and base is None and all(map(is_lora, adapter.tensors)):
        raise CheckpointError(
            f"the run also trained {printable(in_full)} in full, and this adapter lacks them, as Prime-RL's do.\n"
            "Fix: they are in that step's folder in weights/. Copy it without lora_adapters/, convert the copy to hf, "
            "and name the result with --base."
        )
    if not (base := base or origin.base_of(adapter.folder)):
        raise CheckpointError(
            f"neither the adapter's {peft.CONFIG} nor its step's config.yaml leads to a base on this machine.\n"
            f"Fix: {origin.ASK}"
        )
    whole = open_whole(base)
    if whole.layout is not HF or whole.is_adapter:
        raise CheckpointError(
            f"{printable(base)} is no whole checkpoint in the hf layout.\nFix: convert it to hf first."
        )
    require_file(adapter.folder / peft.CONFIG)
    _check_options(adapter.options)
    validate.check_unquantised_dtypes([*adapter.groups, *whole.groups])

    tensors = whole.tensors | _trained_whole(adapter, whole)
    updates = _updates(adapter, tensors)
    validate.check_shapes(adapter.groups, whole.config)  # a stack must have the base's number of experts
    record = _record(adapter, updates, whole.folder)
    read = functools.lru_cache(maxsize=24)(_values)  # a weight is computed in several parts
    weights = {}
    for name, parts in updates.items():
        weight = tensors[name]
        seed = zlib.crc32(name.encode()) if rounding == "stochastic" else None
        weights[name] = _Merged(weight.path, 0, weight.dtype, weight.shape, weight, tuple(parts), read, seed)
    lost = _check_rounding(weights, accepted=rounding is not None)
    return Merge(replace(whole, tensors=tensors | weights), record, lost)


def unrounded(adapter: Checkpoint, base: StrPath) -> Checkpoint:
    """Returns the checkpoint `base` with `adapter` in it, where each weight that it changes stays in float32."""
    checkpoint = merged(adapter, base, "nearest").checkpoint
    exact = {
        name: replace(tensor, dtype="F32", weight=tensor.weight.widened("F32"))
        for name, tensor in checkpoint.tensors.items()
        if isinstance(tensor, _Merged)
    }
    return replace(checkpoint, tensors=checkpoint.tensors | exact)


def _check_options(options: peft.Options) -> None:
    unknown = [
        f"{name} = {value!r}"
        for name, value in options.items()
        if value and name not in _HARMLESS and value not in _ALLOWED.get(name, ())
    ]
    raise_faults(unknown, "option", f"in {peft.CONFIG} that this merge does not implement", "merge with PEFT itself.")


def _trained_whole(adapter: Checkpoint, base: Checkpoint) -> dict[str, Stored]:
    """Returns the tensors that the adapter holds in full, such as PEFT's `modules_to_save`, by the base's names."""
    groups = [group for group in adapter.groups if not is_lora(group.pattern)]
    in_base = defaultdict(list)
    for name in base.tensors:
        in_base[SPELLINGS.get(name, name)].append(name)
    found: dict[str, Stored] = {}
    faults = []
    for output in plan.outputs(groups, HF):
        (piece, *others), names = output.pieces, in_base[output.name.removeprefix(PEFT_PREFIX)]
        if others or piece.flip:
            faults.append(f"{piece.source} is saved in full, and the base stores it in another form")
        elif not names:
            faults.append(f"{piece.source} is not in the base")
        elif (shape := base.tensors[names[0]].shape) != output.shape:
            faults.append(f"{piece.source} is {list(output.shape)}, and the base's is {list(shape)}")
        found |= dict.fromkeys(names, adapter.tensors[piece.source].select(piece))
    raise_faults(faults, "weight", "that cannot be merged")
    return found


def _factors(adapter: Checkpoint) -> Iterator[tuple[str, int | None, str, _Factor]]:
    """Yields each LoRA matrix after its weight's HF name, its third of that weight or None, and its kind."""
    for group in adapter.groups:
        if not is_lora(group.pattern):
            continue
        if group.form in (Form.THIRDS, Form.COPIES):  # a LoRA may leave some of q, k and v alone
            parts = [(group.pattern, third, plan.Piece(name)) for third, name in group.names.items()]
        else:
            parts = [(output.name, None, output.pieces[0]) for output in plan.outputs([group], HF)]
        for name, third, piece in parts:
            module, _, kind = name.removeprefix(PEFT_PREFIX).partition(".lora_")
            factor = _Factor(adapter.tensors[piece.source].select(piece), piece.flip, peft.module_of(piece.source))
            yield f"{module}.weight", third, kind, factor


def _updates(adapter: Checkpoint, tensors: Mapping[str, Stored]) -> dict[str, list[_Update]]:
    """Pairs the adapter's matrices, and checks them against the base's `tensors`."""
    pairs: dict[tuple[str, int | None], dict[str, _Factor]] = defaultdict(dict)
    for name, third, kind, factor in _factors(adapter):
        pairs[name, third][kind] = factor
    updates, faults = defaultdict(list), []
    for (name, third), pair in pairs.items():
        if pair.keys() != {"A.weight", "B.weight"}:
            faults.append(f"{name} has lora_{' and lora_'.join(sorted(pair))}, and not just A and B")
        elif name not in tensors:
            faults.append(f"{name} is not in the base")
        else:
            a, b, shape = pair["A.weight"], pair["B.weight"], tensors[name].shape
            rank, scale = peft.rank_and_scale(adapter.options, a.module)
            rows = shape[0] if third is None else shape[0] // 3
            if len(shape) != 2 or b.shape != (rows, rank) or a.shape != (rank, shape[1]):
                faults.append(
                    f"{name} is {list(shape)}, which B {list(b.shape)} and A {list(a.shape)} at rank {rank} do not give"
                )
            updates[name].append(_Update((third or 0) * rows, b, a, scale))
    raise_faults(faults, "weight", "that cannot be merged")
    return updates


def _record(adapter: Checkpoint, updates: Mapping[str, list[_Update]], base: Path) -> dict[str, object]:
    """Returns the base's list of merged adapters with this one added, or raises if it is there already."""
    digest = hashlib.sha256()  # of B alone: training made all of it, and it has the same values in every layout
    for name in sorted(updates):
        if ".mtp." not in name:  # a LoRA in transformers' names may come without these
            digest.update(name.encode())
            for update in updates[name]:
                digest.update(_values(update.b).tobytes())
    match read_json(base / MERGES) or {"format_version": MERGES_VERSION, "adapters": []}:
        case {"format_version": version, "adapters": [*held]} if version == MERGES_VERSION:
            if digest.hexdigest() in held:
                raise CheckpointError(
                    f"{printable(base)} already holds the adapter {printable(adapter.folder)}, which a merge would "
                    f"add twice.\nFix: use that checkpoint as it is, or {origin.ASK}"
                )
            return {"format_version": MERGES_VERSION, "adapters": [*held, digest.hexdigest()]}
    raise CheckpointError(f"{printable(base / MERGES)} is damaged, or of a newer release of nemo-automodel-patch")


def _check_rounding(weights: Mapping[str, "_Merged"], accepted: bool) -> float:
    """Returns the largest share of its update that a kind of weight loses. Raises if that is too much."""
    losses: dict[str, Loss] = defaultdict(Loss)  # by kind, or a large update of one would hide the loss of another
    for name, weight in weights.items():
        key = HF.parse(name)
        assert key is not None
        loss, rows = losses[f"{catalogue.row(key.pattern)} in {TORCH_NAMES[weight.dtype]}"], weight.shape[0]
        for first in range(0, rows, max(_SAMPLED_ROWS, math.ceil(rows / _SAMPLES))):
            stop = min(first + _SAMPLED_ROWS, rows)
            before, change = _rows(weight.weight, first, stop), weight.change(first, stop)
            after = as_floats(weight.rounded(before + change, first), weight.dtype).reshape(before.shape)
            loss.add(change, after - before)
    if not accepted:
        raise_faults(
            [f"{kind} {loss}" for kind, loss in losses.items() if loss.share > MOST_LOST],
            "kind",
            "of weight whose update is so small that rounding would lose much of it",
            "to keep it exactly, serve the LoRA unmerged. `--rounding stochastic` keeps it on average, "
            "with more noise, and `--rounding nearest` accepts the loss.",
        )
    return max((loss.share for loss in losses.values()), default=0.0)


def _values(factor: _Factor) -> np.ndarray:
    values = _rows(factor.stored, 0, factor.stored.shape[0])
    return values.T if factor.flip else values


def _rows(matrix: Stored, first: int, stop: int) -> np.ndarray:
    size = matrix.nbytes // matrix.shape[0]
    raw = matrix.read_into(np.empty((stop - first) * size, np.uint8), first * size)
    return as_floats(raw, matrix.dtype).astype(np.float32).reshape(stop - first, -1)


@dataclass(frozen=True, slots=True)
class _Merged(Stored):
    """`weight` plus its `updates`, summed in float32 and rounded once, as PEFT does. With a `seed`, at random."""

    weight: Stored
    updates: tuple[_Update, ...]
    read: Callable[[_Factor], np.ndarray]
    seed: int | None

    @property
    def paths(self) -> set[Path]:
        return self.weight.paths

    def change(self, first: int, stop: int) -> np.ndarray:
        """Returns what the updates add to these rows."""
        change = np.zeros((stop - first, self.weight.shape[1]), np.float32)
        for top, b, a, scale in self.updates:
            low, high = max(first, top), min(stop, top + b.shape[0])
            if low < high:
                change[low - first : high - first] = self.read(b)[low - top : high - top] @ self.read(a)
                change[low - first : high - first] *= np.float32(scale)
        return change

    def rounded(self, rows: np.ndarray, first: int) -> np.ndarray:
        if not np.isfinite(rows).all():
            raise CheckpointError("the LoRA or its base holds values that are infinite or no numbers")
        return rounded(rows.reshape(-1), self.dtype, self.seed, first * self.weight.shape[1])

    def read_into(self, out: np.ndarray, start: int = 0) -> np.ndarray:
        size = self.weight.nbytes // self.weight.shape[0]
        first, skipped = divmod(self.offset + start, size)
        stop = first + math.ceil((skipped + len(out)) / size)
        data = self.rounded(_rows(self.weight, first, stop) + self.change(first, stop), first)
        out[:] = data[skipped : skipped + len(out)]
        return out
