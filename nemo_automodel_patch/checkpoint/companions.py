"""Handles a checkpoint's companion files, which are all but its weights: config, tokenizer, processor and code."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from . import saves
from .folder import MANIFEST, PICKLES, SIDE_FILE, Checkpoint, require_file

# The tokenizer, the processors and the chat template. Code is copied too, but never run here.
PATTERNS = ("*.json", "*.jinja", "*.model", "*.py", "*.txt")
_WEIGHTS = (*PICKLES, ".safetensors", ".gguf", ".safetensors.index.json", ".bin.index.json", SIDE_FILE)
_PRIME_ENTRY = "AutoModelForImageTextToText"
_PRIME_CODE, _PRIME_CLASS = "modeling_nemotron_h_omni", "NemotronH_Omni_Reasoning_V3"


def sort_files(checkpoint: Checkpoint) -> tuple[dict[Path, Path], list[Path]]:
    """Returns the files to copy, by their names in the output, and those left behind, such as other weights."""
    root = checkpoint.folder / saves.COMPANIONS if saves.is_save(checkpoint.folder) else checkpoint.folder
    consumed = checkpoint.files | {root / MANIFEST, *root.glob("*.safetensors.index.json"), *root.glob("fqn_to_*.json")}
    copied, left = of_base(checkpoint.base) | of_step(checkpoint.folder), []
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))  # .git and .cache can be huge
        left += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        for path in sorted({Path(parent, name) for name in files} - consumed):
            if path.name.endswith(_WEIGHTS):
                left.append(path)
            else:
                require_file(path)
                copied[path.relative_to(root)] = path
    return copied, [path.relative_to(root) for path in left]


def of_base(base: Path | None) -> dict[Path, Path]:
    """Returns, by name, the companion files that a trained model inherits from the checkpoint `base`."""
    files = sorted(file for pattern in PATTERNS for file in base.glob(pattern) if file.is_file()) if base else []
    return {Path(file.name): file for file in files if file.name != MANIFEST and not file.name.endswith(_WEIGHTS)}


def of_step(weights: Path) -> dict[Path, Path]:
    """Returns the tokenizer and chat template that a NeMo-RL run used, which it saves apart from the weights."""
    step = saves.step_of(weights)
    return of_base(step / "policy/tokenizer") if step else {}


def copy_files(files: Mapping[Path, Path], destination: Path) -> None:
    """Copies `files` into `destination`. Links are followed, so a copy from the Hub's cache is self-contained."""
    for name, source in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination / name)


def config_for_prime(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns `config` with the `auto_map` entry that Prime-RL needs, or None if it is there or cannot be added."""
    entries, wanted = config.get("auto_map"), f"{_PRIME_CODE}.{_PRIME_CLASS}"
    if isinstance(entries, dict) and _PRIME_ENTRY not in entries and wanted in entries.values():
        return {**config, "auto_map": entries | {_PRIME_ENTRY: wanted}}
    return None


def obstacles_for_prime(config: Mapping[str, Any], files: Collection[str], destination: Path) -> list[str]:
    """Lists what must still be done before Prime-RL will load `destination`, which will hold `files`."""
    if config.get("model_type") != "nemotron_h_omni":
        return []  # Prime-RL asks this only of Super 3.5
    found, entries = [], (config_for_prime(config) or config).get("auto_map") or {}
    if entries.get(_PRIME_ENTRY) != f"{_PRIME_CODE}.{_PRIME_CLASS}" or f"{_PRIME_CODE}.py" not in files:
        found.append(
            "Prime-RL needs the released checkpoint's *.py files, and its `auto_map` in config.json; copy them"
        )
    if not any(re.fullmatch(r"[0-9a-fA-F]{40}", part) for part in destination.parts):
        snapshot = destination.with_name(hashlib.sha1(destination.name.encode(errors="replace")).hexdigest())
        found.append(f"Prime-RL needs a folder of 40 hex digits in the path; move the output into {snapshot}")
    return found
