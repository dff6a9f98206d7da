"""Converts what is particular to a LoRA: the module names in adapter_config.json, and PEFT's stacked experts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import raise_faults
from . import layouts, peft
from .blocks import Assembled, Block
from .catalogue import PEFT_PREFIX, is_lora
from .folder import Checkpoint
from .layouts import Form, Layout
from .plan import Output, Piece
from .shard import Stored
from .write import sources

WEIGHTS = "adapter_model.safetensors"  # PEFT reads this one file, and no index


def modules_of(names: Iterable[str]) -> list[str]:
    """Returns the sorted names of the modules that these LoRA tensors adapt."""
    return sorted({name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in names})


def converted_options(adapter: Checkpoint, target: Layout, planned: Sequence[Output]) -> dict[str, Any]:
    """Returns the content of adapter_config.json for the `planned` tensors, or {} if the adapter has no such file."""
    whole = [group.name for group in adapter.groups if not is_lora(group.pattern)]
    raise_faults(whole, "tensor", "that this LoRA holds in full, which only a merge takes", "add --merge.")
    options = dict(adapter.options)
    _check_patterns(options, planned)
    modules = modules_of(output.name for output in planned if not output.aside)
    listed = options.get("target_modules")
    if target is layouts.TRANSFORMERS:
        stacks = [module for module in modules if ".experts." in module]
        options["target_modules"] = [module for module in modules if module not in stacks]
        options["target_parameters"] = stacks
    elif isinstance(listed, str) or options.get("target_parameters") or "experts" in (listed or ()):
        # A regular expression cannot be renamed, and PEFT cannot adapt Prime-RL's "experts" as one module.
        options["target_modules"] = modules
        options.pop("target_parameters", None)
    elif isinstance(listed, list):
        renamed = list(dict.fromkeys(new for old in listed for new in _module(str(old), adapter.layout, target)))
        if target is layouts.HF:  # stock AutoModel before 0.7 leaves the experts out
            endings = tuple(f".{name}" for name in renamed)
            renamed += [module for module in modules if not f".{module}".endswith(endings)]
        options["target_modules"] = renamed
    return options


def _check_patterns(options: peft.Options, planned: Iterable[Output]) -> None:
    """Raises if a module's new name would give it another rank or scale."""
    if not options.get("rank_pattern") and not options.get("alpha_pattern"):
        return
    faults = set()
    for output in planned:
        new = peft.module_of(output.name)
        for old in {peft.module_of(piece.source) for piece in output.pieces}:
            if peft.rank_and_scale(options, old) != peft.rank_and_scale(options, new):
                faults.add(f"{old}, which becomes {new}")
    verdict = f"that `rank_pattern` or `alpha_pattern` in {peft.CONFIG} treats otherwise under a new name"
    raise_faults(sorted(faults), "module", verdict, "add --merge, or write patterns that match both names.")


def _module(name: str, source: Layout, target: Layout) -> list[str]:
    """Returns a module's names in `target`. Short names such as "q_proj", and stacked experts, stay as they are."""
    leaf = ".lora_B.weight"
    # Stock AutoModel before 0.7 lists its own names, whatever the weights are called.
    key = source.parse(name + leaf) or layouts.AUTOMODELS[0].parse(name + leaf)
    place = key and target.holds(key.pattern) and target.place(key.pattern)
    if not key or not place or not place.name.endswith(leaf):
        return [name]
    labels = target.qkv if place.form is Form.THIRDS else [str(key.part)]
    return [place.name.removesuffix(leaf).replace("*", label) for label in labels]


def for_stacked_experts(outputs: list[Output], tensors: dict[str, Stored]) -> list[Output]:
    """Reshapes the experts' LoRAs into the two matrices with which PEFT adapts transformers' stack of experts.

    A is [experts x rank, in], and B is [out, rank x experts]. B's sources are added to `tensors`.
    """
    names, flat = {output.name for output in outputs}, []
    for output in outputs:
        module, stacked, factor = output.name.partition(".experts.")
        if output.aside or not stacked:
            flat.append(output)
            continue
        # With both parameters adapted, PEFT wraps the module twice, and the first is inside.
        inner = factor.startswith("up_proj") and output.name.replace("up_proj", "down_proj") in names
        name = f"{module}.experts.{'base_layer.' * inner}{factor.partition('.')[2]}"
        experts, rows, columns = output.shape
        if ".lora_A." in name:
            flat.append(output._replace(name=name, shape=(experts * rows, columns)))
            continue
        tensors[name] = _stack(output, tensors)
        flat.append(Output(name, (rows, columns * experts), [Piece(name, flip=True)], aside=False))
    return flat


def _stack(output: Output, tensors: Mapping[str, Stored]) -> Stored:
    """Returns the experts' matrices as one stored tensor, [experts, rows x columns]."""
    parts = sources(output, tensors)
    if len(parts[0].shape) == 3:  # stacked already
        return replace(parts[0], shape=(output.shape[0], output.shape[1] * output.shape[2]))
    blocks = tuple(
        Block((expert, 0, 0), replace(part, shape=(1, *part.shape)), (0, 2, 1) if piece.flip else None)
        for expert, (piece, part) in enumerate(zip(output.pieces, parts, strict=True))
    )
    experts, rows, columns = output.shape
    return Assembled(parts[0].path, 0, parts[0].dtype, (experts, rows * columns), output.shape, blocks)
