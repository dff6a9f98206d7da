"""Compares the generator's view of a row with that of the checkpoint's own processor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..core.fit import Item, fit
from ..core.images import Size
from ..core.runs import find_runs
from ..errors import AlignmentError, count
from ..record.image_settings import WHITE, Grid
from . import headers, lengths, rows
from .columns import Columns, Source
from .files import Files, label
from .findings import Finding, Summary, Verdict, View
from .loaders import Loader
from .models import FRAME, Model, room
from .recordings import Judged, Recordings
from .rows import Record, Row


@dataclass(frozen=True)
class Job:
    """The run that a dataset is meant for.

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
    """Judges the rows of one dataset. It holds no state, so each worker can have a copy.

    Attributes:
        template: text that the trainer adds to each prompt.
        keeps_views: whether a verdict holds its images, to be shown later.
    """

    job: Job
    files: Files
    columns: Columns = field(default_factory=Columns)
    loader: Loader = field(default_factory=Loader)
    template: str = ""
    keeps_views: bool = False

    def judge(self, records: Sequence[Record]) -> tuple[Summary, list[Verdict]]:
        """The counts of these rows, and the verdicts of those that have findings."""
        summary, verdicts = Summary(), []
        for record in records:
            row = rows.read(record, self.columns)
            if not self.loader.adapt(row):
                summary.skipped += 1
                continue
            _tally(summary, row)
            findings, views = ([Finding("bad-row", row.problem)], []) if row.problem else self._findings(row)
            if findings:
                summary.count(findings)
                verdicts.append(Verdict(row.row, row.line, row.id, row.prompt, findings, views))
        return summary, verdicts

    def _findings(self, row: Row) -> tuple[list[Finding], list[View]]:
        has_recordings = row.frames or row.media["video"] or row.media["sound"]
        recordings = self.job.recordings.judge(row, self.files) if has_recordings else Judged([])
        findings, read = [*self._numbers(row), *recordings.findings], []
        for index, source in enumerate(row.images):
            try:
                read.append(self._header(source))
            except ValueError as error:
                findings.append(Finding(headers.code_of(error), str(error), index, label(source)))
            else:
                findings += [Finding(*each, index, label(source)) for each in self._pixel_differences(read[-1])]
        if len(read) < len(row.images):  # the images may share a budget, so one unknown size leaves all open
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

    def _numbers(self, row: Row) -> Iterator[Finding]:
        for kind, files in row.unplaced.items():
            detail = f"its prompt has places for {count(row.places[kind], kind)}, and the row has {files}"
            yield Finding("placeholders", detail)
        refusal = self.loader.refusal(row)
        if refusal:
            yield Finding("refused", refusal)
        for kind, most in self.job.most.items():
            if len(row.media[kind]) > most:
                detail = f"it has {count(len(row.media[kind]), kind)}, and `limit_mm_per_prompt` allows {most}"
                yield Finding("refused", detail)

    def _header(self, source: Source) -> headers.Header:
        """The image as the loader hands it on."""
        loader = self.loader.of(source)
        header = headers.read(source, self.files, None if loader.opaque else self.job.background)
        if loader.exif == "applied":
            return header._replace(stored_size=loader.size or header.size, orientation=1)
        if loader.exif == "dropped":
            return header._replace(stored_size=loader.size or header.stored_size, orientation=1, damaged_exif=False)
        return header

    def _pixel_differences(self, header: headers.Header) -> Iterator[tuple[str, str]]:
        if header.orientation != 1:
            detail = f"the generator applies its EXIF orientation {header.orientation}, and the learner does not"
            yield "rotated", detail
        if header.damaged_exif:
            yield "damaged-exif", "the generator ignores its EXIF block, and transformers and `datasets` fail on it"
        if header.transparent:
            colour = "white" if self.job.background == WHITE else f"the colour {self.job.background}"
            yield "transparent", f"the generator lays it over {colour}, and the learner shows the colour underneath"
        if not self.job.model.normalises_alike():
            yield "normalisation", "the checkpoint's config and its processor give different means or deviations"

    def _geometry(self, row: Row, sizes: list[Size], recordings: Judged) -> tuple[list[Finding], list[Grid | None]]:
        """The findings about sizes and lengths, and the generator's grids."""
        model = self.job.model
        wanted, predicted = model.learner(sizes), model.generator(sizes)
        grids: list[Grid | None] = list(predicted)
        counts = [grid.tokens for grid in predicted]

        if row.prompt_ids is None:
            findings = list(self._lengths(row, predicted, wanted, recordings))
        elif row.frames or row.media["video"]:  # a video's runs have the images' placeholder
            findings = []
        else:  # what happened beats what we predict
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
        self, row: Row, predicted: Sequence[Grid], wanted: Sequence[Grid], recordings: Judged
    ) -> Iterator[Finding]:
        job, texts = self.job, [self.template, *row.texts] if self.template else row.texts
        generator = sum(grid.tokens + FRAME for grid in predicted) + recordings.generator
        learner = sum(grid.tokens + FRAME for grid in wanted) + recordings.learner
        needed = room(wanted) + recordings.generator
        if generator >= job.max_model_len:
            detail = f"its media alone take {generator} tokens of a context of {job.max_model_len}"
            yield Finding("refused", detail, context=needed)
            return
        text = lengths.at_least(job.max_model_len - generator, texts, job.checkpoint)
        if text:
            detail = f"{_parts(text, generator)} fill the context of {job.max_model_len}"
            yield Finding("too-long", detail, context=needed + text.tokens)
        elif job.max_prompt:
            text = lengths.at_least(job.max_prompt - learner, texts, job.checkpoint)
            if text:
                limit = f"`data.max_input_seq_length`, {job.max_prompt}"
                yield Finding("too-long", f"{_parts(text, learner)} reach {limit}, from which on NeMo-RL masks a row")

    def _resized(self, size: Size, tokens: int, grid: Grid | None, wanted: Grid) -> str:
        detail = f"{size[0]}x{size[1]} pixels get {tokens} tokens in the generator and {wanted.tokens} in the learner"
        if grid and tokens == wanted.tokens:
            detail += f", as {grid.height}x{grid.width} and {wanted.height}x{wanted.width} patches"
        options = len(self.job.model.candidates(size, tokens))
        if options > 1:
            return f"{detail}; several grids fit, so only a captured record can repair it"
        return detail if options else f"{detail}; no grid of this image has that count"


def _tally(summary: Summary, row: Row) -> None:
    summary.rows += 1
    summary.images += len(row.images)
    summary.videos += len(row.media["video"]) + bool(row.frames)
    summary.sounds += len(row.media["sound"])
    summary.columns += [name for name in row.columns if name not in summary.columns]
    summary.passed_over += [name for name in row.passed_over if name not in summary.passed_over]
    summary.keys = summary.keys or list(row.keys)


def _parts(text: lengths.Length, media: int) -> str:
    words = f"{count(text.tokens, 'token')} of text"
    if text.estimated:
        words = f"about {words} (the checkpoint has no tokenizer.json)"
    return f"{words} and {media} of media" if media else words
