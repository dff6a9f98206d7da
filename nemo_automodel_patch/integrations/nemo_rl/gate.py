"""The driver's decision on each batch, taken before any worker starts a collective: raise or mask, and count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from ... import reporting, settings
from ...errors import AlignmentError, count, listed, restated
from ...families.family import Family
from ...insertion.certain import TYPES
from ...insertion.check import MASK
from ...media.entry import Level
from . import liveness
from .claim import Claim
from .job import Job, logger
from .learners import learner_for
from .once import marks_of
from .route import Route
from .rows import check_rows
from .transport import TOO_LONG, part_of, segments
from .verdicts import Verdict


class Gate:
    """Checks one policy's batches. A step shows it the same rows several times: for log-probs, and then to train.

    Attributes:
        learner: the kind of model in the policy's workers.
        trains: whether this is the job's own policy, and not a teacher.
        claim: what the job says about its protection.
        encoder_gap: the difference between the generator's vision encoder and the learner's, when last compared.
        pending: the rows of a step that comes in several batches, so far.
    """

    def __init__(self, family: Family, route: Route, *, trains: bool) -> None:
        self._family, self.route, self.trains, self._max_masked = family, route, trains, settings.max_masked()
        self.learner = learner_for(family, route)
        self.claim = Claim(route, "nemo-automodel-patch" + f", {family.name}" * (not family.strict))
        self.encoder_gap: float | None = None
        self.pending: list[Verdict] = []
        self._taken: dict[int, Verdict] = {}  # by index, the rows that this step has masked or has reported
        self._checked: tuple[Any, list[Verdict]] | None = None
        self._kinds = {"image"}  # the modalities that have metrics; another joins when it first comes

    def __getstate__(self) -> tuple[dict[str, Any], str]:
        """The single controller gets the policy by pickle, in an actor that has not inherited the job."""
        return vars(self) | {"_checked": None}, settings.job()

    def __setstate__(self, state: tuple[dict[str, Any], str]) -> None:
        vars(self).update(state[0])
        settings.set_job(settings.job() or state[1])

    def admit(self, batch: Any, *, final: bool = False) -> list[Verdict]:
        """Checks every row, and zeroes the `sample_mask` of those whose media do not fit.

        Args:
            final: whether this is the step's call to train. PPO asks for log-probs without its loss masks, and a
                verdict that depends on them waits for this call.

        Raises:
            AlignmentError: more rows would have to be masked than the setting allows.
        """
        sampled = "generation_logprobs" in batch or self.route.generator is not None
        marks = (sampled, marks_of(_inputs(batch)), _layout(batch)) if "sample_mask" in batch else None
        verdicts = judged = self._as_checked(marks, batch)
        if not verdicts:
            rows, job = check_rows(batch, self._family), replace(Job.current(), route=self.route)
            self.learner.check(rows, batch)
            decided = rows if final or "sample_mask" in batch else self.learner.judge_without_masks(rows)
            verdicts = [Verdict.of(row, job, sampled=sampled) for row in rows]
            judged = [verdicts[row.index] for row in decided]
        self._checked = None if final else (marks, verdicts)
        for row in self.judge(judged, len(verdicts), can_mask="sample_mask" in batch):
            # In place: the algorithm holds the same tensor, and weighs its advantages and metrics by it.
            batch["sample_mask"][row.index] = 0
        return verdicts

    def _as_checked(self, marks: Any, batch: Any) -> list[Verdict]:
        """The verdicts of the step's last call, if the batch has the very same tensors, unwritten. Otherwise none."""
        if not (marks and marks[1] and self._checked and self._checked[0] == marks):
            return []
        pairs = list(zip(self._checked[1], (batch["sample_mask"] == 0).tolist(), strict=True))
        if any(row.masked and not masked for row, masked in pairs):  # a masked row's seal has not been checked
            return []
        return [replace(row, masked=masked) for row, masked in pairs]

    def judge(self, rows: Sequence[Verdict], samples: int, *, can_mask: bool = True) -> list[Verdict]:
        """Marks as masked, and returns, the rows that do not fit, of a step with `samples` rows. Raises as `admit`."""
        if settings.reporting():  # now, because NeMo-RL may later mask these very rows for their log-prob error
            kept = (row for row in rows if not row.masked or any(cause == TOO_LONG for _, cause in row.repairs))
            self._taken |= {row.index: row for row in kept if self.trains and (row.problem or row.repairs)}
            return []
        broken = [row for row in rows if row.problem and not row.masked]
        if counted := [row for row in broken if not row.exempt]:
            logger.warning("Masked out of the loss: %s", self._within_limit(counted, samples, can_mask))
        for row in broken if can_mask else ():
            if row.exempt:
                logger.warning("Masked out of the loss: %s", row.problem)
            row.masked = True
            if self.trains:  # a teacher's steps are never closed
                self._taken[row.index] = row
        return broken if can_mask else []

    def close_step(self, rows: Sequence[Verdict], policy: Any = None) -> dict[str, float]:
        """Returns the step's metrics, given the `rows` of its final batch, and starts the next step's count."""
        trained, taken, self._taken = [row for row in rows if not row.masked], list(self._taken.values()), {}
        self.claim.update(trained, self.encoder_gap is not None, partial(liveness.performed_in, policy))
        counted = Counter[tuple[str, object]]((kind, level) for row in trained for kind, level in row.levels)
        reports = settings.reporting()
        repaired, refused = ("would_repair", "would_refuse") if reports else ("repaired", "masked")
        counted.update((kind, repaired) for row in (taken if reports else trained) for kind, _ in row.repairs)
        broken = [row for row in taken if row.problem]
        for row in broken:
            counted.update({(kind, refused): total for kind, total in row.refused_items().items()})
        for row in taken if reports else ():
            _report(row)
        self._kinds |= {kind for kind, _ in +counted}
        names = product(sorted(self._kinds), dict.fromkeys([*reversed(Level), "repaired", "masked", repaired, refused]))
        metrics: dict[str, float] = {f"{kind}s/{what}".replace(" ", "_"): counted[kind, what] for kind, what in names}
        metrics |= {"images/masked_samples": 0 if reports else len(broken), "images/protected": int(self.claim.holds)}
        return metrics | ({} if self.encoder_gap is None else {"images/encoder_gap": self.encoder_gap})

    def _within_limit(self, broken: Sequence[Verdict], samples: int, can_mask: bool) -> AlignmentError:
        """Returns one error for all the `broken` rows if they may be masked, and otherwise raises it."""
        masked = len({row.index for row in (*self._taken.values(), *broken) if not row.exempt})
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [misfit for index, problem in problems for misfit in listed(problem, sample=index)]
        indices = [f"sample {row.index} is row {row.in_dataset}" for row in broken if row.in_dataset is not None]
        what = f"the given images ({', '.join(indices)} of the dataset)" if indices else "what the generator saw"
        summary = f"{masked} of {count(samples, 'sample')} cannot be trained on {what}"
        if 0 < self._max_masked < masked / samples:
            summary += f", more than {settings.MAX_MASKED}={self._max_masked:g} allows"
        index, first = problems[0]
        error = restated(first, misfits, f"{summary}. Sample {index}: {first.summary}")
        if masked / samples > self._max_masked or not can_mask:
            self._taken, self.pending = {}, []
            raise error
        return error


def _inputs(batch: Any) -> list[Tensor]:
    """Every tensor of a batch that its check reads, apart from `sample_mask`."""
    plain = [batch[name] for name in ("input_ids", "token_mask", MASK, TYPES) if name in batch]
    return [*plain, *(part for name in sorted(batch) for part in segments(batch[name]))]


def _layout(batch: Any) -> list[tuple[str, list[int]]]:
    """How many tensors each row has in each packed field."""
    packed, rows = (name for name in sorted(batch) if segments(batch[name])), range(len(batch["input_ids"]))
    return [(name, [len(part_of(batch, name, row)) for row in rows]) for name in packed]


def _report(row: Verdict) -> None:
    """Counts a row's faults by cause, which names the first rows of each in the log."""
    where = f"sample {row.index}" + f", row {row.in_dataset} of the dataset" * (row.in_dataset is not None)
    if row.problem:
        for kind, number in row.refused_items().items():
            reporting.would("refuse", kind, row.problem.code or "other", f"{where}: {row.problem}", number)
    for (kind, cause), number in Counter(map(tuple, row.repairs)).items():
        reporting.would("repair", kind, cause, where, number)
