"""What the commands share: checks of their arguments, their output, progress bars and the hiding of others' output."""

import argparse
import contextlib
import io
import json
import logging
import os
import stat
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from ..errors import printable, redacted
from .pages import Table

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


def open_private(path: Path) -> IO[str]:
    """Opens a file for writing that only its owner can read, since a report quotes rows and may show their pictures."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    if stat.S_ISREG(os.fstat(descriptor).st_mode):  # it may be there from an earlier run
        with contextlib.suppress(PermissionError):  # another user's file, or a file system without modes
            os.fchmod(descriptor, 0o600)
    return open(descriptor, "w", encoding="utf-8", errors="backslashreplace")


def write_page(path: Path, page: str) -> None:
    with open_private(path) as file:
        file.write(page)
    note(f"Wrote {path}")


def as_json(value: object, *, allow_nan: bool = True, indent: int | None = None) -> str:
    """JSON for a command's output, without the secrets of any URL in it."""
    return json.dumps(_without_secrets(value), allow_nan=allow_nan, indent=indent)


def _without_secrets(value: object) -> object:
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, dict):
        return {_without_secrets(key): _without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(inner) for inner in value]
    return value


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
