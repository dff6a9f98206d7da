"""Formats the report's figures as tables of text, for both the terminal and the HTML page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import count
from ..pages import Table
from .report import BREAKDOWNS

Report = dict[str, Any]
_MEANS = ("error", "typical", "mismatch KL")
LEGEND = (
    "The figures are over the tokens that were trained on. `error` is NeMo-RL's token_mult_prob_error, which one token "
    "can dominate. `typical` is its geometric mean, with each token capped at a factor of e."
)


def overview(report: Report) -> str:
    found = f" Placeholders: {', '.join(report['families'])}." if report["families"] else ""
    error, typical, kl = _means(report["trained"])
    means = f" Error {error}, typical {typical}, mismatch KL {kl}." if report["trained"]["tokens"] else ""
    size = f"{count(report['rows'], 'row')} in {count(len(report['steps']), 'dump')}"
    return f"{size}, {report['masked_rows']} of them masked.{found}{means}"


def tables(report: Report) -> Iterator[Table]:
    names = step_names(report)
    header = ("step", "rows", "masked", *_MEANS, "typical with media", "without", "verdict")
    yield Table("By step", header, [(names[each["file"]], *_step(each)) for each in report["steps"]], prose=True)

    for name, title in BREAKDOWNS.items():
        classes = report["by"][name]
        if len(classes) > 1 or (classes and name not in ("kind", "turn", "agent")):
            rows = [(label, str(each["rows"]), str(each["tokens"]), *_means(each)) for label, each in classes.items()]
            yield Table(f"By {title}", ("", "rows", "tokens", *_MEANS), rows)

    header = ("step", "index", "tokens", *_MEANS, "worst at", "media tokens", "files and text")
    for name, title in (("worst", "The worst rows"), ("worst_masked", "The worst masked rows")):
        if report[name]:
            yield Table(title, header, [(names[each["file"]], *_row(each)) for each in report[name]], prose=True)


def step_names(report: Report) -> dict[str, str]:
    """Returns each file's label: its step number, or as much of its path as tells it from the others."""
    files = [each["file"] for each in report["steps"]]
    numbers = [str(each["step"]) for each in report["steps"]]
    for names in (numbers, [Path(file).name for file in files], [str(Path(*Path(file).parts[-2:])) for file in files]):
        if "None" not in names and len(set(names)) == len(files):
            return dict(zip(files, names, strict=True))
    return dict(zip(files, files, strict=True))


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if value < 1000 else f"{value:.1e}"


def _means(figures: dict[str, Any]) -> tuple[str, str, str]:
    kl = figures["mismatch_kl"]
    return figure(figures["error"]), figure(figures["typical_error"]), "-" if kl is None else f"{kl:.1e}"


def _step(step: dict[str, Any]) -> tuple[str, ...]:
    sides = (figure(step[name]["typical_error"]) for name in ("with_media", "without_media"))
    return str(step["rows"]), str(step["masked_rows"]), *_means(step["trained"]), *sides, step["verdict"]


def _row(row: dict[str, Any]) -> tuple[str, ...]:
    runs = row["media_tokens"]
    media = "+".join(map(str, runs)) if len(runs) <= 3 else f"{sum(runs)} in {len(runs)}"
    about = f"[{', '.join(row['media'][:3])}{', ...' * (len(row['media']) > 3)}] " * bool(row["media"]) + row["text"]
    return str(row["index"]), str(row["tokens"]), *_means(row), str(row["worst_position"]), media or "-", about
