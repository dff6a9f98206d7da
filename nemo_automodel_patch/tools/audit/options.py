"""The options by which `audit` and `parity` name a dataset, a recipe and a model."""

import argparse
import dataclasses
import os
import re
from pathlib import Path

from ...checkpoint import hub
from .columns import KINDS
from .dataset import Dataset, is_hub_name, listed_in
from .recipe import Recipe, read_recipe

_OVERRIDE = re.compile(r"\+*[\w.]+=.*|~[\w.]+", re.DOTALL)
_MODEL_FILES = ["config.json", "*processor_config.json", "tokenizer.json"]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("more", metavar="MORE", nargs="*", default=[], help="further datasets")
    add("--split", metavar="NAME", help="the split of a folder or of a dataset on the hub (default: train)")
    add("--subset", metavar="NAME", help="the configuration of a dataset on the hub")
    add("--image-root", metavar="DIR", type=Path, help="where the relative paths of all media start")
    for kind in KINDS:
        add(f"--{kind}-column", metavar="NAME", action="append", help=f"a column of {kind}s; may be repeated")
    add("--offline", action="store_true", help="make no request, and look for names only in the hub's local cache")


def named_columns(arguments: argparse.Namespace) -> dict[str, list[str]]:
    return {kind: names for kind in KINDS if (names := getattr(arguments, f"{kind}_column"))}


def config_of(arguments: argparse.Namespace) -> tuple[Path, list[str], list[str]]:
    """Returns the recipe's file, its overrides and the datasets. argparse cannot tell the last two apart."""
    path, words = arguments.config[0], arguments.config[1:] + _datasets(arguments)
    overrides = [word for word in words if _OVERRIDE.fullmatch(word) and not os.path.exists(word)]
    return Path(path), overrides, [word for word in words if word not in overrides]


def _datasets(arguments: argparse.Namespace) -> list[str]:
    return [arguments.data, *arguments.more] if arguments.data else []


def recipe_of(arguments: argparse.Namespace) -> Recipe:
    """The recipe that `--config` names, or one that holds only the datasets."""
    if not arguments.config:
        return Recipe(datasets=[each for name in _datasets(arguments) for each in listed_in(Dataset(name))])
    path, overrides, data = config_of(arguments)
    recipes = [read_recipe(path, overrides, each) for each in data] or [read_recipe(path, overrides, None)]
    found = [each for recipe in recipes for dataset in recipe.datasets for each in listed_in(dataset)]
    return dataclasses.replace(recipes[0], datasets=found)


def with_options(source: Dataset, arguments: argparse.Namespace) -> Dataset:
    root = arguments.image_root
    if root and not root.is_dir():
        raise ValueError(f"--image-root {root} is not a folder")
    split, subset = arguments.split or source.split, arguments.subset or source.subset
    return dataclasses.replace(source, split=split, subset=subset, roots=(root.absolute(),) if root else source.roots)


def checkpoint(name: str, offline: bool) -> Path:
    """Returns the model's folder. For a name on the Hub, it downloads only the few JSON files that are read."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_name(name):
        raise ValueError(f"the model {name} is not a local folder with a config.json; give one to --model")
    return hub.download(name, _MODEL_FILES, local_files_only=offline)
