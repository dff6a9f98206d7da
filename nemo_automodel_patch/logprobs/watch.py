"""Judges each step of a running job, for its metrics and its log. It never stops the job."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import log, warn_once
from .evidence import Collector
from .rollouts import Error, Summary
from .verdict import FAULTS, HEADLINES, Judge, Verdict

_WORST = 5


class Sample(NamedTuple):
    name: str
    is_repaired: bool
    summary: Summary


class Watch:
    """Follows one job."""

    def __init__(self) -> None:
        self._judge, self._steps = Judge(), 0
        self._said: set[tuple[str, bool]] = set()

    def step(self, samples: Sequence[Sample], *, speaks: bool = True) -> dict[str, float]:
        """Returns the next step's metrics, and logs a fault when it first shows. One of several ranks `speaks`."""
        if not samples:
            return {}
        self._steps += 1
        collector = Collector()
        for sample in sorted(samples, key=lambda sample: sample.summary.prompt):
            collector.add(sample.summary)
        verdict = self._judge.next_step(collector.result(), self._steps)
        if speaks and verdict.code in FAULTS and (verdict.code, verdict.has_jumped) not in self._said:
            self._said.add((verdict.code, verdict.has_jumped))
            log(_warning(verdict, samples))
        metrics = {name: error.mean for name, error in _errors(samples).items() if error.tokens}
        metrics["stands_out"] = int(verdict.code in FAULTS)
        return {f"logprob_error/{name}": value for name, value in metrics.items()}


@contextlib.contextmanager
def never_stopping() -> Iterator[None]:
    """Lets the job go on if the block fails, since a step without this verdict is as good as on stock."""
    try:
        yield
    except Exception as error:
        not_watched(f"reading them failed with {type(error).__name__}: {error}")


def not_watched(why: str) -> None:
    warn_once(f"This job's log-probs are NOT watched: {why}.")


def _errors(samples: Sequence[Sample]) -> dict[str, Error]:
    errors = dict.fromkeys(("media", "repaired", "text"), Error())
    for _, is_repaired, summary in samples:
        if summary.masked:
            continue
        if summary.text:
            errors["text"] += summary.text.error
        if summary.media:
            errors["media"] += summary.media.error
        if summary.media and is_repaired:
            errors["repaired"] += summary.media.error
    return errors


def _warning(verdict: Verdict, samples: Sequence[Sample]) -> str:
    change = "has JUMPED" if verdict.has_jumped else "STANDS OUT"
    lines = [
        f"nemo-automodel-patch: the log-prob error {change} in this step: {HEADLINES[verdict.code]}.",
        verdict.reason,
    ]
    lines.append("The worst samples:")
    for name, is_repaired, summary in sorted(samples, key=lambda sample: -sample.summary.error.mean)[:_WORST]:
        kind = "repaired media" if is_repaired else "media" if summary.media else "text"
        lines.append(f"  {name}: error {summary.error.mean:.4g} over {summary.error.tokens} tokens, {kind}")
    lines.append(f"Next: {verdict.next}")
    lines.append("The job goes on. This is said once; `logprob_error/stands_out` is 1 in every such step.")
    return "\n".join(lines)
