"""Reads training saves, in which AutoModel's checkpointer has written one file of blocks for each rank."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import CheckpointError, printable
from . import dcp
from .blocks import Block, assemble
from .shard import Stored, parse_json, read_shard

COMPANIONS = ".hf_metadata"
_WITHIN_A_STEP = ("", "model", "weights/model", "policy/weights/model", "trainer")
PRIME_MARKER = "STABLE"  # Prime-RL ends each broadcast and each folder of weights with this file
PRIME_ADAPTER = "lora_adapters"  # in its folder of weights, which then holds the base without that LoRA
_PRIME_MODEL = "app.model."  # its trainer saves the optimiser beside the model
_RANK_FILE = re.compile(r"shard-([0-9]+)-model-[0-9]+-of-[0-9]+\.safetensors")


def weights_in(folder: Path) -> Path:
    """Returns the folder that holds the weights: `folder` itself, or a subfolder of a training step's folder."""
    _refuse_megatron(folder)
    for inner in (*_WITHIN_A_STEP, *(f"{each}/consolidated".lstrip("/") for each in _WITHIN_A_STEP)):
        if is_save(folder / inner) or any((folder / inner).glob("*.safetensors*")):
            return folder / inner
    return folder


def _refuse_megatron(folder: Path) -> None:
    """Megatron's files are a distributed checkpoint too, but of another model's tensors, fused in its own way."""
    iterations = [path for inner in ("", "weights", "policy/weights") for path in (folder / inner).glob("iter_*")]
    for path in (folder, *sorted(iterations, reverse=True)):
        described = (path / "metadata.json").exists() or (path / "common.pt").exists()
        if described and ((path / dcp.METADATA).exists() or any(path.glob("*.distcp"))):
            raise CheckpointError(
                f"{printable(path)} is Megatron's own distributed checkpoint, which only Megatron-Bridge reads.\n"
                "Fix: in NeMo-RL's checkout, run `uv run --extra mcore python "
                "examples/converters/convert_megatron_to_hf.py --config STEP/config.yaml "
                f"--megatron-ckpt-path {printable(path.absolute())} --hf-ckpt-path DST`. "
                "For a LoRA, use convert_lora_to_hf.py beside it."
            )


def step_of(weights: Path) -> Path | None:
    """Returns the step's folder around a folder of weights, if that lies where NeMo-RL or AutoModel puts one."""
    folder = weights.resolve()
    if folder.name == "consolidated":
        folder = folder.parent
    if folder.match("policy/weights/model"):
        return folder.parents[2]
    return folder.parent if folder.name == "model" else None


def recipe_of(weights: Path) -> dict[str, object]:
    """Returns the recipe that the trainer saved with this step, with every value as text, or {} if there is none."""
    import yaml

    step = step_of(weights)
    if step is None or not (file := step / "config.yaml").is_file():
        return {}
    try:
        recipe = yaml.load(file.read_bytes(), yaml.BaseLoader)  # this loader builds only text, lists and dicts
    except yaml.YAMLError as error:
        raise CheckpointError(
            f"{printable(file)} is not valid YAML: {printable(error)}\nFix: mend it, or move it away and give --base."
        ) from None
    return recipe if isinstance(recipe, dict) else {}


def is_save(folder: Path) -> bool:
    """True if `folder` holds a training save's per-rank files, and not an ordinary checkpoint."""
    if any(folder.glob("*.safetensors")):
        return bool(_rank_files(folder))
    return (folder / dcp.METADATA).exists() or any(folder.glob("*.distcp"))


def read_tensors(folder: Path) -> dict[str, Stored]:
    files = _rank_files(folder)
    if not files and not (folder / dcp.METADATA).exists():
        raise CheckpointError(f"{printable(folder)} has no {dcp.METADATA}: the save did not end, or a copy left it out")
    if not files:
        return _read_dcp(folder)
    blocks: dict[str, list[Block]] = {}
    for path in files:
        tensors, notes = read_shard(path)
        text = notes.get("DCP_SHARDING_INFO", "{}") if isinstance(notes, dict) else "{}"
        corners = parse_json(str(text).encode(), f"the list of offsets in {printable(path)}")
        for name, tensor in tensors.items():
            match corners.get(name):
                case {"saved_offsets": [*corner]} if all(type(start) is int for start in corner):
                    blocks.setdefault(name, []).append(Block(tuple(corner), tensor))
                case _:
                    raise CheckpointError(f"{printable(path)} does not say where its part of {printable(name)} belongs")
    return assemble(blocks, {})


def _read_dcp(folder: Path) -> dict[str, Stored]:
    names = [name for name in dcp.saved_names(folder) if name.startswith(_PRIME_MODEL)]
    if not names:
        return dcp.read_tensors(folder)
    if any("lora_A" in name for name in names):
        raise CheckpointError(
            f"{printable(folder)} is Prime-RL's state for resuming a LoRA run, which lacks the LoRA's scale.\n"
            f"Fix: convert that step's folder in broadcasts/, or its {PRIME_ADAPTER}/ in weights/."
        )
    tensors = dcp.read_tensors(folder, _PRIME_MODEL).items()
    # Its experts have an empty third matrix, for the sake of kernels that expect a gate.
    return {name.removeprefix(_PRIME_MODEL): tensor for name, tensor in tensors if tensor.nbytes}


@contextlib.contextmanager
def naming_lost_shards(folder: Path) -> Iterator[None]:
    """Adds the probably lost rank files to an error about short tensors, which is how such a loss shows."""
    try:
        yield
    except CheckpointError as error:
        files = _rank_files(folder)
        if not files or not re.search("no shard holds|wrong shape|tensors? missing", str(error)):
            raise
        lost = [number for number in range(1, max(files.values()) + 2) if number not in files.values()]
        names = ", ".join(f"shard-{number:05d}-*.safetensors" for number in lost[:-1] or lost)
        raise CheckpointError(f"{error}\nLikely cause: {printable(folder)} has lost {names}.") from None


def _rank_files(folder: Path) -> dict[Path, int]:
    """Returns each rank's file with its number, which counts from 1. A folder with an index has none."""
    if any(folder.glob("*.safetensors.index.json")):
        return {}
    matches = {path: _RANK_FILE.fullmatch(path.name) for path in sorted(folder.glob("shard-*"))}
    return {path: int(match[1]) for path, match in matches.items() if match}
