"""Renders the diagnosis as one self-contained HTML page, with inline SVG plots."""

import html
import math
import re
from collections.abc import Iterator, Sequence

from ..errors import printable
from . import tables, verdict
from .report import BREAKDOWNS
from .tables import Report, Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 68rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.3rem; margin: .3rem 0 } h2 { font-size: 1.05rem; margin: 1.8rem 0 .4rem }
header { border-left: 6px solid #b42318; background: #f6f8fa; padding: .6rem 1.2rem; overflow-wrap: anywhere }
header.healthy { border-color: #1a7f37 } header.too-little-evidence { border-color: #6e7781 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 0 2rem }
.table { max-height: 32rem; overflow: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4; white-space: nowrap }
th { position: sticky; top: 0; background: #fff }
tr > :first-child, .prose tr > :last-child { text-align: left } .prose td:last-child { white-space: normal }
svg { width: 100%; font-size: 12px } .grid { stroke: #e4e8ec } .limit { stroke: #1a7f37; stroke-dasharray: 5 4 }
"""
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 520, 250, 60, 30, 225
_WITH, _WITHOUT, _ALL = "#c2570c", "#0b62c4", "#57606a"
_LOWEST = 1e-3  # errors are drawn by the logarithm of what they have above 1
_MOST_LABELS = 8

Series = dict[str, tuple[str, Sequence[float | None]]]  # by name: a colour, and an error for each label


def render(report: Report) -> str:
    found = report["verdict"]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>Log-prob error: {_text(found['code'])}</title><style>{_STYLE}</style>",
        f'<header class="{found["code"]}"><h1>Verdict: {_text(found["headline"])}</h1>',
        f"<p>{_text(found['reason'])}</p><p><b>Next:</b> {_prose(found['next'])}</p></header>",
        *(f"<p><b>Note:</b> {_prose(note)}</p>" for note in report["notes"]),
        f"<p>{_text(tables.overview(report))} {_prose(tables.LEGEND)}</p>",
        '<div class="plots">',
        *_plots(report),
        "</div>",
        *map(_table, tables.tables(report)),
        "</html>",
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    return html.escape(printable(text))


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", _text(text))


def _table(table: Table) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in table.header)
    body = "\n".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    opening = f'<h2>{_text(table.title)}</h2><div class="table"><table class="{"prose" * table.prose}">'
    return f"{opening}<tr>{head}</tr>\n{body}</table></div>"


def _plots(report: Report) -> Iterator[str]:
    steps, labels = report["steps"], list(tables.step_names(report).values())
    limit = math.exp(verdict.Judge(report["healthy_error"]).limit)
    for title, name, line in (
        ("Typical error by step", "typical_error", ("limit", limit)),
        ("NeMo-RL's error by step", "error", ("healthy", report["healthy_error"])),
    ):
        series: Series = {
            "with media": (_WITH, [step["with_media"][name] for step in steps]),
            "without media": (_WITHOUT, [step["without_media"][name] for step in steps]),
        }
        yield _plot(title, labels, series, line)
    for name in ("images", "image_tokens", "turn"):
        classes = report["by"][name]
        if len(classes) > 1:
            series = {"all steps": (_ALL, [each["typical_error"] for each in classes.values()])}
            yield _plot(f"Typical error by {BREAKDOWNS[name]}", list(classes), series, ("limit", limit))


def _plot(title: str, labels: Sequence[str], series: Series, line: tuple[str, float]) -> str:
    """Draws each series of errors over `labels`. `line` is the name and the value of a reference level."""
    largest = max([line[1], *(value for _, values in series.values() for value in values if value)])
    low, high = round(math.log10(_LOWEST)), math.floor(math.log10(largest - 1)) + 1
    high = max(high, low + 1)

    def x(index: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT) * (index + 0.5) / len(labels), 1)

    def y(error: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(max(error - 1, _LOWEST)) - low) / (high - low), 1)

    def level(error: float, style: str) -> str:
        return f'<path class="{style}" d="M{_LEFT} {y(error)}H{_WIDTH}"/>'

    marks = []
    for power in range(low, high + 1, math.ceil((high - low) / _MOST_LABELS)):
        error = 1 + 10.0**power
        tick = f"{'≤' * (power == low)}{error:g}" if power < 3 else f"1e{power}"
        marks += [level(error, "grid"), f'<text x="{_LEFT - 6}" y="{y(error) + 4}" text-anchor="end">{tick}</text>']
    for index in range(0, len(labels), math.ceil(len(labels) / _MOST_LABELS)):
        marks.append(
            f'<text x="{x(index)}" y="{_BOTTOM + 18}" text-anchor="middle">{_text(labels[index][-10:])}</text>'
        )
    marks.append(level(line[1], "limit"))

    legend = [f'<tspan fill="#1a7f37">- - {line[0]} {line[1]:.3f}</tspan>']
    for name, (colour, values) in series.items():
        points = [(index, value) for index, value in enumerate(values) if value]
        if not points:
            continue
        legend.append(f'<tspan dx="16" fill="{colour}">● {name}</tspan>')
        path = " ".join(f"{x(index)},{y(value)}" for index, value in points)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        for index, value in points:
            tip = f"<title>{_text(labels[index])}: {tables.figure(value)}</title>"
            radius = 3 if len(labels) < 60 else 1.2
            marks.append(f'<circle cx="{x(index)}" cy="{y(value)}" r="{radius}" fill="{colour}">{tip}</circle>')
    marks.append(f'<text x="{_LEFT}" y="14">{"".join(legend)}</text>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{_text(title)}">'
    return f"<section><h2>{_text(title)}</h2>{opening}{''.join(marks)}</svg></section>"
