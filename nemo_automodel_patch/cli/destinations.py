"""Checks where a command will write, before work that may take long."""

import os
from collections.abc import Sequence
from pathlib import Path


def check_destinations(destinations: dict[str, Path | None], inputs: Sequence[Path]) -> None:
    """Raises `ValueError` unless each option's file can be written, and is none of the `inputs` or the others."""
    taken = list(inputs)
    for option, path in destinations.items():
        if path is None:
            continue
        for other in taken:
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"{option} {path} would overwrite {other}")
            if other.is_dir() and path.exists() and path.resolve().is_relative_to(other.resolve()):
                raise ValueError(f"{option} {path} would overwrite a file of {other}")
        if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
            raise ValueError(f"{option} {path} must be a file in a folder that exists and can be written")
        taken.append(path)
