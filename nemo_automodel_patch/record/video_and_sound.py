"""A record's entries for a video and for a sound, and their stored form."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..core.images import Size
from .level import Level
from .measure import CHANNELS, SUMS
from .sound_settings import SoundSettings
from .video_settings import VideoSettings


def check_evidence(entry: Any) -> None:
    """Raises `ValueError` unless an entry's digests and fingerprint have their form."""
    for digest in (entry.source, entry.checksum):
        if digest is not None and not re.fullmatch("[0-9a-f]{16}", digest):
            raise ValueError(f"a source digest or a checksum is 16 hexadecimal digits, not {digest!r}")
    if entry.fingerprint is not None and len(entry.fingerprint) != CHANNELS * SUMS:
        raise ValueError(f"a fingerprint has {CHANNELS * SUMS} numbers, not {len(entry.fingerprint)}")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of a video's pixels or a sound's mel features. The fields mean what they do in `ImageRecord`."""

    kind: ClassVar[str]

    source: str | None = None
    fingerprint: tuple[int, ...] | None = None
    captured: bool = False
    checksum: str | None = field(default=None, compare=False)
    sealed: bool = field(default=False, compare=False)
    repaired: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        check_evidence(self)
        entries, size = self.shape
        if not all(isinstance(number, int) for number in (*size, *(self.fingerprint or ()))) or min(entries, *size) < 1:
            raise ValueError(f"a {self.kind} cannot be shaped {entries} by {size}")

    @property
    def shape(self) -> tuple[int, Size]:
        """The number of its entries in the learner's tensor, and its size there."""
        raise NotImplementedError

    @property
    def level(self) -> Level:
        return Level.earned(self.captured, self.source, self.fingerprint, self.checksum)


@dataclass(frozen=True, kw_only=True)
class VideoRecord(Evidence):
    """One processed video.

    Attributes:
        frames: the number of each frame in its file.
        frame_ms: a frame's timestamp in the prompt is its number times this.
        size: the (height, width) in pixels of each frame.
    """

    kind = "video"

    frames: tuple[int, ...]
    frame_ms: int
    size: Size
    settings: VideoSettings

    @property
    def shape(self) -> tuple[int, Size]:
        return held_frames(len(self.frames), self.settings.tubelet), self.size


@dataclass(frozen=True, kw_only=True)
class SoundRecord(Evidence):
    """One processed sound. `clips` has the number of samples in each of its clips, at the settings' rate."""

    kind = "sound"

    clips: tuple[int, ...]
    settings: SoundSettings

    @property
    def shape(self) -> tuple[int, Size]:
        return len(self.clips), (sum(samples // self.settings.hop for samples in self.clips), self.settings.mel_bins)


def unrecorded_video(frames: int, size: Size, tubelet: int) -> VideoRecord:
    """Holds the place of a video of which only the shape is known, among videos that have entries."""
    return VideoRecord(frames=tuple(range(frames)), frame_ms=0, size=size, settings=VideoSettings(tubelet=tubelet))


def held_frames(frames: int, tubelet: int) -> int:
    """In `num_frames`, 1 means an image. So a lone frame is held twice, which is what the encoder makes of it."""
    return 2 if frames == 1 < tubelet else frames


def to_fields(entry: Evidence) -> dict[str, Any]:
    return {"kind": entry.kind, **dataclasses.asdict(entry)}


def from_fields(fields: dict[str, Any]) -> VideoRecord | SoundRecord:
    """Raises `KeyError`, `TypeError` or `ValueError` for fields that `to_fields` did not make."""
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in dict(fields).items()}
    kind, settings = fields.pop("kind"), fields.pop("settings")
    if kind == VideoRecord.kind:
        return VideoRecord(**fields, settings=VideoSettings(**settings))
    return SoundRecord(**fields, settings=SoundSettings(**settings))
