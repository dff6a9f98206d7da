"""Streams the rows of a CSV file or of a WebDataset's tar. `datasets` needs all rows to be like the first few."""

import csv
import re
import tarfile
from collections.abc import Iterator
from itertools import chain, groupby, zip_longest
from typing import IO, Any, TextIO

from .columns import shown_kind
from .json_files import MAX_ROW, note_encoding, parsed_row

_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


def csv_rows(text: TextIO, usual: str, quirks: set[str]) -> Iterator[dict[str, Any]]:
    """Yields the rows under the header, whose most frequent separator counts. `usual` is the one its suffix means."""
    header = next((line for line in text if line.strip() and not re.fullmatch(r"sep=.\s*", line)), "")
    separator = max(usual + ",;\t|", key=header.count)
    if separator != usual:
        quirks.add(f"its columns are separated by {separator!r}")
    csv.field_size_limit(MAX_ROW)
    records = csv.reader(chain([header], text, ["\n"]), delimiter=separator, skipinitialspace=True)
    names, cells = next(records), []
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"its header has `{repeated[0]}` twice; give each column a name of its own")
    for cells in records:
        note_encoding("".join(cells), quirks)
        if any(cell for name, cell in zip_longest(names[1:], cells[1:]) if not name):
            fix = f"the header must be the first line, and text with {separator!r} must be quoted"
            raise ValueError(f"line {records.line_num} has a cell under no header: {fix}")
        if len(cells) > 1 or "".join(cells).strip():
            values = (int(cell) if _NUMBER.fullmatch(cell) else cell for cell in cells)
            yield dict(zip(names, values, strict=False))
    if cells:  # the empty line that was added has become part of a cell
        raise ValueError("a quotation mark is never closed, so the rows after it cannot be told apart")


def tar_rows(file: IO[bytes], typed: dict[str, str]) -> Iterator[dict[str, Any] | ValueError]:
    """Yields a row for each run of files that differ only in their suffixes. Adds the media's suffixes to `typed`."""
    try:
        with tarfile.open(fileobj=file, mode="r|*", ignore_zeros=True) as archive:
            # Hidden files, such as those that macOS adds, belong to no sample.
            named = ((re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]+)", member.name), member) for member in archive)
            parts = (
                (name[1], name[2], archive.extractfile(member)) for name, member in named if name and member.isfile()
            )
            for key, sample in groupby(parts, key=lambda part: part[0]):
                row = {suffix: content.read() for _, suffix, content in sample if content}
                typed.update({suffix: kind for suffix in row if (kind := shown_kind(f".{suffix}"))})
                notes = parsed_row(row.pop("json", b"{}").decode("utf-8-sig", "replace"))
                text = row.pop("txt", b"").decode(errors="replace") or None
                notes = {"messages": notes} if isinstance(notes, list) else notes
                yield {"id": key, "text": text, **notes, **row} if isinstance(notes, dict) else notes
    except tarfile.TarError as error:
        raise ValueError(f"it cannot be read as a tar: {error}") from None
