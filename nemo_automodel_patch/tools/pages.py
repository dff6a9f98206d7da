"""Tables of text, and the self-contained HTML page with inline plots on which a command shows its result."""

import base64
import html
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from ..errors import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 68rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.3rem; margin: .3rem 0 } h2 { font-size: 1.05rem; margin: 1.8rem 0 .4rem }
header { border-left: 6px solid #b42318; background: #f6f8fa; padding: .6rem 1.2rem; overflow-wrap: anywhere }
header.healthy, header.agree { border-color: #1a7f37 }
header.too-little-evidence, header.above-the-limit { border-color: #6e7781 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 0 2rem }
.table { max-height: 32rem; overflow: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4; white-space: nowrap }
th { position: sticky; top: 0; background: #fff }
tr > :first-child, .prose tr > :last-child { text-align: left } .prose td:last-child { white-space: normal }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem }
h1, h2, h3, li, blockquote, figure { overflow-wrap: anywhere }
figure { margin: 1rem 0 } img { max-width: 100%; outline: 1px solid #d8dee4 }
svg { width: 100%; font-size: 12px } .grid { stroke: #e4e8ec } .limit { stroke: #1a7f37; stroke-dasharray: 5 4 }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 520, 250, 60, 30, 225
_MOST_LABELS = 8
ORANGE, BLUE, GREEN, GREY = "#c2570c", "#0b62c4", "#1a7f37", "#57606a"

Series = Mapping[str, tuple[str, Sequence[float | None]]]  # by name: a colour, and a value for each label


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    prose: bool = False  # whether the last column holds words


def page(title: str, parts: Iterable[str]) -> str:
    """Wraps `parts`, which are HTML, in a page that can load nothing from outside itself."""
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{escaped(title)}</title><style>{_STYLE}</style>",
    ]
    return "\n".join([*head, *parts, "</html>"])


def document(
    title: str, verdict: Mapping[str, str], texts: Iterable[str], plots: Iterable[str], tables: Iterable[Table]
) -> str:
    """A page that leads with a verdict's `headline`, `reason` and `next` step. Only the `plots` are taken as HTML."""
    parts = [
        f'<header class="{verdict["code"]}"><h1>Verdict: {escaped(verdict["headline"])}</h1>',
        f"<p>{_prose(verdict['reason'])}</p><p><b>Next:</b> {_prose(verdict['next'])}</p></header>",
        *(f"<p>{_prose(text)}</p>" for text in texts),
        '<div class="plots">',
        *plots,
        "</div>",
        *map(_table, tables),
    ]
    return page(title, parts)


def figure(image: Image.Image, caption: str) -> str:
    """Embeds an RGB image at its own size."""
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt=""><figcaption>{escaped(caption)}</figcaption></figure>'


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped(text))


def _table(table: Table) -> str:
    head = "".join(f"<th>{escaped(cell)}</th>" for cell in table.header)
    body = "\n".join(f"<tr>{''.join(f'<td>{escaped(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    opening = f'<h2>{escaped(table.title)}</h2><div class="table"><table class="{"prose" * table.prose}">'
    return f"{opening}<tr>{head}</tr>\n{body}</table></div>"


def plot(
    title: str,
    labels: Sequence[str],
    series: Series,
    lowest: float,
    base: int = 0,
    line: tuple[str, float] | None = None,
) -> str:
    """Draws each series by the logarithm of what it has above `base`, from `lowest` up. `line` is a named level."""
    drawn = [value for _, values in series.values() for value in values if value is not None]
    largest = max([base + lowest, *drawn, *(line or ())[1:]])
    low, high = round(math.log10(lowest)), math.floor(math.log10(largest - base)) + 1
    high = max(high, low + 1)

    def x(index: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT) * (index + 0.5) / len(labels), 1)

    def y(error: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(max(error - base, lowest)) - low) / (high - low), 1)

    def level(error: float, style: str) -> str:
        return f'<path class="{style}" d="M{_LEFT} {y(error)}H{_WIDTH}"/>'

    marks = []
    for power in range(low, high + 1, math.ceil((high - low) / _MOST_LABELS)):
        error = base + 10.0**power
        tick = f"{'≤' * (power == low)}{error:g}" if power < 3 else f"1e{power}"
        marks += [level(error, "grid"), f'<text x="{_LEFT - 6}" y="{y(error) + 4}" text-anchor="end">{tick}</text>']
    for index in range(0, len(labels), math.ceil(len(labels) / _MOST_LABELS)):
        marks.append(
            f'<text x="{x(index)}" y="{_BOTTOM + 18}" text-anchor="middle">{escaped(labels[index][-10:])}</text>'
        )
    marks += [level(line[1], "limit")] if line else []

    legend = [f'<tspan fill="{GREEN}">- - {line[0]} {line[1]:.3f}</tspan>'] if line else []
    for name, (colour, values) in series.items():
        points = [(index, value) for index, value in enumerate(values) if value is not None]
        if not points:
            continue
        legend.append(f'<tspan dx="16" fill="{colour}">● {name}</tspan>')
        path = " ".join(f"{x(index)},{y(value)}" for index, value in points)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        for index, value in points:
            tip = f"<title>{escaped(labels[index])}: {value:.4g}</title>"
            radius = 3 if len(labels) < 60 else 1.2
            marks.append(f'<circle cx="{x(index)}" cy="{y(value)}" r="{radius}" fill="{colour}">{tip}</circle>')
    marks.append(f'<text x="{_LEFT}" y="14">{"".join(legend)}</text>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escaped(title)}">'
    return f"<section><h2>{escaped(title)}</h2>{opening}{''.join(marks)}</svg></section>"
