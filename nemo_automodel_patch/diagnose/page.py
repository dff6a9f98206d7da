"""Renders the diagnosis as one self-contained HTML page, with inline SVG plots."""

import math
from collections.abc import Iterator

from .. import pages
from . import tables, verdict
from .report import BREAKDOWNS
from .tables import Report

_LOWEST = 1e-3  # errors are drawn by the logarithm of what they have above 1


def render(report: Report) -> str:
    found, notes = report["verdict"], [f"Note: {note}" for note in report["notes"]]
    texts = [*notes, f"{tables.overview(report)} {tables.LEGEND}"]
    return pages.document(f"Log-prob error: {found['code']}", found, texts, _plots(report), tables.tables(report))


def _plots(report: Report) -> Iterator[str]:
    steps, labels = report["steps"], list(tables.step_names(report).values())
    limit = math.exp(verdict.Judge(report["healthy_error"]).limit)
    for title, name, line in (
        ("Typical error by step", "typical_error", ("limit", limit)),
        ("NeMo-RL's error by step", "error", ("healthy", report["healthy_error"])),
    ):
        series: pages.Series = {
            "with media": (pages.ORANGE, [step["with_media"][name] for step in steps]),
            "without media": (pages.BLUE, [step["without_media"][name] for step in steps]),
        }
        yield pages.plot(title, labels, series, _LOWEST, base=1, line=line)
    for name in ("images", "image_tokens", "turn"):
        classes = report["by"][name]
        if len(classes) > 1:
            series = {"all steps": (pages.GREY, [each["typical_error"] for each in classes.values()])}
            title = f"Typical error by {BREAKDOWNS[name]}"
            yield pages.plot(title, list(classes), series, _LOWEST, base=1, line=("limit", limit))
