"""Decodes each distinct file of a dataset once, in worker processes, and keeps a short description of it."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar, cast

from ...media.sound import sources as sound_sources
from ...media.sound.geometry import SoundHeader
from ...media.video import sources as video_sources
from ...media.video.geometry import VideoHeader, VideoSettings
from ..workers import parallel_map
from .columns import Source
from .files import BadFile, Files, ImageHeader, as_bad_file, read_header
from .findings import Finding
from .rows import DatasetRow

LONGEST_SOUND = 600  # seconds; the generator's default limit on a file
MOST_FILES, MOST_ROWS, MOST_BYTES = 64, 512, 2**22  # in a batch


class File(NamedTuple):
    kind: str
    source: Source
    background: tuple[int, ...] | None = None  # of an image, unless its transparency is dropped


Description = ImageHeader | VideoHeader | SoundHeader | Finding
Header = TypeVar("Header", ImageHeader, VideoHeader, SoundHeader)
RowFiles = tuple[DatasetRow, list[File]]


@dataclass
class Decoder:
    """Knows files by a 64-bit hash of their name or embedded content, so that it holds neither."""

    files: Files
    video: VideoSettings
    known: dict[int, Description] = field(default_factory=dict)
    _shared: dict[Description, Description] = field(default_factory=dict)  # most files are described alike

    def header(self, file: File, kind: type[Header]) -> Header:
        """Returns what a decoded file was found to be, or raises `BadFile`."""
        if isinstance(known := self.known[hash(file)], Finding):
            raise BadFile(known.code, known.detail)
        return cast(Header, known)

    def decoded(self, rows: Iterable[RowFiles], workers: int) -> Generator[DatasetRow, None, None]:
        """Yields the rows in order, each once all its files are known."""
        waiting, claimed = deque[tuple[list[DatasetRow], list[File]]](), set[int]()

        def tasks() -> Iterator[list[File]]:
            batch, new, size = list[DatasetRow](), list[File](), 0
            for row, files in rows:
                batch.append(row)
                size += sum(map(len, row.texts)) + 8 * len(row.prompt_ids or ())
                for file in files:
                    size += len(file.source)
                    if hash(file) not in self.known and hash(file) not in claimed:
                        claimed.add(hash(file))
                        new.append(file)
                # Batches start small, so that a short dataset of large files is shared too.
                if len(new) > min(len(self.known) // 64, MOST_FILES) or len(batch) >= MOST_ROWS or size >= MOST_BYTES:
                    waiting.append((batch, new))
                    yield new
                    batch, new, size = [], [], 0
            waiting.append((batch, new))
            yield new

        with contextlib.closing(parallel_map(partial(_describe_all, self.files, self.video), tasks(), workers)) as done:
            for descriptions in done:
                batch, new = waiting.popleft()
                for file, description in zip(new, descriptions, strict=True):
                    claimed.remove(hash(file))
                    self.known[hash(file)] = self._shared.setdefault(description, description)
                yield from batch


def _describe_all(files: Files, video: VideoSettings, batch: list[File]) -> list[Description]:
    return [_describe(files, video, file) for file in batch]


def _describe(files: Files, video: VideoSettings, file: File) -> Description:
    try:
        if file.kind == "image":
            return read_header(file.source, files, file.background)
        with as_bad_file():
            content = files.content(file.source)
            if file.kind == "video":
                video_sources.decode_all(content)
                return video_sources.header(content, video)
            sound = sound_sources.header(content)
            if sound.samples <= LONGEST_SOUND * sound.rate:  # a longer one is refused as it is
                sound_sources.decode_all(content)
            return sound
    except ValueError as error:
        return Finding(error.code if isinstance(error, BadFile) else "unreadable", str(error))
