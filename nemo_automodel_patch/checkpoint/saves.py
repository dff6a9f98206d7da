"""Reads training saves, in which AutoModel's checkpointer has written one file of blocks for each rank."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import CheckpointError, printable
from . import dcp
from .blocks import Block, assemble
from .hub import cached_folder
from .shard import Stored, parse_json, read_shard

COMPANIONS = ".hf_metadata"
_WITHIN_A_STEP = ("", "model", "weights/model", "policy/weights/model")
_RANK_FILE = re.compile(r"shard-([0-9]+)-model-[0-9]+-of-[0-9]+\.safetensors")


def weights_in(folder: Path) -> Path:
    """Returns the folder that holds the weights: `folder` itself, or a subfolder of a training step's folder."""
    for inner in (*_WITHIN_A_STEP, *(f"{each}/consolidated".lstrip("/") for each in _WITHIN_A_STEP)):
        if is_save(folder / inner) or any((folder / inner).glob("*.safetensors*")):
            return folder / inner
    return folder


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
        return dcp.read_tensors(folder)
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


def base_of(folder: Path) -> Path | None:
    """Returns the checkpoint that the run started from, if the step's config.yaml names one on this machine."""
    import yaml

    file = next(filter(Path.is_file, (step / "config.yaml" for step in folder.resolve().parents[:3])), None)
    try:
        recipe = file and yaml.load(file.read_bytes(), yaml.BaseLoader)  # this loader builds only text, lists and dicts
    except yaml.YAMLError as error:
        raise CheckpointError(f"{printable(file)} is not valid YAML: {printable(error)}\nFix: give --base.") from None
    match recipe:
        case {"model": {"pretrained_model_name_or_path": str(name)}} | {"policy": {"model_name": str(name)}}:
            return Path(name) if (Path(name) / "config.json").is_file() else cached_folder(name)
    return None


def _rank_files(folder: Path) -> dict[Path, int]:
    """Returns each rank's file with its number, which counts from 1. A folder with an index has none."""
    if any(folder.glob("*.safetensors.index.json")):
        return {}
    matches = {path: _RANK_FILE.fullmatch(path.name) for path in sorted(folder.glob("shard-*"))}
    return {path: int(match[1]) for path, match in matches.items() if match}
