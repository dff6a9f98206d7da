"""Finds the checkpoint that a run started from. Where a name could mean another model, it asks and does not choose."""

import os
from collections.abc import Mapping
from pathlib import Path

from ..errors import CheckpointError, printable
from . import peft, saves
from .folder import read_json
from .hub import cached_folder

ASK = "name the checkpoint that the run started from with --base."


def base_of(weights: Path) -> Path | None:
    """Returns the base of the save or LoRA in `weights`, or None if it is not on this machine.

    Raises `CheckpointError` if it is in doubt.
    """
    recipe = saves.recipe_of(weights)
    model = _section(recipe, "model")
    name = model.get("pretrained_model_name_or_path") or _section(recipe, "policy").get("model_name")
    started_in = _working_folders(weights, recipe)

    # AutoModel saves its recipe without the command line's overrides. These files name what it really loaded.
    adapter = read_json(weights / peft.CONFIG)
    loaded = adapter.get("base_model_name_or_path")
    if loaded and loaded not in (name, "N/A"):
        return _found(str(loaded), adapter, started_in)
    base = _found(str(name), model, started_in) if name else None
    loaded = read_json(weights / saves.COMPANIONS / "config.json").get("_name_or_path")
    if base and loaded and loaded != name and _found(str(loaded), model, started_in) != base:
        raise _doubt(f"the recipe names {name}, and the saved config names {loaded}")
    return base


def _found(name: str, options: Mapping[str, object], started_in: set[Path]) -> Path | None:
    """Looks a name up as transformers did in the run: first as a folder, then on the hub."""
    places = [Path(name)] if os.path.isabs(name) else [folder / name for folder in started_in]
    folders = sorted({place.resolve() for place in places if (place / "config.json").is_file()})
    if len(folders) > 1:
        raise _doubt(f"{name} may be {folders[0]} or {folders[1]}")
    if folders:
        return folders[0]
    if Path(name, "config.json").is_file():
        raise _doubt(f"{name} is a folder here, but the save does not show that the run was started here")
    revision = _text(options, "revision")
    snapshot = cached_folder(name, revision, _text(options, "cache_dir"))
    if snapshot and revision in (None, "main"):  # which moves whenever the model is downloaded again
        for other in sorted(snapshot.parent.iterdir()):
            if _blobs(other) - _blobs(snapshot):
                raise _doubt(f"the run names no revision of {name}, and {snapshot} and {other} hold different weights")
    return snapshot


def _working_folders(weights: Path, recipe: Mapping[str, object]) -> set[Path]:
    """Returns where the run was started. A relative `checkpoint_dir` shows that: it is the way from there to here."""
    settings = _section(recipe, "checkpoint") or _section(recipe, "checkpointing")
    way, step = Path(_text(settings, "checkpoint_dir") or ""), saves.step_of(weights)
    if step is None or not way.parts or way.is_absolute() or ".." in way.parts:
        return set()
    # The folder of steps is often a link to a larger disk, so the path as it was typed counts too.
    above = {*step.parents, *Path(os.path.abspath(weights)).parents}
    return {folder for folder in above if (folder / way).resolve() == step.parent}


def _blobs(snapshot: Path) -> set[Path]:
    """The hub's cache stores each content once, so snapshots with equal weights link to the same files."""
    return {file.resolve() for file in snapshot.glob("*.safetensors")}


def _section(fields: Mapping[str, object], name: str) -> Mapping[str, object]:
    section = fields.get(name)
    return section if isinstance(section, Mapping) else {}


def _text(fields: Mapping[str, object], name: str) -> str | None:
    value = fields.get(name)
    return value if isinstance(value, str) and value not in ("", "null", "~") else None


def _doubt(why: str) -> CheckpointError:
    return CheckpointError(f"the run's base is in doubt: {printable(why)}.\nFix: {ASK}")
