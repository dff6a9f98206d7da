"""The files that travel with the weights: config, tokenizer, processor, remote code, licence."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from . import saves
from .folder import MANIFEST, PICKLES, SIDE_FILE, Checkpoint, require_file

# The tokenizer, the processors and the chat template. Their code is copied along, for those who choose to run it.
PATTERNS = ("*.json", "*.jinja", "*.model", "*.py", "*.txt")
_WEIGHTS = (*PICKLES, ".safetensors", ".gguf", ".safetensors.index.json", ".bin.index.json", SIDE_FILE)


def sort_files(checkpoint: Checkpoint) -> tuple[dict[Path, Path], list[Path]]:
    """What is copied, by its name in the output. And what is left behind: other weights, pickles and linked folders."""
    root = checkpoint.folder / saves.COMPANIONS if saves.is_save(checkpoint.folder) else checkpoint.folder
    consumed = checkpoint.files | {root / MANIFEST, *root.glob("*.safetensors.index.json"), *root.glob("fqn_to_*.json")}
    copied, left = of_base(checkpoint.base), []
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
    """The companions that a trained model takes over from the checkpoint that it started from."""
    files = sorted(file for pattern in PATTERNS for file in base.glob(pattern) if file.is_file()) if base else []
    return {Path(file.name): file for file in files if file.name != MANIFEST and not file.name.endswith(_WEIGHTS)}


def copy_files(files: Mapping[Path, Path], destination: Path) -> None:
    """Links are followed, so a copy from a Hub cache stands on its own."""
    for name, source in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination / name)
