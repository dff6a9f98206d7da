"""Sums up one dump, which is one step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import count
from ..families.placeholders import Placeholder
from . import dump, media
from .evidence import Collector, Evidence
from .sums import Measure

_SPIKE = 5.0  # a token that is off by a factor of 150
_LAST_TURN = 8  # later turns are counted with it


class Class(NamedTuple):
    """One line of a breakdown, such as the rows with two images."""

    breakdown: str
    rank: int
    label: str


WITH_MEDIA, WITHOUT_MEDIA = Class("media", 1, "with media"), Class("media", 0, "without media")


@dataclass
class Step:
    """The measures hold only tokens that were trained on. The evidence holds the masked rows too."""

    path: Path
    rows: int = 0
    masked_rows: int = 0
    trained: Measure = field(default_factory=Measure)
    spikes: int = 0
    classes: dict[Class, Measure] = field(default_factory=lambda: defaultdict(Measure))
    evidence: Evidence = field(default_factory=Evidence)
    worst: list[dict[str, Any]] = field(default_factory=list)
    worst_masked: list[dict[str, Any]] = field(default_factory=list)
    families: set[str] = field(default_factory=set)
    oddities: Counter[str] = field(default_factory=Counter)  # by the keys of `report._ODDITIES`
    cut: str | None = None


def read(path: Path, known: Sequence[Placeholder], healthy_gap: float, worst: int) -> Step:
    """Keeps the `worst` rows that were trained on, and as many masked ones."""
    step, collector = Step(path), Collector(healthy_gap)
    learner_scored = generator_scored = False
    try:
        for row in dump.rows(path):
            step.rows += 1
            step.masked_rows += row.masked
            # Under top-k or top-p, NeMo-RL zeroes a masked row's log-probs.
            if not row.positions.size or (row.masked and not row.learner.any()):
                continue
            learner_scored |= bool(row.learner.any())
            generator_scored |= bool(row.generator.any())
            items = media.items(row, known)
            collector.add(row, items[0].start if items else None)
            _add(step, row, items, worst)
    except dump.CutOff:
        step.cut = f"{path} is cut off after {count(step.rows, 'whole row')}."
    if not step.rows and not step.cut:
        step.cut = f"{path} is empty."
    if learner_scored != generator_scored:
        oddity = "no learner" if generator_scored else "no generator"
        return Step(path, step.rows, step.masked_rows, oddities=Counter([oddity]), cut=step.cut)
    step.evidence = collector.result()
    return step


def _add(step: Step, row: dump.Row, items: list[media.Item], worst: int) -> None:
    d = row.differences()
    measure = Measure.of(d)
    step.families.update(item.family for item in items)
    step.oddities["no ids"] += not row.ids.size
    step.oddities["not finite"] += int((~np.isfinite(row.learner) | ~np.isfinite(row.generator)).sum())

    listed = step.worst_masked if row.masked else step.worst
    if len(listed) < worst or (listed and measure.error_sum / measure.tokens > listed[-1]["error"]):
        listed.append(_entry(step.path, row, items, measure))
        listed[:] = by_falling_error(listed)[:worst]
    if row.masked:
        return

    step.trained += measure
    step.spikes += int((np.abs(d) > _SPIKE).sum())
    for each in _classes(row, items):
        step.classes[each] += measure
    turns = np.split(d, np.flatnonzero(np.diff(row.positions) > 1)[: _LAST_TURN - 1] + 1)
    for turn, part in enumerate(turns, 1):
        step.classes[Class("turn", turn, f"{turn}{'+' if turn == _LAST_TURN else ''}")] += Measure.of(part)


def by_falling_error(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: -entry["error"])


def _classes(row: dump.Row, items: list[media.Item]) -> Iterator[Class]:
    yield WITH_MEDIA if items else WITHOUT_MEDIA
    for kind in {item.kind for item in items}:
        yield Class("kind", 0, kind)
    images = [item.tokens for item in items if item.kind == "image"]
    if images:
        yield _doubling("images", len(images)) if len(images) > 4 else Class("images", len(images), str(len(images)))
        yield _doubling("image_tokens", max(images))
    if row.agent:
        yield Class("agent", 0, row.agent)


def _doubling(breakdown: str, number: int) -> Class:
    """5-8, 9-16, 17-32 and so on."""
    top = 1 << (number - 1).bit_length()
    return Class(breakdown, top, f"{top // 2 + 1}-{top}" if top > 2 else str(top))


def _entry(path: Path, row: dump.Row, items: list[media.Item], measure: Measure) -> dict[str, Any]:
    furthest = np.abs(row.differences()).argmax()
    return {
        "file": str(path),
        "step": dump.step_of(path),
        "index": row.index,
        "line": row.line,
        **{name: value for name, value in measure.figures().items() if name != "rows"},
        "media_tokens": [item.tokens for item in items],
        "worst_position": int(row.positions[furthest]),
        "text": row.excerpt(),
    }
