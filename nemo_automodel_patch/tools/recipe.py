"""Reads a recipe file as NeMo-RL does, without NeMo-RL: inherited defaults, overrides, and interpolation."""

import operator
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

_RESOLVERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "max": max}


def load(path: Path, overrides: Sequence[str] = ()) -> Any:
    """Returns the recipe as a `DictConfig`. Its values resolve only when they are read.

    Args:
        overrides: as on NeMo-RL's command line: `key=value`, `+key=value`, `++key=value` or `~key`.

    Raises:
        OSError, ValueError: a file cannot be read or is no recipe, or an override does not apply.
    """
    with warnings.catch_warnings(action="ignore"):  # OmegaConf 2.4 deprecates the only name that works on 2.3
        for name, function in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, lambda a, b, *, _function=function: _function(a, b), replace=True)
    config = _inherited(path, ())
    for override in overrides:
        try:
            _override(config, override)
        except (OmegaConfBaseException, TypeError, yaml.YAMLError) as error:
            raise ValueError(f"the override {override!r} does not apply: {_first_line(error)}") from None
    return config


def _inherited(path: Path, children: tuple[Path, ...]) -> Any:
    if path.resolve() in children:
        raise ValueError(f"{path} inherits from itself, through `defaults`")
    try:
        with path.open("rb") as file:  # YAML's reader knows byte-order marks
            config = OmegaConf.load(file)
        if not isinstance(config, DictConfig):
            raise ValueError(f"{path} is not a recipe: it does not hold keys and values")
        parents, merged = config.pop("defaults", []), OmegaConf.create()
        if not isinstance(parents, str | ListConfig | list | None):
            raise ValueError(f"{path}: `defaults` must name a file or list several, not be {parents!r}")
        for parent in [parents] if isinstance(parents, str) else parents or ():
            merged = _merged(merged, _inherited(path.parent / str(parent), (*children, path.resolve())))
        return _merged(merged, config) if parents else config
    except FileNotFoundError as error:
        if not children or error.filename != str(path):
            raise
        raise ValueError(f"{path}, which {children[-1].name} names in `defaults`, does not exist") from None
    except (OmegaConfBaseException, TypeError, yaml.YAMLError) as error:  # such as a list in place of a section
        raise ValueError(f"{path} cannot be read: {' '.join(str(error).split())}") from None


def _merged(base: Any, own: Any) -> Any:
    """Merges a recipe into its parent. A top-level section with `_override_: true` replaces the inherited one."""
    for name, section in own.items_ex(resolve=False):
        if isinstance(section, DictConfig) and section.get("_override_"):
            del section["_override_"]
            base.pop(name, None)
    return OmegaConf.merge(base, own)


def _override(config: Any, override: str) -> None:
    left, assigns, _ = override.partition("=")
    key = left.lstrip("+~")
    prefix, (parent, _, leaf) = left.removesuffix(key), key.rpartition(".")
    section = OmegaConf.select(config, parent) if parent else config
    exists = isinstance(section, DictConfig) and leaf in set(section)
    if prefix not in ("", "+", "++", "~") or not (assigns or prefix == "~"):
        raise ValueError(f"{override!r} is not an override; write KEY=VALUE")
    if not exists and prefix in ("", "~"):
        raise ValueError(f"the recipe has no `{key}`" + f"; to add it, write +{override}" * (not prefix))
    if prefix == "~":
        del section[leaf]
    else:
        config.merge_with_dotlist([override.removeprefix(prefix)])


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
