"""Opens a NeMo-RL recipe for a command's `--config`."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def opened_recipe(path: Path, overrides: Sequence[str]) -> Iterator[Any]:
    """Yields the recipe's config. A value that cannot be used raises `ValueError`, wherever the block reads it."""
    if importlib.util.find_spec("omegaconf") is None:
        raise ValueError("--config needs OmegaConf: run it in NeMo-RL's environment, or install the extra [recipe]")
    from omegaconf.errors import OmegaConfBaseException

    from .recipe import load

    config = load(path, overrides)
    try:
        yield config
    except (OmegaConfBaseException, AttributeError, TypeError) as error:
        raise ValueError(f"{path} has a value that cannot be used: {' '.join(str(error).split())}") from None


def selected(config: Any, key: str) -> Any:
    """Returns a recipe's value for a dotted key in plain lists and dicts, or None if it has none."""
    from omegaconf import OmegaConf

    found = OmegaConf.select(config, key)
    return OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
