"""What the commands share: checks of their arguments, notes, progress bars and the hiding of others' output."""

import argparse
import contextlib
import io
import logging
import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import printable
from ..pages import Table

_WIDTH = 110


def whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number of {least} or more, not {text!r}")
    return int(text)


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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides what other projects print or log within the block, which is mostly about missing GPU packages."""
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)


def aligned(table: Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        if table.prose:
            cells[-1] = row[-1]
        yield f"  {'  '.join(cells)}".rstrip()


def progress_bar(total: int | None, unit: str, **options: Any) -> tqdm:
    """Returns a bar that a terminal gets ten times a second, and a job's log every half minute."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(total=total, unit=unit, unit_scale=True, mininterval=interval, maxinterval=60, **options)
