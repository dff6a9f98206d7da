"""The files that travel with the weights: config, tokenizer, processor, remote code, licence."""

import os
import shutil
from pathlib import Path

from .folder import MANIFEST, PICKLES, SIDE_FILE, Checkpoint, read_json, require_file
from .layouts import Form, Layout
from .write import write_json

_WEIGHTS = (*PICKLES, ".safetensors", ".gguf", ".safetensors.index.json", ".bin.index.json", SIDE_FILE)
_ADAPTER_CONFIG = "adapter_config.json"


def sort_files(checkpoint: Checkpoint) -> tuple[list[Path], list[Path]]:
    """What is copied, and what is left behind: other weights, pickles and linked folders. Both are relative."""
    root = checkpoint.folder
    consumed = {tensor.path for tensor in checkpoint.tensors.values()} | {root / MANIFEST}
    consumed |= set(root.glob("*.safetensors.index.json"))
    copied, left = [], []
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))  # .git and .cache can be huge
        left += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        for path in sorted({Path(parent, name) for name in files} - consumed):
            if path.name.endswith(_WEIGHTS):
                left.append(path)
            else:
                require_file(path)
                copied.append(path)
    return [path.relative_to(root) for path in copied], [path.relative_to(root) for path in left]


def copy_files(checkpoint: Checkpoint, names: list[Path], destination: Path, target: Layout) -> None:
    """Links are followed, so a copy from a Hub cache stands on its own."""
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, destination / name)
    settings = read_json(destination / _ADAPTER_CONFIG)
    if isinstance(modules := settings.get("target_modules"), list):
        renamed = list(dict.fromkeys(new for old in modules for new in _module(str(old), checkpoint.layout, target)))
        if renamed != modules:
            write_json(destination / _ADAPTER_CONFIG, settings | {"target_modules": renamed})


def _module(name: str, source: Layout, target: Layout) -> list[str]:
    """A LoRA target's new paths. Short names such as "q_proj", and experts that get stacked, stay as they are."""
    leaf = ".lora_B.weight"
    key = source.parse(name + leaf)
    place = key and target.holds(key.family) and target.place(key.family)
    if not key or not place or not place.name.endswith(leaf):
        return [name]
    labels = target.qkv if place.form is Form.THIRDS else [str(key.part)]
    return [place.name.removesuffix(leaf).replace("*", label) for label in labels]
