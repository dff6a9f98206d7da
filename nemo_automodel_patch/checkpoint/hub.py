"""Finds the local folder of a checkpoint that is named by its repository on the Hugging Face Hub.

The Hub's client is imported on use, because most conversions do without it.
"""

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


def download(name: str, patterns: list[str], **options: Any) -> Path:
    """Downloads a repository's files that match `patterns`, and returns their folder. Raises `CheckpointError`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except Exception as error:  # each release of the client has its own types, from its own HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"the model {name!r} is not a folder, and the hub cannot provide it: {reason}") from error
