"""Streams the rows of Parquet and Arrow files, of a `save_to_disk` folder, and of whatever `datasets` loads by name."""

import contextlib
import importlib.util
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..record.image_settings import read_json

_BATCH = 32  # rows at a time; each may hold megabytes
_FEATURES = {"Image": "image", "Video": "video", "Audio": "sound"}


class Table(NamedTuple):
    rows: Iterator[dict[str, Any]]
    typed: dict[str, str]  # the kind of each column that the schema declares as media
    length: int | None


def is_table(path: Path) -> bool:
    """Whether a regular file is Parquet or Arrow, whatever its name."""
    with path.open("rb") as file:
        return file.read(4) in (b"PAR1", b"ARRO", b"\xff\xff\xff\xff")


def of_files(paths: Sequence[Path]) -> Table:
    """Parquet or Arrow files with one schema, in order."""
    _need("pyarrow")
    with _reader(paths[0]) as (schema, _, length):
        declared = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))

    def batches() -> Iterator[Any]:
        for path in paths:
            with _reader(path) as (_, each, _):
                yield from each

    typed = _typed(declared.get("info", {}).get("features") or {})
    return Table(_rows(batches()), typed, length if len(paths) == 1 else None)


def saved_split(folder: Path, split: str | None) -> Path | None:
    """The folder of one split of what `save_to_disk` wrote, or None if `folder` is something else."""
    splits = read_json(folder / "dataset_dict.json").get("splits")
    if splits:
        return folder / _chosen(split, splits)
    return folder if "_data_files" in read_json(folder / "state.json") else None


def of_saved(folder: Path) -> Table:
    files = [folder / each["filename"] for each in read_json(folder / "state.json").get("_data_files", ())]
    return of_files(files) if files else Table(iter(()), {}, 0)


def of_name(name: str, subset: str | None, split: str | None, offline: bool) -> tuple[Table, str]:
    """A dataset on the hub or a folder of data files, streamed with its media undecoded, and the split's name."""
    _need("datasets")
    with _library(offline) as datasets:
        splits = _load(datasets, name, subset)
        split = _chosen(split, list(splits))
        dataset = splits[split]
        typed = _typed(dataset.features.to_dict() if dataset.features else {})
        if typed and hasattr(dataset, "decode"):  # otherwise loose files are decoded, turned and encoded again
            dataset = dataset.decode(False)

    def rows() -> Iterator[dict[str, Any]]:
        with _library(offline):
            for row in _rows(dataset.with_format("arrow").iter(_BATCH)):
                yield row | {column: _fetched(row[column]) for column in typed}

    return Table(rows(), typed, getattr(dataset, "num_rows", None)), split


def _load(datasets: Any, name: str, subset: str | None) -> Any:
    builder = datasets.load_dataset_builder(name, subset)
    if type(builder).__name__ == "Cache":  # the hub is out of reach, and an earlier job left the dataset here
        return builder.as_dataset()
    return builder.as_streaming_dataset()


@contextlib.contextmanager
def _library(offline: bool) -> Iterator[Any]:
    """`datasets`, kept from importing torch, which it does only for the sake of `DataLoader`."""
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
    """A file in the hub's repository or inside an archive has a path that only `datasets` can open."""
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
    """A file's schema, batches and number of rows. It is not mapped, so what was read does not stay resident."""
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
    """Lists have been written as `[feature]`, and as a `Sequence` or a `List` with a `feature`."""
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
