"""Sums up each dump, which is one training step, and builds the run's report from those sums."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import count
from ...families.family import Placeholder
from ..workers import cores, parallel_map
from . import dump, verdict
from .evidence import Collector, GapEvidence, Measure

_LAST_TURN = 8  # later turns are counted with it
VERSION = 1
BREAKDOWNS = {
    "media": "media",
    "kind": "kind of media",
    "images": "images in the row",
    "image_tokens": "tokens of the largest image",
    "turn": "turn",
    "agent": "agent",
}
_ODDITIES = {
    "no learner": (
        "dump",
        "Left out {} in which `prev_logprobs` is all zeros. NeMo-RL does not compute them under "
        "`loss_fn.force_on_policy_ratio`, unless `grpo.seq_logprob_error_threshold` is set.",
    ),
    "no generator": ("dump", "Left out {} in which `generation_logprobs` is all zeros."),
    "no ids": ("row", "Found no `token_ids` in {}, which therefore count as without media."),
    "zeroed": ("token", "The learner's log-prob is 0 at {}. NeMo-RL writes that where top-p or top-k left one out."),
    "not finite": (
        "token",
        f"Found a log-prob that is infinite or no number at {{}}. Each counts as off by {dump.CEILING:g}.",
    ),
}
_WORTH_A_POOL = 2**25  # bytes
_MOST_PROCESSES = 16


class Bucket(NamedTuple):
    """One line of a breakdown, such as the rows with two images."""

    breakdown: str
    rank: int
    label: str


WITH_MEDIA, WITHOUT_MEDIA = Bucket("media", 1, "with media"), Bucket("media", 0, "without media")


@dataclass
class Step:
    """The sums of one dump. The measures cover only tokens that were trained on; `evidence` has masked rows too."""

    path: Path
    rows: int = 0
    masked_rows: int = 0
    trained: Measure = field(default_factory=Measure)
    zeroed: Measure = field(default_factory=Measure)
    buckets: dict[Bucket, Measure] = field(default_factory=lambda: defaultdict(Measure))
    evidence: GapEvidence = field(default_factory=GapEvidence)
    worst: list[dict[str, Any]] = field(default_factory=list)
    worst_masked: list[dict[str, Any]] = field(default_factory=list)
    families: set[str] = field(default_factory=set)
    oddities: Counter[str] = field(default_factory=Counter)  # by the keys of `_ODDITIES`
    cut: str | None = None


def _read_step(path: Path, known: Sequence[Placeholder], healthy_gap: float, worst: int) -> Step:
    """Sums up one dump, and keeps its `worst` rows that were trained on, and as many masked ones."""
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
            runs = dump.media_runs(row, known)
            collector.add(row, runs[0].start if runs else None)
            _add(step, row, runs, worst)
    except dump.CutOff:
        step.cut = f"{path} is cut off after {count(step.rows, 'whole row')}."
    if not step.rows and not step.cut:
        step.cut = f"{path} is empty."
    if learner_scored != generator_scored:
        oddity = "no learner" if generator_scored else "no generator"
        return Step(path, step.rows, step.masked_rows, oddities=Counter([oddity]), cut=step.cut)
    step.evidence = collector.result()
    return step


def _add(step: Step, row: dump.DumpRow, runs: list[dump.MediaRun], worst: int) -> None:
    d = row.differences()
    measure = Measure.of(d)
    step.families.update(run.family for run in runs)
    step.oddities["no ids"] += not row.ids.size
    step.oddities["not finite"] += int((~np.isfinite(row.learner) | ~np.isfinite(row.generator)).sum())

    listed = step.worst_masked if row.masked else step.worst
    if len(listed) < worst or (listed and measure.error_sum / measure.tokens > listed[-1]["error"]):
        listed.append(_entry(row, runs, measure))
        listed[:] = _by_falling_error(listed)[:worst]
    if row.masked:
        return

    step.trained += measure
    zeroed = d[row.zeroed()]
    step.zeroed += Measure.of(zeroed)
    step.oddities["zeroed"] += len(zeroed)
    for each in _buckets(row, runs):
        step.buckets[each] += measure
    turns = np.split(d, np.flatnonzero(np.diff(row.positions) > 1)[: _LAST_TURN - 1] + 1)
    for turn, part in enumerate(turns, 1):
        step.buckets[Bucket("turn", turn, f"{turn}{'+' if turn == _LAST_TURN else ''}")] += Measure.of(part)


def _by_falling_error(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: -entry["error"])


def _buckets(row: dump.DumpRow, runs: list[dump.MediaRun]) -> Iterator[Bucket]:
    yield WITH_MEDIA if runs else WITHOUT_MEDIA
    for kind in {run.kind for run in runs}:
        yield Bucket("kind", 0, kind)
    images = [run.tokens for run in runs if run.kind == "image"]
    if images:
        yield _doubling("images", len(images)) if len(images) > 4 else Bucket("images", len(images), str(len(images)))
        yield _doubling("image_tokens", max(images))
    if row.agent:
        yield Bucket("agent", 0, row.agent)


def _doubling(breakdown: str, number: int) -> Bucket:
    """Returns the bucket for `number` among 5-8, 9-16, 17-32 and so on."""
    top = 1 << (number - 1).bit_length()
    return Bucket(breakdown, top, f"{top // 2 + 1}-{top}" if top > 2 else str(top))


def _entry(row: dump.DumpRow, runs: list[dump.MediaRun], measure: Measure) -> dict[str, Any]:
    furthest = np.abs(row.differences()).argmax()
    return {
        "file": str(row.file),
        "step": dump.step_of(row.file),
        "index": row.index,
        "line": row.line,
        **{name: value for name, value in measure.figures().items() if name != "rows"},
        "media_tokens": [run.tokens for run in runs],
        "media": row.files(),
        "worst_position": int(row.positions[furthest]),
        "text": row.excerpt(),
    }


def read(files: Sequence[Path], known: Sequence[Placeholder], judge: verdict.Judge, worst: int) -> Iterator[Step]:
    """Yields each dump's sums in order. Parsing JSON takes nearly all the time, so large dumps use a pool."""
    read_one = partial(_read_step, known=known, healthy_gap=judge.healthy_gap, worst=worst)
    is_large = sum(file.stat().st_size for each in files for file in dump.files_of(each)) >= _WORTH_A_POOL
    return parallel_map(read_one, files, min(cores(), _MOST_PROCESSES) if is_large else 1)


def build(given: Iterable[Step], judge: verdict.Judge, worst: int) -> dict[str, Any]:
    """Returns the report that `--json` prints. Raises `ValueError` if the steps hold no row at all."""
    steps: list[Step] = []
    lists: dict[str, list[dict[str, Any]]] = {"worst": [], "worst_masked": []}
    for each in given:
        steps.append(each)
        for name, kept in lists.items():
            kept[:] = _by_falling_error(kept + getattr(each, name))[:worst]
            getattr(each, name).clear()
    if not any(each.rows for each in steps):
        raise ValueError(f"there is no row to read: {steps[0].cut}")

    found, chosen = judge.of_run([each.evidence for each in steps])
    trained = sum((each.trained for each in steps), Measure())
    code, reason = judge.in_view_of(found, trained, sum((each.zeroed for each in steps), Measure()))
    if len(chosen) < len(steps) and code == found.code:
        reason = f"This shows in {len(chosen)} of {len(steps)} dumps, first in {steps[chosen[0]].path}. {reason}"
    return {
        "version": VERSION,
        "verdict": {"code": code, "headline": verdict.HEADLINES[code], "reason": reason, "next": verdict.NEXT[code]},
        "healthy_error": judge.healthy_error,
        "rows": sum(each.rows for each in steps),
        "masked_rows": sum(each.masked_rows for each in steps),
        "families": sorted({family for each in steps for family in each.families}),
        "trained": trained.figures(),
        "typical_limit": math.exp(judge.media_limit(sum((steps[index].evidence for index in chosen), GapEvidence()))),
        "steps": [_step(each, judge) for each in steps],
        "by": _breakdowns(steps),
        **lists,
        "notes": list(_notes(steps, found.code)),
    }


def _breakdowns(steps: Sequence[Step]) -> dict[str, dict[str, Any]]:
    buckets: dict[Bucket, Measure] = defaultdict(Measure)
    for each in steps:
        for key, measure in each.buckets.items():
            buckets[key] += measure
    breakdowns: dict[str, dict[str, Any]] = {name: {} for name in BREAKDOWNS}
    for key in sorted(buckets):
        breakdowns[key.breakdown][key.label] = buckets[key].figures()
    return breakdowns


def _step(each: Step, judge: verdict.Judge) -> dict[str, Any]:
    return {
        "file": str(each.path),
        "step": dump.step_of(each.path),
        "rows": each.rows,
        "masked_rows": each.masked_rows,
        "trained": each.trained.figures(),
        "with_media": each.buckets[WITH_MEDIA].figures(),
        "without_media": each.buckets[WITHOUT_MEDIA].figures(),
        "judged": {"with_media": each.evidence.media.figures(), "without_media": each.evidence.text.figures()},
        "verdict": judge.in_view_of(judge.of(each.evidence), each.trained, each.zeroed).code,
    }


def _notes(steps: Sequence[Step], code: str) -> Iterator[str]:
    yield from (each.cut for each in steps if each.cut)
    for name, number in sum((each.oddities for each in steps), Counter[str]()).items():
        noun, sentence = _ODDITIES[name]
        yield sentence.format(count(number, noun))

    evidence = sum((each.evidence for each in steps), GapEvidence())
    if evidence.text.rows and not any(each.families for each in steps):
        yield "Found no media. If the prompts have some, give the id of their placeholder with --placeholder."
    if code == verdict.HEALTHY and (evidence.media.wrong_rows or evidence.text.wrong_rows):
        yield f"{verdict.wrong_rows(evidence)} That is too few to tell from noise."
