"""Checks a dataset row's videos and sounds, and counts their tokens."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...core.images import Size
from ...media.settings import read_json
from ...media.sound.geometry import SoundHeader, SoundSettings, plan_sound
from ...media.video.geometry import VideoHeader, VideoSettings, frame_size, sampled_frames, tubelet_counts
from .columns import Source
from .decoding import LONGEST_SOUND, Decoder, File
from .files import BadFile, ImageHeader, as_bad_file, label
from .findings import Finding
from .models import FRAME
from .rows import DatasetRow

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

    def judge(self, row: DatasetRow, decoder: Decoder) -> Assessment:
        videos = [(self._video, [source]) for source in row.media["video"]] + [(self._frames, row.frames)]
        sounds = [(self._sound, [source]) for source in row.media["sound"]]
        findings, generator, learner = [], 0, 0
        for kind, items in (("video", videos if row.frames else videos[:-1]), ("sound", sounds)):
            for index, (judge, sources) in enumerate(items):
                try:
                    with as_bad_file():
                        judged = judge(sources, decoder)
                except ValueError as error:
                    judged = Assessment([Finding(error.code if isinstance(error, BadFile) else "refused", str(error))])
                about: dict[str, Any] = {kind: index, "source": label(sources[0])}
                findings += [dataclasses.replace(finding, **about) for finding in judged.findings]
                generator, learner = generator + judged.generator, learner + judged.learner
        return Assessment(findings, generator, learner)

    def _video(self, sources: list[Source], decoder: Decoder) -> Assessment:
        header = decoder.header(File("video", sources[0]), VideoHeader)
        return self._sized(len(sampled_frames(header, decoder.video)), (header.height, header.width))

    def _frames(self, frames: list[Source], decoder: Decoder) -> Assessment:
        sizes = set()
        for index, frame in enumerate(frames):
            try:
                sizes.add(decoder.header(File("image", frame), ImageHeader).stored_size)
            except BadFile as error:
                raise BadFile(error.code, f"frame {index} ({label(frame)}): {error}") from None
        if len(sizes) > 1:
            raise ValueError("its frames are not all of one size")
        return self._sized(len(frames), sizes.pop())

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
            findings = [Finding("video-resized", detail, generator_tokens=sum(runs[0]), learner_tokens=sum(runs[1]))]
        return Assessment(findings, *(sum(counts) + FRAME * len(counts) for counts in runs))

    def _sound(self, sources: list[Source], decoder: Decoder) -> Assessment:
        header = decoder.header(File("sound", sources[0]), SoundHeader)
        plan = plan_sound(header, self.sound or SoundSettings())
        seconds = header.samples / header.rate
        if self.deaf:
            raise ValueError("the model's config has no `sound_config`, so it takes no sound")
        if seconds > LONGEST_SOUND:
            raise ValueError(f"it lasts {seconds:.0f} s, and the generator decodes {LONGEST_SOUND} s by default")
        if self.sound is None:
            return Assessment([])
        findings = []
        if len(plan.clips) > 1:
            detail = f"the generator cuts its {seconds:.1f} s into {len(plan.clips)} clips, and the learner does not"
            findings.append(Finding("cut", detail, generator_tokens=plan.tokens))
        return Assessment(findings, plan.tokens + FRAME, plan.tokens + FRAME)
