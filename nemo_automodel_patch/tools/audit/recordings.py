"""Checks a dataset row's videos and sounds from their headers, and counts their tokens."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...core.images import Size
from ...media.image.settings import WHITE
from ...media.settings import read_json
from ...media.sound import sources as sound_sources
from ...media.sound.geometry import SoundSettings, plan_sound
from ...media.video import sources as video_sources
from ...media.video.geometry import VideoSettings, frame_size, sampled_frames, tubelet_counts
from .columns import Source
from .files import Files, as_bad_file, decode, finding_code, label, read_header
from .findings import Finding
from .models import FRAME
from .rows import DatasetRow

LONGEST_SOUND = 600  # seconds; the generator's default limit on a file
# The learner's settings, by their names in a video processor's file and in a recipe's `data`.
LEARNER_KEYS = {
    "video_target_num_patches": "target_patches",
    "video_maintain_aspect_ratio": "keep_aspect",
    "video_temporal_patch_size": "tubelet",
}


class Assessment(NamedTuple):
    """Findings, and how many tokens the media take in the generator and in the learner, framing tokens included."""

    findings: list[Finding]
    generator: int = 0
    learner: int = 0


class _Refused(ValueError):
    pass


@dataclass(frozen=True)
class Recordings:
    """How a model takes video and sound. With the defaults nothing is counted, and files need only be readable.

    Attributes:
        video: the generator's settings and the learner's.
        deaf: whether the model is known to take no sound.
    """

    video: tuple[VideoSettings, VideoSettings] | None = None
    sound: SoundSettings | None = None
    deaf: bool = False

    @classmethod
    def of_omni(cls, folder: Path, sampling: Mapping[str, Any], stated: Mapping[str, Any]) -> Self:
        """Reads a checkpoint's files, with the generator's `sampling` and the `LEARNER_KEYS` of a recipe."""
        config = read_json(folder / "config.json")
        generator = VideoSettings.from_config(config, **sampling)
        processor = {
            **read_json(folder / "preprocessor_config.json"),
            **read_json(folder / "video_preprocessor_config.json"),
            **(read_json(folder / "processor_config.json").get("video_processor") or {}),
            **stated,
        }
        own = {name: processor[key] for key, name in LEARNER_KEYS.items() if processor.get(key) is not None}
        video = generator, dataclasses.replace(generator, **own)
        if config.get("sound_config") or config.get("audio_config"):
            return cls(video, SoundSettings.from_config(config))
        return cls(video, deaf=True)

    def judge(self, row: DatasetRow, files: Files, decodes: bool = False) -> Assessment:
        each = list(self._each(row, files, decodes))
        findings = [finding for judged in each for finding in judged.findings]
        return Assessment(findings, sum(judged.generator for judged in each), sum(judged.learner for judged in each))

    def _each(self, row: DatasetRow, files: Files, decodes: bool) -> Iterator[Assessment]:
        videos = row.media["video"]
        work: list[tuple[str, int, Any, Any]] = [
            ("video", index, self._video, each) for index, each in enumerate(videos)
        ]
        work += [("video", len(videos), self._frames, row.frames)] if row.frames else []
        work += [("sound", index, self._sound, each) for index, each in enumerate(row.media["sound"])]
        for kind, index, judge, source in work:
            try:
                with as_bad_file():
                    judged = judge(source, files)
                    if decodes:
                        _decode(kind, source, files)
            except ValueError as error:
                code = "refused" if isinstance(error, _Refused) else finding_code(error)
                judged = Assessment([Finding(code, str(error))])
            about: dict[str, Any] = {kind: index, "source": label(source[0] if isinstance(source, list) else source)}
            yield judged._replace(findings=[dataclasses.replace(finding, **about) for finding in judged.findings])

    def _video(self, source: Source, files: Files) -> Assessment:
        settings = self.video[0] if self.video else VideoSettings()
        header = video_sources.header(files.content(source), settings)
        return self._sized(len(sampled_frames(header, settings)), (header.height, header.width))

    def _frames(self, frames: list[Source], files: Files) -> Assessment:
        sizes = []
        for frame in frames:
            try:
                sizes.append(read_header(frame, files, background=None).stored_size)
            except ValueError as error:
                raise type(error)(f"frame {len(sizes)} ({label(frame)}): {error}") from None
        if len(set(sizes)) > 1:
            raise _Refused("its frames are not all of one size")
        return self._sized(len(frames), sizes[0])

    def _sized(self, frames: int, size: Size) -> Assessment:
        if self.video is None:
            return Assessment([])
        sizes = [frame_size(*size, settings) for settings in self.video]
        runs = [tubelet_counts(frames, each, settings) for each, settings in zip(sizes, self.video, strict=True)]
        findings = []
        if sizes[0] != sizes[1] or runs[0] != runs[1]:
            generator, learner = ("{} runs at {}x{} pixels".format(len(runs[side]), *sizes[side]) for side in (0, 1))
            detail = f"its {frames} frames become {generator} in the generator and {learner} in the learner"
            detail += " (height x width)"
            findings.append(
                Finding("video-resized", detail, generator_tokens=sum(runs[0]), learner_tokens=sum(runs[1]))
            )
        return Assessment(findings, *(sum(counts) + FRAME * len(counts) for counts in runs))

    def _sound(self, source: Source, files: Files) -> Assessment:
        header = sound_sources.header(files.content(source))
        plan = plan_sound(header, self.sound or SoundSettings())
        seconds = header.samples / header.rate
        if self.deaf:
            raise _Refused("the model's config has no `sound_config`, so it takes no sound")
        if seconds > LONGEST_SOUND:
            raise _Refused(f"it lasts {seconds:.0f} s, and the generator decodes {LONGEST_SOUND} s by default")
        if self.sound is None:
            return Assessment([])
        findings = []
        if len(plan.clips) > 1:
            detail = f"the generator cuts its {seconds:.1f} s into {len(plan.clips)} clips, and the learner does not"
            findings.append(Finding("cut", detail, generator_tokens=plan.tokens))
        return Assessment(findings, plan.tokens + FRAME, plan.tokens + FRAME)


def _decode(kind: str, source: Source | list[Source], files: Files) -> None:
    """Decodes a whole video, its frames or a sound, and keeps nothing. Raises if that fails."""
    if isinstance(source, list):
        for frame in source:
            decode(frame, files, WHITE)
    else:
        (video_sources if kind == "video" else sound_sources).decode_all(files.content(source))
