"""Compares the generator's view of a row with that of the checkpoint's own processor."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..core.fit import Item, fit
from ..core.images import Size
from ..core.runs import Tokens, find_runs
from ..errors import AlignmentError
from ..families.nemotron_omni import NemotronOmni
from ..record.image_settings import MERGE, Grid, ImageSettings, learner_settings, read_json
from ..rollout import sources
from ..rollout.geometry import RESERVED_TOKENS, candidates, plan, plan_unshared
from . import headers
from .dataset import Row

MISMATCHES = ("resized", "rotated", "transparent", "normalisation", "placeholders")  # the other codes are faults


@dataclass(frozen=True)
class Finding:
    """`image` counts from 0 within its row. `context` is a `max_model_len` from which on the finding is gone."""

    line: int
    code: str
    detail: str
    image: int | None = None
    source: str | None = None
    generator_tokens: int | None = None
    learner_tokens: int | None = None
    context: int | None = None


class View(NamedTuple):
    """One image on both sides. The generator's grid is None where a dump's token count leaves it open."""

    source: str
    generator: Grid | None
    learner: Grid


class Verdict(NamedTuple):
    row: Row
    findings: list[Finding]
    views: list[View]  # empty unless every image could be planned


@dataclass
class Summary:
    """`context` avoids every finding that a context can avoid."""

    rows: int = 0
    images: int = 0
    rows_with_findings: int = 0
    rows_by_code: Counter[str] = field(default_factory=Counter)
    context: int | None = None

    def add(self, verdict: Verdict) -> None:
        self.rows += 1
        self.images += len(verdict.row.images)
        self.rows_with_findings += bool(verdict.findings)
        self.rows_by_code.update(dict.fromkeys((finding.code for finding in verdict.findings), 1))
        self.context = max(filter(None, [self.context, *(each.context for each in verdict.findings)]), default=None)


@dataclass(frozen=True)
class Auditor:
    generator: ImageSettings
    learner: ImageSettings
    tokens: Tokens
    folder: Path  # where relative paths start

    @classmethod
    def for_checkpoint(cls, checkpoint: Path, max_model_len: int, folder: Path) -> "Auditor":
        generator = ImageSettings.from_checkpoint(checkpoint, max_model_len=max_model_len)
        family = NemotronOmni.of_config(read_json(checkpoint / "config.json"))
        return cls(generator, learner_settings(checkpoint), family.tokens["image"], folder)

    def judge(self, row: Row) -> Verdict:
        if row.problem:
            return Verdict(row, [Finding(row.line, "bad-row", row.problem)], [])
        findings, read = [], []
        for index, source in enumerate(row.images):
            try:
                read.append(headers.read(source, self.folder))
            except sources.UNREADABLE as error:
                findings.append(_about(row, index, *_fault(source, error)))
            else:
                findings += [_about(row, index, *difference) for difference in self._pixel_differences(read[-1])]
        if len(read) < len(row.images):  # the images share a budget, so one unknown size leaves all open
            return Verdict(row, findings, [])
        try:
            resized, views = self._geometry(row, read)
        except ValueError as error:
            resized, views = [Finding(row.line, "refused", str(error))], []
        return Verdict(row, sorted(resized + findings, key=lambda finding: finding.image or 0), views)

    def _pixel_differences(self, header: headers.Header) -> Iterator[tuple[str, str]]:
        if header.orientation != 1:
            yield (
                "rotated",
                f"the generator applies its EXIF orientation {header.orientation}, and the learner does not",
            )
        if header.transparent:
            yield "transparent", "the generator lays it over white, and the learner shows the colour underneath"
        statistics = zip(self.generator.mean + self.generator.std, self.learner.mean + self.learner.std, strict=True)
        if any(abs(ours - theirs) > 1e-4 for ours, theirs in statistics):
            yield "normalisation", "the checkpoint's config and its processor give different means or deviations"

    def _geometry(self, row: Row, read: Sequence[headers.Header]) -> tuple[list[Finding], list[View]]:
        sizes = [header.size for header in read]
        wanted = plan_unshared(sizes, self.learner)
        grids: list[Grid | None] = list(predicted := plan(sizes, self.generator))
        counts = [grid.tokens for grid in predicted]
        findings = []

        if row.prompt_ids is not None:  # what happened beats what we predict
            runs = find_runs(row.prompt_ids, self.tokens, has_media=False)
            try:
                fit(runs, [Item(each.tokens, resizable=True) for each in wanted[: row.prompt_images]])
            except AlignmentError as error:
                return [Finding(row.line, "placeholders", f"in `prompt_token_ids`, {error.misfits[0]}")], []
            for index, run in enumerate(runs):
                options = candidates(sizes[index], run.length, self.generator)
                counts[index] = run.length
                grids[index] = options[0] if len(options) == 1 else grids[index] if grids[index] in options else None
        elif (used := sum(counts) + 2 * len(counts)) >= self.generator.max_model_len:
            detail = f"its images alone take {used} tokens of a context of {self.generator.max_model_len}"
            findings.append(Finding(row.line, "refused", detail, context=_room(wanted)))

        different = [index for index, grid in enumerate(grids) if grid != wanted[index]]
        context = self._context(sizes, wanted) if different else None
        for index in different:
            detail = self._resized(sizes[index], counts[index], grids[index], wanted[index])
            numbers = counts[index], wanted[index].tokens, context
            findings.append(Finding(row.line, "resized", detail, index, label(row.images[index]), *numbers))

        stored = plan_unshared([header.stored_size for header in read], self.learner)
        return findings, list(map(View, row.images, grids, stored))

    def _resized(self, size: Size, tokens: int, grid: Grid | None, wanted: Grid) -> str:
        detail = f"{size[0]}x{size[1]} pixels get {tokens} tokens in the generator and {wanted.tokens} in the learner"
        if grid and tokens == wanted.tokens:
            detail += f", as {grid.height}x{grid.width} and {wanted.height}x{wanted.width} patches"
        options = len(candidates(size, tokens, self.generator))
        if options > 1:
            return f"{detail}; several grids fit, so only a captured record can repair it"
        return detail if options else f"{detail}; no grid of this image has that count"

    def _context(self, sizes: Sequence[Size], wanted: Sequence[Grid]) -> int | None:
        """None if the sizes differ for another reason, such as the generator's cache or different limits."""
        if plan(sizes, self.generator) == wanted:
            return None
        # From the second length on, no single image is limited by the context.
        length = max(_room(wanted), self.generator.max_num_patches // MERGE**2 + RESERVED_TOKENS + 1)
        return length if plan(sizes, dataclasses.replace(self.generator, max_model_len=length)) == wanted else None


def label(source: str) -> str:
    """A short name for a source."""
    if sources.is_inline(source):
        return "a data URL"
    return source if len(source) <= 200 else f"{source[:100]}...{source[-97:]}"


def _room(grids: Sequence[Grid]) -> int:
    """A context that holds these images in their frames."""
    return sum(grid.tokens + 2 for grid in grids) + RESERVED_TOKENS


def _about(row: Row, index: int, code: str, detail: str) -> Finding:
    return Finding(row.line, code, detail, index, label(row.images[index]))


def _fault(source: str, error: BaseException) -> tuple[str, str]:
    if isinstance(error, headers.Oversized):
        return "oversized", str(error)
    return "remote" if sources.is_remote(source) else "unreadable", getattr(error, "strerror", None) or str(error)
