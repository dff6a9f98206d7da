"""Finds the columns of a row that hold images, video or sound: by a flag, by their type, or by their names."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...media.files import is_inline, is_remote

Source = str | bytes  # a path, a URL, or a file's content

KINDS = ("image", "video", "sound")
MOST_SPACES = 2  # in what is taken for a file's name although there is no such file
_WORDS = {
    "image": "image|img|picture|photo|screenshot",
    "video": "video",
    "sound": "audio|sound|wav|speech",
}
_SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic"),
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    "sound": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac"),
}
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # PNG, JPEG, GIF, and WebP or WAV
_SOURCE_KEYS = (
    "image_url",
    "image",
    "video_url",
    "video",
    "audio_url",
    "audio",
    "input_audio",
    "url",
    "path",
    "source",
    "value",
)

# Datasets often give one image several times: its content, its path, and the URL that it came from.
# Of each kind, only the columns with the first of these ranks are read.
_EMBEDDED, _PLAINLY_NAMED, _PATH, _URL, _SUFFIX_ONLY = range(5)


class Found(NamedTuple):
    """The media of one kind that a row's columns hold."""

    sources: list[Source]
    read: list[str]  # the columns that they came from
    passed_over: list[str]  # other columns that look like media of this kind


@dataclass(frozen=True)
class Columns:
    """What is known of a dataset's columns before a row is read.

    Attributes:
        named: for each kind, the columns that the user named. No other is then read. A dot leads into an object.
        typed: for each column that the dataset's schema declares as media, its kind.
        aliases: for a column that the trainer knows by another name, that name.
        exists: whether a name leads to a file. That tells a name with many spaces from a sentence.
    """

    named: Mapping[str, list[str]] = field(default_factory=dict)
    typed: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    exists: Callable[[str], bool] = os.path.isfile

    def find(self, row: Mapping[str, Any]) -> dict[str, Found]:
        """Returns the media in `row` by kind. A kind is present if it has a column, even an empty one.

        Raises:
            ValueError: a column that must hold media holds something else.
        """
        if self.named:
            return self._find_named(row)
        ranked: dict[str, list[tuple[int, str, list[Any]]]] = {}
        for name, value in _flat(row):
            values = _listed(value)
            kind, rank = self._judge(name, values)
            if kind:
                ranked.setdefault(kind, []).append((rank, name, values))
        return {kind: _best(kind, columns) for kind, columns in ranked.items()}

    def _find_named(self, row: Mapping[str, Any]) -> dict[str, Found]:
        found = {}
        for kind, names in self.named.items():
            present = [name for name in names if _cell(row, name) is not _ABSENT]
            if present:
                values = [value for name in present for value in _listed(_cell(row, name))]
                found[kind] = Found([source_of(value, kind) for value in values], present, [])
        return found

    def _judge(self, name: str, values: list[Any]) -> tuple[str | None, int]:
        """Returns the kind of media that a column holds, or None, and the column's rank."""
        if name in self.typed:
            return self.typed[name], _EMBEDDED
        kind, plain, locates = _named_kind(name)
        if not values:
            return kind if plain or locates else None, _PATH
        first = values[0]
        if isinstance(first, dict):
            first = _inner(first)
        if isinstance(first, bytes):
            return kind or shown_kind(first), _EMBEDDED
        if kind != "image" and isinstance(first, str) and first.replace("-", "").replace("_", "").isalnum():
            plain = _is_base64(first)  # otherwise it is the id of the video that a frame came from
        if plain and not isinstance(first, bool | int | float):
            return kind, _PLAINLY_NAMED
        if not isinstance(first, str):
            return None, 0
        shown = shown_kind(first)
        # A value deep in a row is often an answer or a note, and one with many spaces a sentence.
        is_name = (kind or "." not in name) and (locates or first.count(" ") <= MOST_SPACES)
        if shown and not (is_name or is_inline(first) or is_remote(first) or self.exists(first.strip())):
            shown = None
        if kind and is_remote(first):
            return kind, _URL
        if kind and (shown or locates or _is_base64(first)):
            return shown or kind, _PATH
        return shown, _SUFFIX_ONLY


def source_of(value: Any, kind: str = "image") -> Source:
    """Returns the path, URL or bytes in a cell or in a message's part. Raises `ValueError` if it has none."""
    if isinstance(value, dict):
        value = _inner(value)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{'an' if kind == 'image' else 'a'} {kind} has no path or URL")
    return f"data:;base64,{value}" if _is_base64(value) else value.strip()


def has_source(part: Mapping[str, Any]) -> bool:
    return _inner(part) is not None


def parsed(value: Any) -> Any:
    """Parses a string that holds a JSON list, as exports from tables do. Returns any other value as it is."""
    if isinstance(value, str) and value.startswith(("[{", '["', "[]")):
        try:
            return json.loads(value, strict=False)
        except json.JSONDecodeError:
            return value
    return value


def _inner(holder: Mapping[str, Any]) -> Any:
    content = holder.get("data") or holder.get("bytes")
    if isinstance(content, bytes):
        return content
    if isinstance(content, str):
        return content if is_inline(content) else f"data:;base64,{content}"
    for key in _SOURCE_KEYS:
        value = holder.get(key)
        value = _inner(value) if isinstance(value, dict) else value
        if value:
            return value
    return None


def _best(kind: str, columns: list[tuple[int, str, list[Any]]]) -> Found:
    """Reads the filled columns of the best rank. A mere suffix, as in an id, loses even to an empty column."""
    filled = [column for column in columns if column[2]]
    best = min((rank for rank, _, _ in filled), default=_SUFFIX_ONLY)
    if best == _SUFFIX_ONLY and len(filled) < len(columns):
        return Found([], [], [])
    found = Found([], [], [])
    for rank, name, values in filled:
        if rank == best:
            found.sources.extend(source_of(value, kind) for value in values)
            found.read.append(name)
        elif rank != _SUFFIX_ONLY:
            found.passed_over.append(name)
    return found


def _flat(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        is_media = isinstance(value, dict) and (_named_kind(name)[1] or {"bytes", "path"} <= value.keys())
        if isinstance(value, dict) and not is_media:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


_ABSENT = object()


def _cell(row: Mapping[str, Any], name: str) -> Any:
    if name in row:
        return row[name]
    outer, _, inner = name.partition(".")
    return _cell(row[outer], inner) if isinstance(row.get(outer), dict) else _ABSENT


def _listed(value: Any) -> list[Any]:
    value = parsed(value)
    if isinstance(value, list):
        if value and isinstance(value[0], list):
            return [each for inner in value for each in _listed(inner)]
        return [each for each in value if each is not None]
    return [] if value is None or value == "" or value != value else [value]  # pandas writes NaN for an empty cell


@functools.lru_cache(maxsize=1024)
def _named_kind(name: str) -> tuple[str | None, bool, bool]:
    """Returns the kind that a column's name suggests, whether it says nothing else, and whether it says "path"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name.rpartition(".")[2]).lower().strip()
    locates = re.search(r"\b(path|file|file ?name|filepath|url|uri)s?$", words) is not None
    for kind, pattern in _WORDS.items():
        if re.search(rf"\b({pattern})s?\d*\b", words):
            plain = "." not in name and re.fullmatch(rf"({pattern})s? ?\d*", words) is not None
            return kind, plain, locates
    return None, False, locates


def shown_kind(text: Source) -> str | None:
    """Returns the kind that a file's start, a data URL or a suffix shows."""
    if isinstance(text, bytes):
        return "image" if text.startswith(_IMAGE_STARTS) else None
    if is_inline(text):
        return {"image": "image", "video": "video", "audio": "sound"}.get(text[5:10].lower())
    ending = text[-8:].rstrip().lower()
    for kind, suffixes in _SUFFIXES.items():
        if ending.endswith(suffixes) and "\n" not in text:
            return kind
    return None


def _is_base64(text: str) -> bool:
    return text.startswith(_BASE64_STARTS) and len(text) > 64 and "." not in text[-8:]
