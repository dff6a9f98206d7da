"""Reads the TOML of Prime-RL's `rl` command, without Prime-RL."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_TYPES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", dict: "a table", list: "a list"}


def is_prime_config(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


class PrimeConfig:
    """A config, with `KEY=VALUE` overrides. Raises `OSError` or `ValueError` if it cannot be read."""

    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                self._tables = tomllib.load(file)
            except ValueError as error:
                raise ValueError(f"{path} is not TOML in UTF-8, which is all that Prime-RL reads: {error}") from None
        for override in overrides:
            self._override(override)
        model = self.first(str, "trainer.model.name", "model.name")
        if not model:
            raise ValueError(f"{path} does not name its model; add model.name=NAME")
        self.model = model

    def first(self, kind: type[_Value], *keys: str) -> _Value | None:
        """The value of the first of these dotted keys that is set. Raises `ValueError` unless it is a `kind`."""
        for key in keys:
            value: Any = self._tables
            for name in key.split("."):
                value = value.get(name) if isinstance(value, dict) else None
            if value is None or value == "None":  # TOML has no null, so Prime-RL takes this word
                continue
            if type(value) is not kind and (kind, type(value)) != (float, int):
                raise ValueError(f"{self.path}: `{key}` must be {_TYPES[kind]}, not {value!r}")
            return value
        return None

    def _override(self, override: str) -> None:
        key, assigns, text = override.partition("=")
        if not assigns:
            raise ValueError(f"{override!r} is not an override; write KEY=VALUE")
        *parents, leaf = key.split(".")
        table = self._tables
        for name in parents:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise ValueError(f"the override {override!r} does not apply: `{name}` is not a table")
        try:
            table[leaf] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:  # text needs no quotes here
            table[leaf] = text
