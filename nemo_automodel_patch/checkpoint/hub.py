"""Finds the local folder of a checkpoint that is named by its repository on the Hugging Face Hub.

The Hub's client is imported on use, because most conversions do without it.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import CheckpointError


def cached_folder(name: str, revision: str | None = None, cache_dir: str | None = None) -> Path | None:
    """Returns the cached copy of a repository if its config.json is there, or else None. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        file = try_to_load_from_cache(name, "config.json", revision=revision, cache_dir=cache_dir)
    except HFValidationError:
        return None
    return Path(file).parent if isinstance(file, str) else None


@functools.cache
def checkpoint_config(name: str) -> Mapping[str, Any]:
    """Returns a checkpoint's config.json, from a folder or the hub's local cache, or {} if there is none."""
    try:
        folder = Path(name) if Path(name).is_dir() else cached_folder(name)
        config = json.loads((folder / "config.json").read_bytes()) if name and folder else {}
    except (ImportError, OSError, ValueError):  # `doctor --config` also runs without the hub's client
        return {}
    return config if isinstance(config, dict) else {}


def download(name: str, patterns: list[str], **options: Any) -> Path:
    """Downloads a repository's files that match `patterns`, and returns their folder. Raises `CheckpointError`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except Exception as error:  # each release of the client has its own types, from its own HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"the model {name!r} is not a folder, and the hub cannot provide it: {reason}") from error
