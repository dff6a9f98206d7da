"""Renders the diagnosis as one self-contained HTML page, with inline SVG plots."""

import contextlib
from collections.abc import Iterator
from typing import Any

from PIL import ImageOps

from ...media.image import sources
from .. import pages
from . import tables
from .report import BREAKDOWNS
from .tables import Report

_LOWEST = 1e-3  # errors are drawn by the logarithm of what they have above 1
_MOST_PICTURES = 3  # of a row
_PICTURE_SIZE = 520, 250  # as large as a plot


def render(report: Report) -> str:
    found, notes = report["verdict"], [f"Note: {note}" for note in report["notes"]]
    texts = [*notes, f"{tables.overview(report)} {tables.LEGEND}"]
    return pages.document(
        f"Log-prob error: {found['code']}", found, texts, [*_plots(report), *_pictures(report)], tables.tables(report)
    )


def _plots(report: Report) -> Iterator[str]:
    steps, labels = report["steps"], list(tables.step_names(report).values())
    limit, judged = report["typical_limit"], [step["judged"] for step in steps]

    def series(name: str, of: list[Any]) -> pages.Series:
        colours = {"with_media": pages.ORANGE, "without_media": pages.BLUE}
        return {side.replace("_", " "): (colour, [each[side][name] for each in of]) for side, colour in colours.items()}

    typical, healthy = series("typical_error", judged), ("healthy", report["healthy_error"])
    yield pages.plot("Typical error by step, with masked rows", labels, typical, _LOWEST, 1, ("limit", limit))
    yield pages.plot("Share of rows that are wrong", labels, series("share_of_wrong_rows", judged), _LOWEST)
    yield pages.plot("Share of tokens with a large error", labels, series("share_of_large_errors", judged), _LOWEST**2)
    yield pages.plot("NeMo-RL's error by step", labels, series("error", steps), _LOWEST, 1, healthy)
    for name in ("images", "image_tokens", "turn", "position"):
        classes = report["by"][name]
        if len(classes) > 1:
            pooled: pages.Series = {"all steps": (pages.GREY, [each["typical_error"] for each in classes.values()])}
            title = f"Typical error by {BREAKDOWNS[name]}"
            yield pages.plot(title, list(classes), pooled, _LOWEST, base=1, line=("limit", limit))


def _pictures(report: Report) -> Iterator[str]:
    """The worst rows' images, where their files are at hand."""
    names = tables.step_names(report)
    for row in report["worst"] + report["worst_masked"]:
        for file in row["media"][:_MOST_PICTURES]:
            with contextlib.suppress(*sources.UNREADABLE), sources.opened(file) as image:
                caption = (
                    f"Step {names[row['file']]}, index {row['index']}, error {tables.figure(row['error'])}: {file}"
                )
                yield pages.figure(ImageOps.contain(sources.as_vllm_takes(image), _PICTURE_SIZE), caption)
