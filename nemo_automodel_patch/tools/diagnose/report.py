"""Sums up each dump, which is one training step, and builds the run's report from those sums."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import count
from ...families.family import Placeholder
from ...logprobs import verdict
from ...logprobs.evidence import Collector, Evidence, Side
from ...logprobs.rollouts import CEILING
from ..workers import cores, parallel_map
from . import dump
from .figures import EDGES, ByLabel, Measure, per_token, places

_LAST_TURN = 8  # later turns are counted with it
_WORST_TOKENS = 10
VERSION = 1
BREAKDOWNS = {
    "media": "media",
    "kind": "kind of media",
    "images": "images in the row",
    "image_tokens": "tokens of the largest image",
    "turn": "turn",
    "agent": "agent",
    "position": "position in the answer",
    "edge": "place in the turn",
    "token": "token id, for those that carry most of the error",
}
_CARRIERS = {"position": "The answers' position {}", "edge": "The turns' {}", "token": "The token {}"}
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
        f"Found a log-prob that is infinite or no number at {{}}. Each counts as off by {CEILING:g}.",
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
    buckets: dict[Bucket, Measure] = field(default_factory=lambda: defaultdict(Measure))
    by_label: dict[str, ByLabel] = field(default_factory=lambda: defaultdict(ByLabel))  # by breakdown
    evidence: Evidence = field(default_factory=Evidence)
    worst: list[dict[str, Any]] = field(default_factory=list)
    worst_masked: list[dict[str, Any]] = field(default_factory=list)
    families: set[str] = field(default_factory=set)
    oddities: Counter[str] = field(default_factory=Counter)  # by the keys of `_ODDITIES`
    cut: str | None = None


def _read_step(path: Path, known: Sequence[Placeholder], worst: int) -> Step:
    """Sums up one dump, and keeps its `worst` rows that were trained on, and as many masked ones."""
    step, collector = Step(path), Collector()
    learner_scored = generator_scored = False
    try:
        for row in dump.rows(path):
            step.rows += 1
            step.masked_rows += row.masked
            if not row.is_scored():
                continue
            learner_scored |= bool(row.learner.any())
            generator_scored |= bool(row.generator.any())
            runs = dump.media_runs(row, known)
            collector.add(row.summary(runs[0].start if runs else None))
            _add(step, row, runs, worst)
    except dump.CutOff:
        step.cut = f"{path} is cut off after {count(step.rows, 'whole row')}."
    if not step.rows and not step.cut:
        step.cut = f"{path} is empty."
    if learner_scored != generator_scored:
        oddity = "no learner" if generator_scored else "no generator"
        return Step(path, step.rows, step.masked_rows, oddities=Counter([oddity]), cut=step.cut)
    step.evidence = collector.result()
    step.oddities["zeroed"] = step.evidence.zeroed.tokens
    return step


def _add(step: Step, row: dump.DumpRow, runs: list[dump.MediaRun], worst: int) -> None:
    values = per_token(row.differences())
    measure = Measure.of(values)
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
    for each in _buckets(row, runs):
        step.buckets[each] += measure
    turns, in_answer, edges = places(row.positions)
    step.by_label["turn"].add(np.minimum(turns, _LAST_TURN), values)
    step.by_label["position"].add(np.ceil(np.log2(in_answer)).astype(int), values)
    step.by_label["edge"].add(edges, values)
    if row.ids.size:
        step.by_label["token"].add(row.ids[row.positions], values)


def _labelled(breakdown: str, label: int) -> Bucket:
    """Returns the bucket for a label that `_add` has given to tokens."""
    if breakdown == "position":
        return _doubling(breakdown, 2**label)
    if breakdown == "edge":
        return Bucket(breakdown, label, EDGES[label])
    return Bucket(breakdown, label, f"{label}+" if breakdown == "turn" and label == _LAST_TURN else str(label))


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


def read(files: Sequence[Path], known: Sequence[Placeholder], worst: int) -> Iterator[Step]:
    """Yields each dump's sums in order. Parsing JSON takes nearly all the time, so large dumps use a pool."""
    read_one = partial(_read_step, known=known, worst=worst)
    is_large = sum(file.stat().st_size for each in files for file in dump.files_of(each)) >= _WORTH_A_POOL
    return parallel_map(read_one, files, min(cores(), _MOST_PROCESSES) if is_large else 1)


def build(given: Iterable[Step], judge: verdict.Judge, worst: int) -> dict[str, Any]:
    """Returns the report that `--json` prints. Raises `ValueError` if the steps hold no row at all."""
    steps: list[Step] = []
    lists: dict[str, list[dict[str, Any]]] = {"worst": [], "worst_masked": []}
    by_label = defaultdict[str, ByLabel](ByLabel)
    for each in given:
        steps.append(each)
        while each.by_label:  # each is as long as the vocabulary
            name, sums = each.by_label.popitem()
            by_label[name].merge(sums)
        for name, kept in lists.items():
            kept[:] = _by_falling_error(kept + getattr(each, name))[:worst]
            getattr(each, name).clear()
    if not any(each.rows for each in steps):
        raise ValueError(f"there is no row to read: {steps[0].cut}")

    found, chosen, by_step = judge.of_run([each.evidence for each in steps])
    trained = sum((each.trained for each in steps), Measure())
    code, reason, buckets = found.code, found.reason, _all_buckets(steps, by_label)
    if code != verdict.HEALTHY:
        reason = " ".join([reason, *_carriers(buckets, trained)])
    if len(chosen) < len(steps):
        reason = f"This shows in {len(chosen)} of {len(steps)} dumps, first in {steps[chosen[0]].path}. {reason}"
    return {
        "version": VERSION,
        "verdict": {"code": code, "headline": verdict.HEADLINES[code], "reason": reason, "next": found.next},
        "healthy_error": judge.healthy_error,
        "rows": sum(each.rows for each in steps),
        "masked_rows": sum(each.masked_rows for each in steps),
        "families": sorted({family for each in steps for family in each.families}),
        "trained": trained.figures(),
        "typical_limit": judge.limit,
        "steps": [_step(each, own.code) for each, own in zip(steps, by_step, strict=True)],
        "by": _breakdowns(buckets),
        **lists,
        "notes": list(_notes(steps, found.code)),
    }


def _all_buckets(steps: Sequence[Step], by_label: dict[str, ByLabel]) -> dict[Bucket, Measure]:
    """Returns the run's buckets in the order in which they are shown."""
    buckets: dict[Bucket, Measure] = defaultdict(Measure)
    for each in steps:
        for key, measure in each.buckets.items():
            buckets[key] += measure
    for name, sums in by_label.items():
        buckets |= {_labelled(name, label): measure for label, measure in sums.measures().items()}
    tokens = sorted((key for key in buckets if key.breakdown == "token"), key=lambda key: -buckets[key].excess)
    others = sorted(key for key in buckets if key.breakdown != "token")
    return {key: buckets[key] for key in others + tokens[:_WORST_TOKENS]}


def _breakdowns(buckets: dict[Bucket, Measure]) -> dict[str, dict[str, Any]]:
    breakdowns: dict[str, dict[str, Any]] = {name: {} for name in BREAKDOWNS}
    for key, measure in buckets.items():
        breakdowns[key.breakdown][key.label] = measure.figures()
    return breakdowns


def _carriers(buckets: dict[Bucket, Measure], trained: Measure) -> Iterator[str]:
    """Names the tokens that carry most of the error, and three times their share."""
    for key, measure in buckets.items():
        if key.breakdown in _CARRIERS and trained.excess:
            error, tokens = measure.excess / trained.excess, measure.tokens / trained.tokens
            if error > max(0.5, 3 * tokens):
                carrier = _CARRIERS[key.breakdown].format(key.label)
                yield f"{carrier} has {error:.0%} of the error, in {tokens:.1%} of the tokens."


def _judged(side: Side) -> dict[str, float | None]:
    """What a verdict rests on. The last three are None without tokens."""
    return {
        "rows": side.rows,
        "typical_error": side.typical_error if side.rows else None,
        "share_of_large_errors": side.error.large / side.error.tokens if side.rows else None,
        "share_of_wrong_rows": side.wrong_share if side.rows else None,
    }


def _step(each: Step, code: str) -> dict[str, Any]:
    return {
        "file": str(each.path),
        "step": dump.step_of(each.path),
        "rows": each.rows,
        "masked_rows": each.masked_rows,
        "trained": each.trained.figures(),
        "with_media": each.buckets[WITH_MEDIA].figures(),
        "without_media": each.buckets[WITHOUT_MEDIA].figures(),
        "judged": {"with_media": _judged(each.evidence.media), "without_media": _judged(each.evidence.text)},
        "verdict": code,
    }


def _notes(steps: Sequence[Step], code: str) -> Iterator[str]:
    yield from (each.cut for each in steps if each.cut)
    for name, number in sum((each.oddities for each in steps), Counter[str]()).items():
        noun, sentence = _ODDITIES[name]
        yield sentence.format(count(number, noun))

    evidence = sum((each.evidence for each in steps), Evidence())
    if evidence.text.rows and not any(each.families for each in steps):
        yield "Found no media. If the prompts have some, give the id of their placeholder with --placeholder."
    if code == verdict.HEALTHY and (evidence.media.wrong_rows or evidence.text.wrong_rows):
        yield f"{verdict.wrong_rows(evidence)} That is too few to tell from noise."
