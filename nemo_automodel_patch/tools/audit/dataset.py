"""Opens a dataset as a stream of rows: JSON, Parquet, Arrow, CSV or tar files, a folder, or a name on the Hub."""

import contextlib
import importlib.util
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...media.settings import read_json
from . import json_files, plain_files
from .files import Files
from .loaders import Loader
from .rows import RawRow

_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")
_FILE_SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz", ".parquet", ".arrow", ".csv", ".tsv", ".tar", ".txt", ".yaml")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_BATCH = 32  # rows at a time; each may hold megabytes
_FEATURES = {"Image": "image", "Video": "video", "Audio": "sound"}


@dataclass(frozen=True)
class Dataset:
    """Where a dataset is, and how the training job reads it.

    Attributes:
        where: a path, or a name on the hub.
        roots: the folders in which a relative path is looked for, in order. By default, the dataset's own folder
            and then the working one.
        loader: what the trainer does to each row before either side sees it.
        template: text that the trainer adds to each prompt.
        aliases: pairs of a column and the name by which the trainer knows it.
    """

    where: str
    split: str | None = None
    subset: str | None = None
    roots: tuple[Path, ...] = ()
    loader: Loader = field(default_factory=Loader)
    template: str = ""
    aliases: tuple[tuple[str, str], ...] = ()

    def files(self, offline: bool) -> Files:
        """Returns what finds the files that its rows name."""
        return Files(self.roots or (self.folder, Path.cwd()), offline)

    @property
    def folder(self) -> Path:
        path = Path(self.where).absolute()
        return path if path.is_dir() else path.parent


class RowStream(NamedTuple):
    name: str  # with the split, if it has one
    raw_rows: Iterator[RawRow]
    typed: Mapping[str, str]  # the kind of each column that a schema declares as media
    length: int | None  # in rows, or in bytes where there is a `tell`
    has_lines: bool = False  # whether a row is best found by its line
    tell: Callable[[], int] | None = None  # how many bytes have been read
    quirks: Collection[str] = ()  # what a trainer's own loader may reject; it grows as the rows are read


def is_hub_name(name: str) -> bool:
    """True if `name` has the form `owner/name`, and is not more likely a mistyped path."""
    match = _HUB_NAME.fullmatch(name)
    return match is not None and not name.endswith(_FILE_SUFFIXES) and not Path(match[1]).exists()


@contextlib.contextmanager
def opened(dataset: Dataset, offline: bool) -> Iterator[RowStream]:
    """Yields the dataset's rows as a stream. If `offline`, a name on the hub is looked for only in the local cache.

    Raises:
        OSError, ValueError: it cannot be found or read.
    """
    name, path = dataset.where, Path(dataset.where)
    if path.is_dir():
        yield _saved_to_disk(dataset) or _by_name(dataset, offline)
    elif not path.exists():
        if not is_hub_name(name) and not (dataset.split and re.fullmatch(r"[\w-]+", name)):
            raise ValueError("there is no such file or folder")
        yield _by_name(dataset, offline)
    else:
        with path.open("rb") as file:
            if path.is_file() and file.peek(4).startswith((b"PAR1", b"ARRO", b"\xff\xff\xff\xff")):
                yield _tables(name, [path])
                return
            if path.suffix.lower() in (".zip", ".zst"):
                raise ValueError("ZIP and zstd files are not read; unpack it first")
            size, tell = (path.stat().st_size, file.tell) if file.seekable() else (None, None)
            suffix, typed, quirks = Path(path.name.lower().removesuffix(".gz")).suffix, dict[str, str](), set[str]()
            try:
                if suffix in (".tar", ".tgz"):
                    yield RowStream(name, _numbered(plain_files.tar_rows(file, typed)), typed, size, tell=tell)
                    return
                with json_files.as_text(file, quirks) as text:
                    if suffix in _SEPARATORS:
                        raw_rows, has_lines = _numbered(plain_files.csv_rows(text, _SEPARATORS[suffix], quirks)), False
                    else:
                        raw_rows, has_lines = json_files.read(text, quirks)
                    yield RowStream(name, raw_rows, {}, size, has_lines, tell, quirks)
            except (EOFError, zlib.error) as error:
                raise ValueError(f"the compressed file is damaged: {error}") from None


def listed_in(dataset: Dataset) -> list[Dataset]:
    """The datasets that AutoModel's `datasets.json` lists. For any other, just itself."""
    path, listed = Path(dataset.where), {}
    if path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size < 2**22:
        with contextlib.suppress(ValueError, RecursionError):
            listed = json.loads(path.read_bytes())
    entries = list(listed.values()) if isinstance(listed, dict) else []
    if not entries or not all(isinstance(each, dict) and "file_name" in each for each in entries):
        return [dataset]

    def one(entry: Mapping[str, Any]) -> Dataset:
        media, columns = str(entry.get("media_dir") or ""), entry.get("columns") or {}
        roots = dataset.roots or (Path(media).absolute(), dataset.folder / media)
        aliases = tuple((str(own), name) for name, own in columns.items())
        return replace(dataset, where=str(path.parent / str(entry["file_name"])), roots=roots, aliases=aliases)

    return list(map(one, entries))


def _saved_to_disk(dataset: Dataset) -> RowStream | None:
    """Opens one split of a folder that `save_to_disk` wrote. Returns None for any other folder."""
    name = dataset.where
    if splits := read_json(Path(name, "dataset_dict.json")).get("splits"):
        name = str(Path(name, _chosen(dataset.split, splits)))
    files = read_json(Path(name, "state.json")).get("_data_files")
    if files:
        return _tables(name, [Path(name, each["filename"]) for each in files])
    return RowStream(name, iter(()), {}, 0) if splits or files is not None else None


def _tables(name: str, paths: Sequence[Path]) -> RowStream:
    """Opens Parquet or Arrow files that share one schema, and streams their rows in order."""
    _need("pyarrow")
    with _reader(paths[0]) as (schema, _, length):
        declared = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))

    def batches() -> Iterator[Any]:
        for path in paths:
            with _reader(path) as (_, each, _):
                yield from each

    typed = _typed(declared.get("info", {}).get("features") or {})
    return RowStream(name, _numbered(_rows(batches())), typed, length if len(paths) == 1 else None)


def _by_name(named: Dataset, offline: bool) -> RowStream:
    """Streams a dataset on the Hub, or a folder of data files, through `datasets` with its media undecoded."""
    with _library(offline) as datasets:
        builder = datasets.load_dataset_builder(named.where, named.subset)
        if builder.name == "webdataset":
            split = _chosen(named.split, list(builder.config.data_files))
            shards = _shards(builder.config.data_files[split], typed := dict[str, str](), offline)
            return RowStream(f"{named.where}[{split}]", _numbered(shards), typed, None)
        # "Cache" means that the hub is out of reach, and that an earlier job left the dataset here.
        splits = builder.as_dataset() if type(builder).__name__ == "Cache" else builder.as_streaming_dataset()
        split = _chosen(named.split, list(splits))
        dataset = splits[split]
        typed = _typed(dataset.features.to_dict() if dataset.features else {})
        if typed and hasattr(dataset, "decode"):  # otherwise loose files are decoded, turned and encoded again
            dataset = dataset.decode(False)

    def rows() -> Iterator[dict[str, Any]]:
        with _library(offline):
            for row in _rows(dataset.with_format("arrow").iter(_BATCH)):
                yield row | {column: _fetched(row[column]) for column in typed}

    return RowStream(f"{named.where}[{split}]", _numbered(rows()), typed, getattr(dataset, "num_rows", None))


def _shards(paths: Iterable[str], typed: dict[str, str], offline: bool) -> Iterator[dict[str, Any] | ValueError]:
    with _library(offline) as datasets:
        for path in paths:
            with datasets.utils.file_utils.xopen(path, "rb") as file:
                yield from plain_files.tar_rows(file, typed)


def _numbered(rows: Iterable[Any]) -> Iterator[RawRow]:
    return (RawRow(index, index + 1, row) for index, row in enumerate(rows))


@contextlib.contextmanager
def _library(offline: bool) -> Iterator[Any]:
    """Yields the `datasets` module, kept from importing torch, which it needs only for `DataLoader`."""
    _need("datasets")
    import datasets
    from huggingface_hub import constants

    changes = [(datasets.config, "TORCH_AVAILABLE", False), (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)]
    changes += [(module, "HF_HUB_OFFLINE", True) for module in (datasets.config, constants) if offline]
    with contextlib.ExitStack() as undo:
        for module, name, value in changes:
            undo.callback(setattr, module, name, getattr(module, name, None))
            setattr(module, name, value)
        try:
            yield datasets
        except (datasets.exceptions.DatasetsError, OSError, RuntimeError) as error:
            raise ValueError(str(error)) from error


def _fetched(cell: Any) -> Any:
    """Reads the bytes of a cell's file if only `datasets` can open its path: on the Hub, or in an archive."""
    from datasets.utils.file_utils import xopen

    if isinstance(cell, list):
        return list(map(_fetched, cell))
    path = (cell.get("path") or "") if isinstance(cell, dict) and not cell.get("bytes") else ""
    if not path.startswith("hf://") and "::" not in path:
        return cell
    with xopen(path, "rb") as file:
        return {"bytes": file.read(), "path": path}


@contextlib.contextmanager
def _reader(path: Path) -> Iterator[tuple[Any, Iterable[Any], int | None]]:
    """Yields a file's schema, batches and number of rows. It is not mapped, so read data leaves memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.OSFile(str(path)) as file:
        start = file.read(4)
        file.seek(0)
        try:
            if start == b"PAR1":
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                yield parquet.schema_arrow, parquet.iter_batches(_BATCH, use_threads=False), parquet.metadata.num_rows
            elif start == b"ARRO":
                arrow = pa.ipc.open_file(file)
                yield arrow.schema, map(arrow.get_batch, range(arrow.num_record_batches)), None
            else:
                stream = pa.ipc.open_stream(file)
                yield stream.schema, stream, None
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path.name} cannot be read as Parquet or Arrow: {error}") from None


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for first in range(0, batch.num_rows, _BATCH):
            yield from batch.slice(first, _BATCH).to_pylist()


def _typed(features: Mapping[str, Any]) -> dict[str, str]:
    kinds = {name: _kind(feature) for name, feature in features.items()}
    return {name: kind for name, kind in kinds.items() if kind}


def _kind(feature: Any) -> str | None:
    """Returns the kind of media that a `datasets` feature declares, alone or in any of its forms of list."""
    if isinstance(feature, list):
        return _kind(feature[0])
    declared = feature.get("_type")
    if not isinstance(declared, str):
        return None
    return _kind(feature["feature"]) if "feature" in feature else _FEATURES.get(declared)


def _chosen(split: str | None, splits: Sequence[str]) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if (split or "train") not in splits:
        raise ValueError(f"it has no split {split or 'train'!r}; give --split one of: {', '.join(splits)}")
    return split or "train"


def _need(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"this form needs `{package}`: pip install 'nemo-automodel-patch[audit]'")
