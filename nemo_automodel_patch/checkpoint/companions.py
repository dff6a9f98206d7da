"""Handles a checkpoint's companion files, which are all but its weights: config, tokenizer, processor and code."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from . import peft, saves
from .folder import MANIFEST, MERGES, Checkpoint, require_file
from .installed import read_code

# What to download beside the weights. Code is copied too, but never run here.
PATTERNS = ("*.json", "*.jinja", "*.model", "*.py", "*.txt")
_TOKENIZER = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.json", "chat_template.jinja", "*templates/*.jinja"),
)
# The names of a checkpoint's own files. A folder that someone has worked in holds others, which may be private.
OWN = (
    *_TOKENIZER,
    *("config.json", "generation_config.json", "*processor_config.json", MERGES),
    *("configuration*.py", "modeling*.py", "*processing*.py", "tokenization*.py", "*_parser.py", "__init__.py"),
    *(peft.CONFIG, peft.AUTOMODEL_CONFIG),
)
_PAPERS = ("README*", "LICENSE*", "NOTICE*")  # a trained model does not inherit these
_AUTO_MAP = re.compile(r'"auto_map"\s*:\s*(\{[^}]*|\[[^\]]*)')
_NAMED_CODE = re.compile(r'"(\w+)\.\w+"')  # an entry of `auto_map`: a module and its class
_IMPORTED_CODE = re.compile(r"^\s*from \.(\w[\w.]*)? import (?:\(([^)]*)|(.*))", re.MULTILINE)
_PRIME_ENTRY = "AutoModelForImageTextToText"
_PRIME_CODE, _PRIME_CLASS = "modeling_nemotron_h_omni", "NemotronH_Omni_Reasoning_V3"


def sort_files(checkpoint: Checkpoint) -> tuple[dict[Path, Path], list[Path]]:
    """Returns the files to copy, by their names in the output, and those left behind, such as logs."""
    root = checkpoint.folder / saves.COMPANIONS if saves.is_save(checkpoint.folder) else checkpoint.folder
    own = _with_code(root, _named(root, (*OWN, *_PAPERS)))
    used = {*checkpoint.files, *own.values(), root / MANIFEST}
    used |= {*root.glob("*.safetensors.index.json"), *root.glob("fqn_to_*.json")}
    left = []
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith("."))  # .git and .cache can be huge
        left += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        left += sorted({Path(parent, name) for name in files} - used)
    for path in left:
        if is_named(path.relative_to(root), OWN):
            require_file(path)  # says why it could not be copied
    copied = of_base(checkpoint.base) | tokenizer_of_run(checkpoint.folder) | own
    return copied, [path.relative_to(root) for path in left]


def of_base(base: Path | None) -> dict[Path, Path]:
    """Returns, by name, the companion files that a trained model inherits from the checkpoint `base`."""
    return _with_code(base, _named(base, OWN)) if base else {}


def tokenizer_of_run(weights: Path) -> dict[Path, Path]:
    """Returns the tokenizer and chat template that a run saved: AutoModel beside a LoRA, NeMo-RL in its own folder."""
    step = saves.step_of(weights)
    return (of_base(step / "policy/tokenizer") if step else {}) | _named(weights, _TOKENIZER)


def _named(folder: Path, patterns: Iterable[str]) -> dict[Path, Path]:
    paths = sorted([*folder.glob("*"), *folder.glob("*templates/*")])
    files = {path.relative_to(folder): path for path in paths if path.is_file()}
    return {name: path for name, path in files.items() if is_named(name, patterns)}


def is_named(name: Path, patterns: Iterable[str]) -> bool:
    """True if the whole of a relative path matches one of `patterns`, and it is not hidden."""
    return not str(name).startswith(".") and any(Path("/", name).match(f"/{pattern}") for pattern in patterns)


def _with_code(folder: Path, files: dict[Path, Path]) -> dict[Path, Path]:
    """Adds the modules that the configs among `files` name, and all that the code imports from its own folder."""
    waiting = list(files)
    while waiting:
        name = waiting.pop()
        modules = []
        if name.name.endswith("config.json"):
            modules = _NAMED_CODE.findall("".join(_AUTO_MAP.findall(read_code(files[name]))))
        elif name.suffix == ".py":
            for module, enclosed, plain in _IMPORTED_CODE.findall(read_code(files[name])):
                modules += [module, f"{module}.__init__"] if module else []
                modules += [f"{module}.{word}".lstrip(".") for word in re.findall(r"\w+", enclosed + plain)]
        for module in modules:
            code = name.parent / f"{module.replace('.', '/')}.py"
            if code not in files and (folder / code).is_file():
                files[code] = folder / code
                waiting.append(code)
    return files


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
