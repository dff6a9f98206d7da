"""Streams the rows of a JSON Lines file, of a JSON array, or of indented objects one after another."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from typing import Any, TextIO

from .rows import RawRow, is_message

MAX_ROW = 2**29  # characters; a hundred phone photos as data URLs fit

_START = _BLOCK = 2**16  # characters that are read at first, and at a time
_VALUE = re.compile(r"[^\s,\ufeff]")
# Streaming parsers such as ijson refuse NaN, raw tabs and trailing commas, which real datasets have. Python's does not.
_DECODER = json.JSONDecoder(strict=False)


def as_text(file: io.BufferedReader, quirks: set[str]) -> TextIO:
    """Decodes `file`, which may be gzipped or a pipe."""
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    encoding = json.detect_encoding(stream.peek(4))
    if not encoding.startswith("utf-8"):
        quirks.add(f"it is {encoding.upper()}")
    # A path whose bytes are not UTF-8 must keep them, or its file would not be found.
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape" if "utf-8" in encoding else "replace")


def read(text: TextIO, quirks: set[str]) -> tuple[Iterator[RawRow], bool]:
    """Returns the rows of `text`, and whether it is JSON Lines. Raises `ValueError` if the next row cannot be found.

    As they are read, `quirks` gets what a stricter reader would reject.
    """
    start = text.read(_START)
    if opening := re.match(r"\s*\[", start):
        first, start, _ = _decode(text, start, opening.end(), row=0)
        if not is_message(first):  # otherwise each line is a conversation
            return _values(text, start, opening.end(), "]", quirks), False
    elif re.match(r"\s*\{[ \t]*\n", start):  # as `jq` prints them
        return _values(text, start, 0, "", quirks), False
    return _lines(text, start, quirks), True


def _lines(text: TextIO, start: str, quirks: set[str]) -> Iterator[RawRow]:
    readline, rows = partial(text.readline, MAX_ROW + 1), count()
    for number, line in enumerate(chain(io.StringIO(start + readline()), iter(readline, "")), start=1):
        if len(line) > MAX_ROW:
            while line and not line.endswith("\n"):
                line = readline()
            yield RawRow(next(rows), number, ValueError(f"the line is longer than {MAX_ROW:,} characters"))
        elif line := line.strip().lstrip("\ufeff"):  # joined files have a BOM in mid-stream
            note_encoding(line, quirks)
            yield RawRow(next(rows), number, parsed_row(line))


def parsed_row(text: str) -> Any:
    """Returns the value in `text`, or the `ValueError` that says why it has none."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        return ValueError(f"not valid JSON: {error.msg} (column {error.colno})")
    except (RecursionError, ValueError):
        return ValueError("its JSON is nested too deeply, or has too long a number")


def _values(text: TextIO, buffer: str, at: int, closing: str, quirks: set[str]) -> Iterator[RawRow]:
    """Yields the values from `buffer[at:]` and then from `text`, up to `closing`, where "" is the end of the file."""
    for row in count():
        start, (value, buffer, at) = at, _decode(text, buffer, at, row)
        note_encoding(buffer[start:at], quirks)
        commas = buffer.count(",", start, first.start() if (first := _VALUE.search(buffer, start)) else None)
        if commas != bool(row and closing and not isinstance(value, _End)):
            quirks.add("it has a comma too many or too few between its rows")
        if isinstance(value, _End):
            break
        yield RawRow(row, row + 1, value)
        if at > _BLOCK:
            buffer, at = buffer[at:], 0
    if closing and not value:
        raise ValueError(f"the file ends before its array does, after {row} rows")
    if value != closing or _VALUE.search(buffer[at:] + text.read(_START)):
        raise ValueError(f"more follows the array's end, after row {row - 1}")


def note_encoding(text: str, quirks: set[str]) -> None:
    if not text.isascii() and re.search("[\udc80-\udcff]", text):
        quirks.add("it is not UTF-8")


class _End(str):
    """What stands where no value does: "]", or "" at the end of the file."""


def _decode(text: TextIO, buffer: str, at: int, row: int) -> tuple[Any, str, int]:
    """Returns the next value in `buffer[at:]`, the buffer with as much of `text` as that took, and the value's end."""
    while len(buffer) - at <= MAX_ROW:
        if found := _VALUE.search(buffer, at):
            try:
                value, end = (_End("]"), found.end()) if found[0] == "]" else _DECODER.raw_decode(buffer, found.start())
                return value, buffer, end
            except json.JSONDecodeError as error:
                # A literal or an escape that the buffer's end cuts is blamed a few characters before that end.
                if error.pos < len(buffer) - 16 and not error.msg.startswith("Unterminated string"):
                    raise ValueError(f"row {row}: not valid JSON: {error.msg}: {buffer[error.pos :][:30]!r}") from None
            except RecursionError:
                raise ValueError(f"row {row}: its JSON is nested too deeply") from None
        if not (more := text.read(max(len(buffer) - at, _BLOCK))):
            if found:
                raise ValueError(f"row {row}: the file ends before this row does")
            return _End(), buffer, at
        buffer += more
    raise ValueError(f"row {row}: it is longer than {MAX_ROW:,} characters")
