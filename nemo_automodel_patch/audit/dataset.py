"""Reads the images of each row of a JSON Lines file, one line at a time."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

MAX_LINE = 2**29  # characters; a hundred phone photos as data URLs fit

_ENVELOPES = ("responses_create_params", "body", "request")
_CONVERSATIONS = ("messages", "input", "prompt", "conversations", "conversation")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image_url", "image", "url", "path")


@dataclass
class Row:
    """One request or rollout. A dump's `prompt_ids` are the last that it holds, and cover `prompt_images` images."""

    line: int
    images: list[str] = field(default_factory=list)
    prompt_ids: list[int] | None = None
    prompt_images: int = 0
    problem: str | None = None


def rows(file: io.BufferedReader) -> Iterator[Row]:
    """Every line that is not blank. A bad one comes with its `problem`; a file that is not JSON Lines raises."""
    first = True
    for number, line in enumerate(_lines(_text(file)), start=1):
        if line is None:
            yield Row(number, problem=f"the line is longer than {MAX_LINE:,} characters")
        elif line := line.strip().lstrip("\ufeff"):  # joined files have a BOM in mid-stream
            if first and line in ("[", "{", "[{"):
                raise ValueError("this is indented JSON, not JSON Lines; `jq -c '.[]'` makes one line of each row")
            first = False
            yield _row(number, line)


def _text(file: io.BufferedReader) -> TextIO:
    stream: Any = file
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    start = stream.peek(4)
    if start.startswith((b"PAR1", b"PK\x03\x04", b"ARRO", b"\x28\xb5\x2f\xfd")):
        raise ValueError("this is a Parquet, Arrow, ZIP or zstd file, not JSON Lines")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, "utf-16", errors="replace")
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")  # only the paths need to be readable


def _lines(text: TextIO) -> Iterator[str | None]:
    """None for a line that is too long, which is skipped in pieces."""
    try:
        while line := text.readline(MAX_LINE + 1):
            if len(line) <= MAX_LINE or line.endswith("\n"):
                yield line
                continue
            while line and not line.endswith("\n"):
                line = text.readline(2**20)
            yield None
    except (EOFError, zlib.error) as error:
        raise ValueError(f"the compressed file is damaged: {error}") from None


def _row(number: int, line: str) -> Row:
    row = Row(number)
    try:
        _read(json.loads(line, strict=False), row)
    except json.JSONDecodeError as error:
        return Row(number, problem=f"not valid JSON: {error.msg} (column {error.colno})")
    except RecursionError:
        return Row(number, problem="its JSON is nested too deeply")
    except ValueError as error:
        return Row(number, problem=str(error))
    return row


def _read(content: Any, row: Row) -> None:
    if isinstance(content, list):
        if not all(isinstance(message, dict) and {"role", "type"} & message.keys() for message in content):
            raise ValueError("a list must hold messages; for a JSON array of rows, run `jq -c '.[]'` first")
        content = {"messages": content}
    if not isinstance(content, dict):
        raise ValueError("a row must be a JSON object")
    request = next((content[key] for key in _ENVELOPES if isinstance(content.get(key), dict)), content)
    given = [request[key] for key in _CONVERSATIONS if request.get(key) is not None]
    column = next((content[key] for key in ("images", "image") if key in content), None)
    if not given and not {"images", "image"} & content.keys():
        raise ValueError(f"it has no `messages`, `input`, `prompt` or `images`; its keys are {list(content)[:8]}")

    # Hugging Face's layout keeps the sources in a column, and marks their places with parts that have none.
    spare = list(map(_source, column if isinstance(column, list) else [column] if column else []))
    conversation = next((value for value in map(_parsed, given) if isinstance(value, list | dict)), [])
    _walk(conversation, row, spare)
    row.images = row.images or spare
    _note_ids(content, row)
    if isinstance(response := content.get("response"), dict):
        _walk(response.get("output"), row, spare)


def _parsed(conversation: Any) -> Any:
    """Exports from tables keep a conversation as JSON within a string."""
    if isinstance(conversation, str) and conversation.startswith("[{"):
        try:
            return json.loads(conversation, strict=False)
        except json.JSONDecodeError:
            return conversation
    return conversation


def _walk(value: Any, row: Row, spare: list[str]) -> None:
    if isinstance(value, list):
        for item in value:
            _walk(item, row, spare)
    elif isinstance(value, dict):
        _note_ids(value, row)
        if value.get("type") in _IMAGE_TYPES or (
            "type" not in value and (value.get("image_url") or value.get("image"))
        ):
            sourced = any(value.get(key) for key in (*_SOURCE_KEYS, "source"))
            row.images.append(spare.pop(0) if spare and not sourced else _source(value))
        else:
            _walk([value.get("content"), value.get("output")], row, spare)


def _source(value: Any) -> str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    if isinstance(value, dict):
        if isinstance(data := value.get("data") or value.get("bytes"), str):
            return f"data:;base64,{data}"
        if found := next((value[key] for key in (*_SOURCE_KEYS, "source") if value.get(key)), None):
            return _source(found)
    raise ValueError("an image has no path or URL")


def _note_ids(holder: dict[str, Any], row: Row) -> None:
    if ids := holder.get("prompt_token_ids"):
        if not isinstance(ids, list) or not all(type(token) is int for token in ids):
            raise ValueError("`prompt_token_ids` must be a list of whole numbers")
        row.prompt_ids, row.prompt_images = ids, len(row.images)
