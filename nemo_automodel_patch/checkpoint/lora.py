"""Converts what is particular to a LoRA: the module names in adapter_config.json, and PEFT's stacked experts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from . import layouts
from .blocks import Assembled, Block
from .catalogue import PEFT_PREFIX
from .folder import read_json
from .layouts import Form, Layout
from .plan import Output, Piece
from .shard import Stored
from .write import sources, write_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"  # PEFT reads this one file, and no index


def modules_of(names: Iterable[str]) -> list[str]:
    """Returns the sorted names of the modules that these LoRA tensors adapt."""
    return sorted({name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in names})


def rename_targets(folder: Path, source: Layout, target: Layout, written: Iterable[Output]) -> None:
    """Renames the `target_modules` in a converted adapter's config to match its weights."""
    settings = read_json(folder / CONFIG)
    if isinstance(modules := settings.get("target_modules"), list):
        renamed = list(dict.fromkeys(new for old in modules for new in _module(str(old), source, target)))
        if target is layouts.HF:  # stock AutoModel before 0.7 leaves the experts out
            endings = tuple(f".{name}" for name in renamed)
            renamed += [
                each for each in modules_of(output.name for output in written) if not f".{each}".endswith(endings)
            ]
        if renamed != modules:
            write_json(folder / CONFIG, settings | {"target_modules": renamed})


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
    blocks = tuple(
        Block((expert, 0, 0), replace(part, shape=(1, *part.shape)), (0, 2, 1) if piece.flip else None)
        for expert, (piece, part) in enumerate(zip(output.pieces, parts, strict=True))
    )
    experts, rows, columns = output.shape
    return Assembled(parts[0].path, 0, parts[0].dtype, (experts, rows * columns), output.shape, blocks)


def list_targets(folder: Path, planned: Iterable[Output]) -> None:
    """Writes `target_modules` and `target_parameters` into the config of an adapter in transformers' names."""
    modules = modules_of(output.name for output in planned if not output.aside)
    stacks = [module for module in modules if ".experts." in module]
    targets = {"target_modules": [module for module in modules if module not in stacks], "target_parameters": stacks}
    write_json(folder / CONFIG, read_json(folder / CONFIG) | targets)
