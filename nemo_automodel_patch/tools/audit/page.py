"""Renders the audit as one self-contained HTML page, with both sides' views of the worst rows."""

import bisect
from collections.abc import Callable, Iterator

from PIL import Image

from ...media.image import sources
from ...media.image.settings import Grid
from .. import pages
from ..pages import escaped
from .auditor import AuditedJob, Auditor
from .files import label, opened_image
from .findings import RowFindings, Summary, View
from .output import conclusion

ROWS, IMAGES_PER_ROW, LONGEST_SIDE = 20, 6, 480

Shown = tuple[str, RowFindings, Auditor]  # a row's place, such as "line 7", and what it takes to draw the row


def keep_if_worst(worst: list[Shown], row: Shown) -> None:
    """Inserts `row` into the sorted list of the rows that differ most. Of equals, the first is kept."""
    bisect.insort(worst, row, key=lambda each: -_severity(each[1]))
    del worst[ROWS:]


def render(title: str, job: AuditedJob, summary: Summary, worst: list[Shown]) -> str:
    parts = [f"<h1>Audit of {escaped(title)}</h1>", *(f"<p>{escaped(line)}</p>" for line in conclusion(summary, job))]
    if summary.rows_with_findings > ROWS:
        parts.append(f"<p>The {ROWS} worst rows follow.</p>")
    for entry in worst:
        parts += _section(*entry)
    return pages.page(f"Audit of {title}", parts)


def _severity(found: RowFindings) -> float:
    """Scores a row: a finding that the page can show counts as 1, and another size as the share of tokens."""
    total = 0.0
    for finding in found.findings:
        if finding.generator_tokens is not None and finding.learner_tokens:
            total += max(0.001, min(1, abs(1 - finding.generator_tokens / finding.learner_tokens)))
        else:
            total += bool(found.views) and finding.image is not None
    return total


def _section(place: str, found: RowFindings, auditor: Auditor) -> Iterator[str]:
    named = "" if found.row.id is None else f", id {found.row.id}"
    yield f"<section>\n<h2>{escaped(place + named)}</h2>\n<blockquote>{escaped(found.row.prompt)}</blockquote>\n<ul>"
    for finding in found.findings:
        where = "" if finding.source is None else f"{finding.item} ({escaped(finding.source)}): "
        yield f"<li>{where}<b>{finding.code}</b>: {escaped(finding.detail)}"
    yield "</ul>"
    affected = sorted({finding.image for finding in found.findings if finding.image is not None})
    for index in affected[:IMAGES_PER_ROW] if found.views else ():
        yield f"<h3>Image {index}: {escaped(label(found.views[index].source))}</h3>"
        try:
            yield _pair(found.views[index], auditor)
        except ValueError as error:  # it has changed, or its server has failed
            yield f"<p>It cannot be decoded: {escaped(str(error))}</p>"
    yield "</section>"


def _pair(view: View, auditor: Auditor) -> str:
    """Draws the generator's and the learner's image at one scale, so that a smaller grid looks smaller."""
    scale = LONGEST_SIDE / max(max(grid[:2]) for grid in (view.generator, view.learner) if grid)

    def figure(side: str, grid: Grid | None, see: Callable[[Image.Image], Image.Image]) -> str:
        if grid is None:
            return f"<figure><figcaption>{side}: its token count does not tell the grid</figcaption></figure>"
        shown = max(1, round(grid.width * scale)), max(1, round(grid.height * scale))
        with opened_image(view.source, auditor.decoder.files) as image:
            picture = see(auditor.loader.of(view.source).hand_on(image))
            picture = picture.resize(shown, Image.Resampling.BICUBIC)
        caption = f"{side}: {grid.height}×{grid.width} patches (height × width), {grid.tokens} tokens"
        return pages.figure(picture, caption)

    background = auditor.job.background
    generator = figure(
        "Generator", view.generator, lambda each: sources.opaque(sources.upright(each), True, background)
    )
    learner = figure("Unpatched learner", view.learner, lambda image: image.convert("RGB"))
    return f'<div class="pair">{generator}{learner}</div>'
