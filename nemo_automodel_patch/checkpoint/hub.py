"""The hub's local cache. Nothing is downloaded."""

from pathlib import Path


def cached_folder(name: str, revision: str | None = None) -> Path | None:
    """The cached copy of a repository that has its config.json there. None for a name that is no repository's."""
    from huggingface_hub import try_to_load_from_cache  # not at the top: most conversions do without it
    from huggingface_hub.errors import HFValidationError

    try:
        file = try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError:
        return None
    return Path(file).parent if isinstance(file, str) else None
