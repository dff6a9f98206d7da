"""Names a dataset, and opens it in whichever form it has."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import json_files, tables
from .loaders import Loader
from .rows import Record

_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")
_FILE_SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz", ".parquet", ".arrow", ".csv", ".tsv", ".txt", ".yaml")


@dataclass(frozen=True)
class Dataset:
    """A dataset, and how a job reads it.

    Attributes:
        where: a path, or a name on the hub.
        roots: the folders in which a relative path is looked for, in order. By default, the dataset's own folder
            and then the working one.
        loader: what the trainer does to each row before either side sees it.
        template: text that the trainer adds to each prompt.
    """

    where: str
    split: str | None = None
    subset: str | None = None
    roots: tuple[Path, ...] = ()
    loader: Loader = field(default_factory=Loader)
    template: str = ""

    @property
    def folder(self) -> Path:
        path = Path(self.where).absolute()
        return path if path.is_dir() else path.parent


class Opened(NamedTuple):
    name: str  # with the split, if it has one
    records: Iterator[Record]
    typed: Mapping[str, str]  # the kind of each column that a schema declares as media
    length: int | None  # in rows, or in bytes where there is a `tell`
    has_lines: bool = False  # whether a row is best found by its line
    tell: Callable[[], int] | None = None  # how many bytes have been read


def is_hub_name(name: str) -> bool:
    """Whether `name` is `owner/name`, and is not more likely a mistyped path."""
    match = _HUB_NAME.fullmatch(name)
    return match is not None and not name.endswith(_FILE_SUFFIXES) and not Path(match[1]).exists()


@contextlib.contextmanager
def opened(dataset: Dataset, offline: bool) -> Iterator[Opened]:
    """The dataset's rows, as a stream. If `offline`, a name on the hub is looked for only in the local cache.

    Raises:
        OSError, ValueError: it cannot be found or read.
    """
    name, path = dataset.where, Path(dataset.where)
    if path.is_dir():
        saved = tables.saved_split(path, dataset.split)
        yield (
            _of_table(name if saved == path else str(saved), tables.of_saved(saved))
            if saved
            else _load(dataset, offline)
        )
    elif not path.exists():
        if not is_hub_name(name) and not (dataset.split and re.fullmatch(r"[\w-]+", name)):
            raise ValueError("there is no such file or folder")
        yield _load(dataset, offline)
    elif path.is_file() and tables.is_table(path):
        yield _of_table(name, tables.of_files([path]))
    elif path.suffix.lower() in (".csv", ".tsv"):
        raise ValueError("a table in CSV is not read; save it as JSON Lines or Parquet")
    else:
        with path.open("rb") as file, json_files.records(file) as (records, has_lines):
            size, tell = (path.stat().st_size, file.tell) if file.seekable() else (None, None)
            yield Opened(name, records, {}, size, has_lines, tell)


def _load(dataset: Dataset, offline: bool) -> Opened:
    table, split = tables.of_name(dataset.where, dataset.subset, dataset.split, offline)
    return _of_table(f"{dataset.where}[{split}]", table)


def _of_table(name: str, table: tables.Table) -> Opened:
    records = (Record(index, index + 1, row) for index, row in enumerate(table.rows))
    return Opened(name, records, table.typed, table.length)
