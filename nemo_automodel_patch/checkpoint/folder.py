"""Opens a checkpoint folder, and checks it from its headers alone. No weights are read, and nothing is written."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import CheckpointError, log, printable, raise_faults
from . import peft, plan, saves, validate
from .catalogue import PEFT_PREFIX, is_lora
from .layouts import ALL, AUTOMODELS, HF, OF_ADAPTERS, Layout
from .shard import MAX_JSON_BYTES, Stored, parse_json, read_shard

StrPath = str | os.PathLike[str]

FORMAT_VERSION = 1
MANIFEST = "conversion.json"
SIDE_FILE = "set-aside.tensors"  # a safetensors file; with that suffix, the trainers would load it
MERGES = "merged_adapters.json"
INDEX = "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".distcp")


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint: its config, and where each tensor is stored, including those in the side file.

    Attributes:
        like: the HF names that this checkpoint spells differently from the released ones.
        base: for a training save, the checkpoint that the run started from, if it is known.
        filled: the patterns of the tensors that come from `base`.
        options: for a LoRA, its adapter_config.json, with a rank that AutoModel leaves unsaid added.
    """

    folder: Path
    config: dict[str, Any]
    tensors: dict[str, Stored]
    layout: Layout
    groups: list[plan.Group]
    like: list[str]
    base: Path | None = None
    filled: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def files(self) -> set[Path]:
        return {path for tensor in self.tensors.values() for path in tensor.paths}

    @property
    def is_adapter(self) -> bool:
        return _is_adapter(self.tensors)


def open_checkpoint(path: StrPath, base: StrPath | None = None) -> Checkpoint:
    """Opens a checkpoint or a training save. `base` supplies the config if a save has none."""
    folder = Path(path)
    if not folder.is_dir():
        state = "is a file; give the folder that holds it" if folder.exists() else "does not exist"
        raise CheckpointError(f"{printable(folder)} {state}")
    folder = saves.weights_in(folder)
    is_save = saves.is_save(folder)
    origin = None if base is None else Path(base)
    homes = [folder / saves.COMPANIONS if is_save else folder, *([origin] if origin else [])]
    config = next(filter(None, (read_json(home / "config.json") for home in homes)), {})
    if is_save and not config:
        raise CheckpointError(
            f"{printable(folder)} was saved without its config.json.\n"
            "Fix: name the checkpoint folder that the run started from with --base."
        )
    validate.check_unquantised(config)
    validate.check_unquantised(read_json(folder / "hf_quant_config.json"))
    tensors = saves.read_tensors(folder) if is_save else _read_shards(folder)
    if not tensors:
        raise CheckpointError(f"{printable(folder)} holds no tensors")
    is_adapter = _is_adapter(tensors)
    manifest = _read_manifest(folder, is_adapter)
    if aside := manifest.get("set_aside"):
        side = _read_listed(folder, SIDE_FILE, aside, MANIFEST)
        raise_faults(sorted(side.keys() & tensors.keys()), "tensor", f"both in a shard and in {SIDE_FILE}")
        tensors |= side
    if is_adapter:
        return _open_adapter(folder, config, tensors, origin)
    layout = plan.detect(tensors, ALL)
    like = plan.spellings(tensors if layout is HF else manifest.get("hf_spellings", _like_its_config(config)))
    return Checkpoint(folder, config, tensors, layout, plan.group(tensors, layout), like, origin)


def _is_adapter(names: Collection[str]) -> bool:
    """True for a LoRA. Beside its own matrices, it may hold tensors that were trained in full."""
    return any(map(is_lora, names)) and all(is_lora(name) or name.startswith(PEFT_PREFIX) for name in names)


def _open_adapter(folder: Path, config: dict[str, Any], stored: dict[str, Stored], base: Path | None) -> Checkpoint:
    options = read_json(folder / peft.CONFIG)
    if (folder / saves.PRIME_MARKER).exists():  # a broadcast lacks the prefix, without which PEFT loads nothing
        stored = {PEFT_PREFIX + name.removeprefix(PEFT_PREFIX): tensor for name, tensor in stored.items()}
    rank_is_scaled = bool(read_json(folder / peft.AUTOMODEL_CONFIG).get("moe_rank_scaling"))
    tensors = peft.with_stacks_apart(stored, options, rank_is_scaled)
    layout = plan.detect(tensors, OF_ADAPTERS)
    groups = plan.group(tensors, layout)
    # AutoModel then divides the experts' rank by the number that a token takes, and saves the undivided one.
    ranks = [group.shape[0] for group in groups if group.experts and ".lora_A." in group.pattern]
    if rank_is_scaled and ranks and not options.get("rank_pattern"):
        options["rank_pattern"] = {peft.EXPERTS: ranks[0]}
    return Checkpoint(folder, config, tensors, layout, groups, [], base, options=options)


def open_base(base: Path) -> Checkpoint | None:
    """Opens a run's base, or returns None if its weights cannot be read: it may have only its small files here."""
    try:
        return open_checkpoint(base)
    except CheckpointError as error:  # no loader needs the constants, and the callers check for all else
        log(f"The base's constants, such as the tower's input conditioner, are left out: {error}")
        return None


def untrained(base: Path) -> dict[str, Stored]:
    """Returns the constants in `base` that AutoModel never saves, such as the input conditioner."""
    if saves.is_save(saves.weights_in(base)) or not (checkpoint := open_base(base)):  # a save lacks them too
        return {}
    keys = {name: HF.parse(name) for name in checkpoint.tensors}
    return {
        name: checkpoint.tensors[name] for name, key in keys.items() if key and not AUTOMODELS[0].holds(key.pattern)
    }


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


def _read_manifest(folder: Path, is_adapter: bool = False) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if not manifest:
        if not os.path.lexists(folder / SIDE_FILE):
            return {}
        if not is_adapter:
            raise CheckpointError(f"{printable(folder)} has {SIDE_FILE}, but {MANIFEST} is missing")
        require_file(folder / SIDE_FILE)  # a LoRA in transformers' names is written without a manifest
        return {"set_aside": list(read_shard(folder / SIDE_FILE)[0])}
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{printable(folder / MANIFEST)} has format version {printable(version)}, and this release reads "
            f"{FORMAT_VERSION}.\nFix: upgrade nemo-automodel-patch."
        )
    for key in ("set_aside", "hf_spellings"):
        if not isinstance(names := manifest.get(key), list) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"{printable(folder / MANIFEST)} is damaged: {key} is not a list of names")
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
