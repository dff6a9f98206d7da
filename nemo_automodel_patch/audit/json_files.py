"""Streams the rows of a JSON Lines file or a JSON array."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

from .rows import Line, Problem, Record, is_message

MAX_ROW = 2**29  # characters; a hundred phone photos as data URLs fit

_BLOCK = 2**16
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_INDENTED = re.compile(r"\{[ \t]*\n")
_DECODER = json.JSONDecoder(strict=False)


@contextlib.contextmanager
def records(file: io.BufferedReader) -> Iterator[tuple[Iterator[Record], bool]]:
    """The rows of `file`, and whether each has a line of its own.

    Raises:
        ValueError: the file is of another kind, or so damaged that the next row cannot be found.
    """
    with _decoded(file) as stream:
        text = _Text(stream)
        start = text.start()
        if _INDENTED.match(start):  # objects one after another, as `jq` prints them
            yield _values(text, in_array=False), False
        elif start.startswith("[") and not text.starts_conversation():
            yield _values(text, in_array=True), False
        else:
            yield _lines(text), True


def _decoded(file: io.BufferedReader) -> TextIO:
    stream: Any = file
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    try:
        start = stream.peek(4)
    except (EOFError, zlib.error) as error:
        raise ValueError(f"the compressed file is damaged: {error}") from None
    if start.startswith((b"PAR1", b"ARRO", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
        raise ValueError("this is a ZIP or zstd file, or Parquet or Arrow in a stream; unpack it into a file first")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, "utf-16", errors="replace")
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")  # only the paths need to be readable


class _Text:
    """A stream with a window on its next characters, so that a pipe's form can be told before it is read."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.window, self.position = stream, "", 0

    def start(self) -> str:
        while len(self.window.lstrip()) < 2 and self._widen():
            pass
        return self.window.lstrip()

    def starts_conversation(self) -> bool:
        """Whether the opening bracket is that of a row which is a list of messages."""
        try:
            return is_message(self._decode(self.window.index("[") + 1)[0])
        except ValueError:
            return False

    def next_character(self) -> str:
        """Skips what separates values. Gives "" at the end of the file."""
        while True:
            self.position = _skipped(self.window, self.position)
            if self.position < len(self.window):
                return self.window[self.position]
            self.window, self.position = "", 0
            if not self._widen():
                return ""

    def next_value(self) -> Any:
        if self.position > _BLOCK:
            self.window, self.position = self.window[self.position :], 0
        value, self.position = self._decode(self.position)
        return value

    def lines(self) -> Iterator[str | None]:
        """None for a line that is too long, which is skipped in pieces."""
        *whole, rest = self.window.split("\n")
        self.window = ""
        yield from (line if len(line) <= MAX_ROW else None for line in whole)
        while line := rest + self._read(self._stream.readline, max(MAX_ROW + 1 - len(rest), 1)):
            rest = ""
            if len(line) <= MAX_ROW or line.endswith("\n"):
                yield line
                continue
            while line and not line.endswith("\n"):
                line = self._read(self._stream.readline, _BLOCK)
            yield None

    def _decode(self, position: int) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self.window, _skipped(self.window, position))
            except json.JSONDecodeError as error:
                # A literal or an escape that the window's edge cuts is blamed a few characters before it.
                at_edge = error.msg.startswith("Unterminated string") or error.pos > len(self.window) - 16
                if not at_edge:
                    raise ValueError(f"not valid JSON: {error.msg}: {self.window[error.pos :][:30]!r}") from None
                if len(self.window) - position > MAX_ROW:
                    raise ValueError(f"it is longer than {MAX_ROW:,} characters") from None
                if not self._widen(len(self.window) - position):
                    raise ValueError("the file ends before this row does") from None
            except RecursionError:
                raise ValueError("its JSON is nested too deeply") from None

    def _widen(self, characters: int = 0) -> bool:
        more = self._read(self._stream.read, max(characters, _BLOCK))
        self.window += more
        return bool(more)

    @staticmethod
    def _read(method: Any, characters: int) -> str:
        try:
            return method(characters)
        except (EOFError, zlib.error) as error:
            raise ValueError(f"the compressed file is damaged: {error}") from None


def _skipped(window: str, position: int) -> int:
    between = _BETWEEN.match(window, position)
    return between.end() if between else position


def _lines(text: _Text) -> Iterator[Record]:
    rows = count()
    for number, line in enumerate(text.lines(), start=1):
        if line is None:
            yield Record(next(rows), number, Problem(f"the line is longer than {MAX_ROW:,} characters"))
            continue
        line = line.strip().lstrip("\ufeff")  # joined files have a BOM in mid-stream
        if line:
            yield Record(next(rows), number, Line(line))


def _values(text: _Text, in_array: bool) -> Iterator[Record]:
    if in_array:
        text.position = text.window.index("[") + 1
    for row in count():
        following = text.next_character()
        if in_array and following == "]":
            text.position += 1
            if text.next_character():
                raise ValueError(f"more follows the array's end, after row {row - 1}")
            return
        if not following and in_array:
            raise ValueError(f"the file ends before its array does, after {row} rows")
        if not following:
            return
        try:
            value = text.next_value()
        except ValueError as error:
            raise ValueError(f"row {row}: {error}") from None
        yield Record(row, row + 1, value)
