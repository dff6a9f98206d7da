"""Compares what the generator makes of each row with what the checkpoint's own processor makes of it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.fit import Item, fit
from ...core.images import Size
from ...core.runs import find_runs
from ...errors import AlignmentError, count
from ...media.image.settings import WHITE, Grid
from . import rows
from .columns import MOST_SPACES, Columns, Source
from .decoding import Decoder, File
from .files import BadFile, ImageHeader, label
from .findings import Finding, RowFindings, View
from .loaders import Loader
from .models import FRAME, Model, room
from .recordings import Assessment, Recordings
from .rows import DatasetRow, RawRow

BYTES_PER_TOKEN = 4  # about what English gets; used only where a checkpoint has no tokenizer.json
LEAST_RESPONSE = 64  # tokens
_LONGEST_TOKEN = 128  # characters


@dataclass(frozen=True)
class AuditedJob:
    """The model and the limits of the training job that a dataset is audited for.

    Attributes:
        max_model_len: the generator's context.
        max_prompt: the length from which on the trainer masks a prompt, if it has such a limit.
        most: for each kind of media, how many the generator takes in one request.
        background: the colour that the generator lays transparent images over.
    """

    checkpoint: Path
    model: Model
    max_model_len: int
    max_prompt: int | None = None
    most: Mapping[str, int] = field(default_factory=dict)
    background: tuple[int, ...] = WHITE
    recordings: Recordings = field(default_factory=Recordings)


@dataclass(frozen=True)
class Auditor:
    """Judges the rows of one dataset.

    Attributes:
        template: text that the trainer adds to each prompt.
        keeps_views: whether a row's findings keep its images, for the HTML page.
    """

    job: AuditedJob
    decoder: Decoder
    columns: Columns = field(default_factory=Columns)
    loader: Loader = field(default_factory=Loader)
    template: str = ""
    keeps_views: bool = False

    def judge(self, row: DatasetRow) -> RowFindings:
        return RowFindings(row, [], []) if row.skipped else RowFindings(row, *self._findings(row))

    def read(self, raw: RawRow) -> tuple[DatasetRow, list[File]]:
        """Returns a row, and the files that must be decoded before it is judged."""
        row = rows.read(raw, self.columns)
        row.skipped = not self.loader.adapt(row)
        if row.skipped:
            return row, []
        files = [*map(self._image, row.images), *(File("image", frame) for frame in row.frames)]
        return row, files + [File(kind, source) for kind in ("video", "sound") for source in row.media[kind]]

    def _image(self, source: Source) -> File:
        return File("image", source, None if self.loader.of(source).opaque else self.job.background)

    def _findings(self, row: DatasetRow) -> tuple[list[Finding], list[View]]:
        if row.problem:
            return [Finding("bad-row", row.problem)], []
        recordings = self.job.recordings.judge(row, self.decoder)
        findings, read = [*self._numbers(row), *self._unread(row), *recordings.findings], []
        for index, source in enumerate(row.images):
            try:
                read.append(self._loaded(self.decoder.header(self._image(source), ImageHeader), self.loader.of(source)))
            except BadFile as error:
                findings.append(Finding(error.code, str(error), index, label(source)))
            else:
                findings += [Finding(*each, index, label(source)) for each in self._pixel_differences(read[-1])]
        if len(read) < len(row.images):  # the images may share a budget, so all sizes are needed
            return findings, []
        try:
            resized, grids = self._geometry(row, [header.size for header in read], recordings)
        except ValueError as error:
            return [Finding("refused", str(error)), *findings], []

        findings = sorted(resized + findings, key=lambda finding: finding.image or 0)
        if not (findings and grids and self.keeps_views):
            return findings, []
        stored = self.job.model.learner([header.stored_size for header in read])
        return findings, list(map(View, row.images, grids, stored))

    def _numbers(self, row: DatasetRow) -> Iterator[Finding]:
        for kind, files in row.unplaced.items():
            detail = f"its prompt has places for {count(row.places[kind], kind)}, and the row has {files}"
            yield Finding("placeholders", detail)
        if refusal := self.loader.refusal(row):
            yield Finding("refused", refusal)
        for kind, most in self.job.most.items():
            if len(row.media[kind]) > most:
                detail = f"it has {count(len(row.media[kind]), kind)}, and `limit_mm_per_prompt` allows {most}"
                yield Finding("refused", detail)

    def _unread(self, row: DatasetRow) -> Iterator[Finding]:
        for place, value in row.unread:
            # A name that leads to no file is more likely an id or a sentence, unless the row has nothing else.
            if self.decoder.files.has(value) or (not row.has_media and str(value).count(" ") <= MOST_SPACES):
                yield Finding("unread", f"`{place}` looks like media ({label(value)}), and was not audited")

    def _loaded(self, header: ImageHeader, loader: Loader) -> ImageHeader:
        """Returns an image's header as it is after the dataset's loader."""
        if loader.exif == "applied":
            return header._replace(stored_size=loader.size or header.size, orientation=1)
        if loader.exif == "dropped":
            return header._replace(stored_size=loader.size or header.stored_size, orientation=1, damaged_exif=False)
        return header

    def _pixel_differences(self, header: ImageHeader) -> Iterator[tuple[str, str]]:
        if header.orientation != 1:
            detail = f"the generator applies its EXIF orientation {header.orientation}, and the learner does not"
            yield "rotated", detail
        if header.damaged_exif:
            yield "damaged-exif", "the generator ignores its EXIF block, and transformers and `datasets` fail on it"
        if header.transparent:
            colour = "white" if self.job.background == WHITE else f"the colour {self.job.background}"
            yield "transparent", f"the generator lays it over {colour}, and the learner shows the colour underneath"
        if header.lost:
            yield header.lost
        if not self.job.model.normalises_alike():
            yield "normalisation", "the checkpoint's config and its processor give different means or deviations"

    def _geometry(
        self, row: DatasetRow, sizes: list[Size], recordings: Assessment
    ) -> tuple[list[Finding], list[Grid | None]]:
        """Returns the findings about image sizes and prompt length, and the generator's grids."""
        model = self.job.model
        wanted, predicted = model.learner(sizes), model.generator(sizes)
        grids: list[Grid | None] = list(predicted)
        counts = [grid.tokens for grid in predicted]

        row.tokens = len(row.prompt_ids) if row.prompt_ids else None
        if row.prompt_ids is None:
            findings = list(self._lengths(row, predicted, wanted, recordings))
        elif row.frames or row.media["video"]:  # a video's runs have the images' placeholder
            findings = []
        else:  # a dump's ids show what the generator really did
            findings, runs = [], find_runs(row.prompt_ids, model.tokens, has_media=False)
            try:
                fit(runs, [Item(each.tokens, resizable=True) for each in wanted[: row.prompt_images]])
            except AlignmentError as error:
                return [Finding("placeholders", f"in `prompt_token_ids`, {error.misfits[0]}")], []
            for index, run in enumerate(runs):
                options = model.candidates(sizes[index], run.length)
                counts[index] = run.length
                if grids[index] not in options:
                    grids[index] = options[0] if len(options) == 1 else None

        different = [index for index, grid in enumerate(grids) if grid != wanted[index]]
        context = model.context(sizes) if different else None
        for index in different:
            detail = self._resized(sizes[index], counts[index], grids[index], wanted[index])
            numbers = counts[index], wanted[index].tokens, context
            findings.append(Finding("resized", detail, index, label(row.images[index]), *numbers))
        return findings, grids

    def _lengths(
        self, row: DatasetRow, predicted: Sequence[Grid], wanted: Sequence[Grid], recordings: Assessment
    ) -> Iterator[Finding]:
        job = self.job
        generator = sum(grid.tokens + FRAME for grid in predicted) + recordings.generator
        learner = sum(grid.tokens + FRAME for grid in wanted) + recordings.learner
        needed = room(wanted) + recordings.generator
        row.tokens = generator + sum(map(len, [self.template, *row.texts])) // BYTES_PER_TOKEN
        response = min(LEAST_RESPONSE, job.max_model_len // 16)
        if generator >= job.max_model_len:
            detail = f"its media alone take {generator} tokens of a context of {job.max_model_len}"
            yield Finding("refused", detail, context=needed)
            return
        if text := self._overlong_text(row, generator, job.max_model_len):
            yield Finding(
                "too-long",
                f"{text[1]} fill the context of {job.max_model_len}",
                context=needed + text[0] + LEAST_RESPONSE,
            )
        elif job.max_prompt and (text := self._overlong_text(row, learner, job.max_prompt)):
            limit = f"`data.max_input_seq_length`, {job.max_prompt}"
            yield Finding("too-long", f"{text[1]} reach {limit}, from which on NeMo-RL masks a row")
        elif text := self._overlong_text(row, generator, job.max_model_len - response):
            detail = f"{text[1]} leave a response no more than {response} of the context's {job.max_model_len}"
            yield Finding("no-room", detail, context=needed + text[0] + LEAST_RESPONSE)

    def _overlong_text(self, row: DatasetRow, media: int, limit: int) -> tuple[int, str] | None:
        """If the row's text and `media` tokens reach `limit`, returns the text's tokens and a phrase for both."""
        if (length := sum(map(len, row.texts))) > _LONGEST_TOKEN * limit:  # a tokenizer would take gigabytes
            return length // BYTES_PER_TOKEN, f"{length:,} characters of text"
        content = "\n".join([self.template, *row.texts] if self.template else row.texts).encode(errors="replace")
        if len(content) + media < limit:  # no token is shorter than a byte, so most rows need no tokenizer
            return None
        if (tokenizer := tokenizer_in(self.job.checkpoint / "tokenizer.json")) is not None:
            tokens = len(tokenizer.encode(content.decode(), add_special_tokens=False))
            words = f"{count(tokens, 'token')} of text"
        else:
            tokens = max(len(content) // BYTES_PER_TOKEN, len(content.split()))
            words = f"about {count(tokens, 'token')} of text (the checkpoint has no tokenizer.json)"
        return (tokens, f"{words} and {media} of media" if media else words) if tokens + media >= limit else None

    def _resized(self, size: Size, tokens: int, grid: Grid | None, wanted: Grid) -> str:
        detail = f"{size[0]}x{size[1]} pixels (height x width) get {tokens} tokens in the generator"
        detail += f" and {wanted.tokens} in the learner"
        if grid and tokens == wanted.tokens:
            detail += f", as {grid.height}x{grid.width} and {wanted.height}x{wanted.width} patches"
        if not self.job.model.candidates(size, tokens):
            detail += "; no grid of this image has that count"
        return detail


@functools.lru_cache(maxsize=1)
def tokenizer_in(path: Path) -> Any:
    """The tokenizer in a tokenizer.json, or None if there is no such file."""
    if not path.is_file():
        return None
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it has no type of its own
        raise OSError(f"{path} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
