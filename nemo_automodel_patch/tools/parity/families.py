"""Says which family a checkpoint is, among those that `parity` can compare."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...families.family import Family
from ...families.registry import family_named
from ...media.settings import read_json


def of_config(config: Mapping[str, Any], name: object) -> Family:
    """The family of the checkpoint `name`, which has this config. Raises `ValueError` for any other model."""
    named = family_named("", config)
    if named is None or not named.in_nemo_rl:
        raise ValueError(f"{name} is a {config.get('model_type')!r}; parity knows Nemotron Omni, Qwen VL and Gemma 4")
    return named.of_config(config)


def require_same(generator: str, learner: str) -> None:
    if generator != learner:
        raise ValueError(f"the generator is a model of the family {generator}, and the learner of {learner}")


def language_field(config: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that a config or its language model's has, or None."""
    parts = config, config.get("llm_config") or config.get("text_config") or {}
    return next(filter(None, (part.get(name) for part in parts for name in names)), None)


def of_folder(folder: Path) -> Family:
    if not (config := read_json(folder / "config.json")):
        raise ValueError(f"{folder} has no config.json. If it is a training save, `convert` it to hf first.")
    return of_config(config, folder)
