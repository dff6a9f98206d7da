"""Opens a checkpoint folder, and checks it from its headers alone. No weights are read, and nothing is written."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, log, printable, raise_faults
from . import plan, saves, validate
from .catalogue import SPELLINGS, is_lora
from .layouts import AUTOMODELS, HF, Layout
from .shard import MAX_JSON_BYTES, Stored, parse_json, read_shard

StrPath = str | os.PathLike[str]

FORMAT_VERSION = 1
MANIFEST = "conversion.json"
SIDE_FILE = "set-aside.tensors"  # a safetensors file; with that suffix, the trainers would load it
INDEX = "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".distcp")


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint: its config, and where each tensor is stored, including those in the side file.

    Attributes:
        like: the HF names that this checkpoint spells differently from the released ones.
        base: for a training save, the checkpoint that the run started from, if it is known.
    """

    folder: Path
    config: dict[str, Any]
    tensors: dict[str, Stored]
    layout: Layout
    groups: list[plan.Group]
    like: list[str]
    base: Path | None = None

    @property
    def files(self) -> set[Path]:
        return {path for tensor in self.tensors.values() for path in tensor.paths}

    @property
    def is_adapter(self) -> bool:
        return all(is_lora(name) for name in self.tensors)


def open_checkpoint(path: StrPath, base: StrPath | None = None) -> Checkpoint:
    """Opens a checkpoint or a training save. `base` supplies what a save lacks, and defaults to its recipe's."""
    folder = Path(path)
    if not folder.is_dir():
        state = "is a file; give the folder that holds it" if folder.exists() else "does not exist"
        raise CheckpointError(f"{printable(folder)} {state}")
    folder = saves.weights_in(folder)
    is_save = saves.is_save(folder)
    if base is not None:
        require_file(Path(base, "config.json"))
    origin = Path(base) if base is not None else saves.base_of(folder) if is_save else None
    homes = [folder / saves.COMPANIONS if is_save else folder, *([origin] if origin else [])]
    config = next(filter(None, (read_json(home / "config.json") for home in homes)), {})
    if is_save and not config:
        raise CheckpointError(
            f"{printable(folder)} was saved without its config.json.\n"
            "Fix: name the checkpoint folder that the run started from with --base."
        )
    validate.check_unquantised(config)
    validate.check_unquantised(read_json(folder / "hf_quant_config.json"))
    tensors, manifest = saves.read_tensors(folder) if is_save else _read_shards(folder), _read_manifest(folder)
    if aside := manifest.get("set_aside"):
        side = _read_listed(folder, SIDE_FILE, aside, MANIFEST)
        raise_faults(sorted(side.keys() & tensors.keys()), "tensor", f"both in a shard and in {SIDE_FILE}")
        tensors |= side
    if not tensors:
        raise CheckpointError(f"{printable(folder)} holds no tensors")
    if origin and not all(map(is_lora, tensors)):
        tensors |= untrained(origin, but=tensors)
    layout = plan.detect(tensors)
    like = plan.spellings(tensors if layout is HF else manifest.get("hf_spellings", _like_its_config(config)))
    return Checkpoint(folder, config, tensors, layout, plan.group(tensors, layout), like, origin)


def untrained(base: Path, but: Iterable[str] = ()) -> dict[str, Stored]:
    """Returns the constants in `base` that AutoModel never saves, such as the input conditioner, except `but`."""
    if saves.is_save(saves.weights_in(base)):  # a save lacks them too
        return {}
    found, present = {}, {SPELLINGS.get(name, name) for name in but}
    try:
        tensors = open_checkpoint(base).tensors
    except CheckpointError as error:  # a base may have only its small files here, and no loader needs these
        log(f"The base's constants, such as the tower's input conditioner, are left out: {error}")
        return {}
    for name, tensor in tensors.items():
        key = HF.parse(name)
        if key and not AUTOMODELS[0].holds(key.pattern) and key.pattern not in present:
            found[name] = tensor
    return found


def spellings_in(path: StrPath | None) -> list[str]:
    """Returns the checkpoint's unusual spellings of HF names, or none for a Hub name or a folder without weights."""
    if not path or not any(Path(path).glob("*.safetensors")):
        return []
    folder = Path(path)
    names = read_json(folder / INDEX).get("weight_map") or _read_shards(folder)
    return plan.spellings(_read_manifest(folder).get("hf_spellings", names))


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or {} if there is no such file. Raises `CheckpointError` if it is damaged."""
    if not os.path.lexists(path):
        return {}
    require_file(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{printable(path)} is over {MAX_JSON_BYTES:,} bytes, too large to be what its name says")
    return parse_json(path.read_bytes(), printable(path))


def require_file(path: Path) -> None:
    if not path.is_file():
        dangling = path.is_symlink() and not path.exists()
        state = "is a link to a missing file" if dangling else "is not a plain file" if path.exists() else "is missing"
        raise CheckpointError(f"{printable(path)} {state}")


def _like_its_config(config: dict[str, Any]) -> list[str]:
    """Returns transformers' names for the final norm if the config is transformers' own, whose class needs them."""
    own = "text_config" in config and "llm_config" not in config
    return ["vision_final_layernorm.weight", "vision_final_layernorm.bias"] if own else []


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if not manifest:
        if os.path.lexists(folder / SIDE_FILE):
            raise CheckpointError(f"{printable(folder)} has {SIDE_FILE}, but {MANIFEST} is missing")
        return {}
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{printable(folder / MANIFEST)} has format version {printable(version)}, and this release reads "
            f"{FORMAT_VERSION}.\nFix: upgrade nemo-automodel-patch."
        )
    for field in ("set_aside", "hf_spellings"):
        if not isinstance(names := manifest.get(field), list) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"{printable(folder / MANIFEST)} is damaged: {field} is not a list of names")
    return manifest


def _read_shards(folder: Path) -> dict[str, Stored]:
    found = sorted(path.name for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if os.path.lexists(folder / INDEX):
        shards = _read_index(folder / INDEX)
        raise_faults(
            [name for name in found if name not in shards],
            "safetensors file",
            f"in {printable(folder)} that {INDEX} does not list",
            "some loaders read such files and others do not; move them away, or mend the index.",
        )
        headers = [_read_listed(folder, shard, names, INDEX) for shard, names in shards.items()]
    else:
        _check_unindexed(folder, found)
        headers = [read_shard(folder / name)[0] for name in found]
    tensors: dict[str, Stored] = {}
    for header in headers:
        twice = [f"{n} in {tensors[n].path.name} and {header[n].path.name}" for n in header if n in tensors]
        raise_faults(twice, "tensor", "stored twice")
        tensors |= header
    return tensors


def _read_index(path: Path) -> dict[str, list[str]]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{printable(path)} has no weight_map from tensors to file names")
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        shards.setdefault(shard.removeprefix("./"), []).append(name)
    # Judged by the name, not by where it resolves: every file of a Hub cache is a link out of its folder.
    outside = [shard for shard in shards if Path(shard).is_absolute() or ".." in Path(shard).parts]
    raise_faults(outside, "file", f"outside the folder, named by {printable(path)}")
    _refuse_pickles([shard for shard in shards if shard.endswith(PICKLES)])
    return shards


def _read_listed(folder: Path, shard: str, names: list[str], lister: str) -> dict[str, Stored]:
    """Reads a shard's header, which must hold exactly the `names` that the file `lister` gives for it."""
    require_file(folder / shard)
    header, listed = read_shard(folder / shard)[0], set(names)
    faults = [f"{name} is listed, but is not in the file" for name in names if name not in header]
    faults += [f"{name} is in the file, but is not listed for it" for name in header if name not in listed]
    raise_faults(faults, "tensor", f"on which {lister} and {printable(shard)} disagree")
    return header


def _check_unindexed(folder: Path, found: list[str]) -> None:
    if not found:
        _refuse_pickles(sorted(path.name for path in folder.iterdir() if path.suffix in PICKLES))
        raise CheckpointError(f"{printable(folder)} holds no safetensors files")
    for name in found:
        require_file(folder / name)
        if (total := re.fullmatch(r"model-[0-9]+-of-([0-9]+)\.safetensors", name)) and int(total[1]) > len(found):
            raise CheckpointError(f"{printable(folder)} has no index, and only {len(found)} of {int(total[1])} shards")


def _refuse_pickles(names: list[str]) -> None:
    remedy = "if you trust the checkpoint, load it with its own tools and save it as safetensors."
    raise_faults(names, "pickle file", "in place of safetensors (loading a pickle can run code)", remedy)
