"""Pools the steps into the report, which is also the command's JSON."""

import multiprocessing
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import count
from ..families.placeholders import Placeholder
from . import dump, step, verdict
from .evidence import Evidence
from .step import WITH_MEDIA, WITHOUT_MEDIA, Class, Step
from .sums import Measure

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
    "not finite": (
        "token",
        f"Found a log-prob that is infinite or no number at {{}}. Each counts as off by {dump.CEILING:g}.",
    ),
}
_WORTH_A_POOL = 2**25  # bytes
_MOST_PROCESSES = 16


def read(files: Sequence[Path], known: Sequence[Placeholder], judge: verdict.Judge, worst: int) -> Iterator[Step]:
    """In order. Parsing JSON takes nearly all the time, so large dumps are read by several processes."""
    read_one = partial(step.read, known=known, healthy_gap=judge.healthy_gap, worst=worst)
    processes = min(len(files), os.cpu_count() or 1, _MOST_PROCESSES)
    if processes == 1 or sum(file.stat().st_size for file in files) < _WORTH_A_POOL:
        yield from map(read_one, files)
        return
    with multiprocessing.Pool(processes) as pool:
        yield from pool.imap(read_one, files)


def build(given: Iterable[Step], judge: verdict.Judge, worst: int) -> dict[str, Any]:
    """Raises `ValueError` if the steps hold no row at all."""
    steps: list[Step] = []
    lists: dict[str, list[dict[str, Any]]] = {"worst": [], "worst_masked": []}
    for each in given:
        steps.append(each)
        for name, kept in lists.items():
            kept[:] = step.by_falling_error(kept + getattr(each, name))[:worst]
            getattr(each, name).clear()
    if not any(each.rows for each in steps):
        raise ValueError(f"there is no row to read: {steps[0].cut}")

    (code, reason), chosen = judge.of_run([each.evidence for each in steps])
    if len(chosen) < len(steps):
        reason = f"This shows in {len(chosen)} of {len(steps)} dumps, first in {steps[chosen[0]].path}. {reason}"
    return {
        "version": VERSION,
        "verdict": {"code": code, "headline": verdict.HEADLINES[code], "reason": reason, "next": verdict.NEXT[code]},
        "healthy_error": judge.healthy_error,
        "rows": sum(each.rows for each in steps),
        "masked_rows": sum(each.masked_rows for each in steps),
        "families": sorted({family for each in steps for family in each.families}),
        "trained": sum((each.trained for each in steps), Measure()).figures(),
        "steps": [_step(each, judge) for each in steps],
        "by": _breakdowns(steps),
        **lists,
        "notes": list(_notes(steps, code, judge)),
    }


def _breakdowns(steps: Sequence[Step]) -> dict[str, dict[str, Any]]:
    classes: dict[Class, Measure] = defaultdict(Measure)
    for each in steps:
        for key, measure in each.classes.items():
            classes[key] += measure
    breakdowns: dict[str, dict[str, Any]] = {name: {} for name in BREAKDOWNS}
    for key in sorted(classes):
        breakdowns[key.breakdown][key.label] = classes[key].figures()
    return breakdowns


def _step(each: Step, judge: verdict.Judge) -> dict[str, Any]:
    return {
        "file": str(each.path),
        "step": dump.step_of(each.path),
        "rows": each.rows,
        "masked_rows": each.masked_rows,
        "trained": each.trained.figures(),
        "with_media": each.classes[WITH_MEDIA].figures(),
        "without_media": each.classes[WITHOUT_MEDIA].figures(),
        "verdict": judge.of(each.evidence).code,
    }


def _notes(steps: Sequence[Step], code: str, judge: verdict.Judge) -> Iterator[str]:
    yield from (each.cut for each in steps if each.cut)
    for name, number in sum((each.oddities for each in steps), Counter[str]()).items():
        noun, sentence = _ODDITIES[name]
        yield sentence.format(count(number, noun))

    evidence = sum((each.evidence for each in steps), Evidence())
    if evidence.text.rows and not any(each.families for each in steps):
        yield "Found no media. If the prompts have some, give the id of their placeholder with --placeholder."
    if code == verdict.HEALTHY and (evidence.media.wrong_rows or evidence.text.wrong_rows):
        yield f"{verdict.wrong_rows(evidence)} That is too few to tell from noise."

    trained = sum((each.trained for each in steps), Measure())
    spikes = sum(each.spikes for each in steps)
    if code == verdict.HEALTHY and spikes and trained.error_sum > judge.healthy_error * trained.tokens:
        yield (
            f"NeMo-RL's error is raised by {count(spikes, 'lone token')} of {trained.tokens}, each off by a "
            "factor of 150 or more. `grpo.seq_logprob_error_threshold` masks their rows."
        )
