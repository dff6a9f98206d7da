"""Helpers that the settings of every modality share: reading a checkpoint's JSON files, and validating fields."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

MERGE = 2  # patches along each side of one token; the generator's tiler supports no other
RESIZES: tuple[Literal["float32", "uint8"], ...] = ("float32", "uint8")


def read_json(path: Path) -> Mapping[str, Any]:
    """A checkpoint's JSON object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_config(folder: str | os.PathLike[str]) -> Mapping[str, Any]:
    """A local checkpoint's config.json. Raises `FileNotFoundError` if it has none."""
    config = read_json(Path(folder, "config.json"))
    if not config:
        raise FileNotFoundError(f"{folder} is not a local folder with a config.json")
    return config


def require_whole(settings: object, *names: str, least: int = 1) -> None:
    """Raises `ValueError` unless each named field is an int of at least `least`."""
    for name in names:
        value = getattr(settings, name)
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_choice(settings: object, name: str, choices: Sequence[str]) -> None:
    if getattr(settings, name) not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(settings, name)!r}")


def require_arithmetic(settings: Any) -> None:
    """Validates the fields `resize`, `mean` and `std`, and makes tuples of the last two."""
    require_choice(settings, "resize", RESIZES)
    for name in ("mean", "std"):
        object.__setattr__(settings, name, three_numbers(name, getattr(settings, name)))
    if min(settings.std) <= 0:
        raise ValueError(f"std must be positive, not {settings.std}")


def three_numbers(name: str, given: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(float(value) for value in given)
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be three numbers, one for each channel, not {given!r}")
    return numbers
