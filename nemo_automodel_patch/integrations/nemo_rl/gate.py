"""The driver's decision on each batch, taken before any worker starts a collective: raise or mask, and count."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np

from ... import reporting, settings
from ...activation.control import require
from ...errors import AlignmentError, listed, restated, to_be_masked
from ...families.family import Family
from ...logprobs.watch import Sample, Watch, never_stopping
from ...media.entry import Level
from ...media.registry import modality_of
from . import liveness
from .actors import Actor
from .batches import Batch, is_packed
from .claim import Claim
from .job import logger
from .learners import for_workers
from .logprobs import samples_of
from .route import MEGATRON, Route
from .rows import Row, check_rows


class Gate:
    """Checks one policy's batches. A step shows it the same rows several times: for log-probs, and then to train."""

    def __init__(self, family: Family, route: Route, *, trains: bool) -> None:
        self.family, self.route = family, route
        self.trains = trains  # whether this is the job's own policy, and not a teacher
        self.workers: Sequence[Actor] = ()
        self.claim = Claim(route, "nemo-automodel-patch" if family.strict else f"nemo-automodel-patch, {family.name}")
        self.encoder_gap: float | None = None  # between the two vision encoders, when they were last compared
        self.pending: list[Row] = []  # the rows so far of a step that comes in several batches
        self._watch, self._samples = Watch(), list[Sample]()
        self._taken: dict[int, Row] = {}  # by index, the rows that this step has masked or has reported
        self._kinds = {"image"}  # the modalities that have metrics; another joins when it first comes
        self._required: set[str] = set()  # the kinds whose needs have been checked
        self._checked: tuple[object, object, tuple[list[Row], np.ndarray]] | None = None

    def __getstate__(self) -> tuple[dict[str, object], str]:
        """The single controller gets the policy by pickle, in an actor that has not inherited the job."""
        return vars(self) | {"_checked": None}, settings.job()

    def __setstate__(self, state: tuple[dict[str, object], str]) -> None:
        vars(self).update(state[0])
        settings.set_job(settings.job() or state[1])

    def admit(self, batch: Batch) -> tuple[Batch, list[Row]]:
        """Checks every row, and masks those that do not fit. Returns the batch for the workers, and the rows.

        A batch without `sample_mask`, as PPO sends for log-probs, is judged when it comes again to be trained on.

        Raises:
            AlignmentError: more rows would have to be masked than the setting allows.
        """
        rows, slots = self._check(batch)
        if "sample_mask" in batch:
            for row, weight in zip(rows, batch["sample_mask"].tolist(), strict=True):
                row.masked = not weight
            for row in self.judge(rows, len(rows)):
                batch["sample_mask"][row.index] = 0  # in place: the algorithm weighs its advantages by this tensor
        if settings.reporting():
            return batch, rows
        return for_workers(batch, rows, slots, self.family, self.route), rows

    def _check(self, batch: Batch) -> tuple[list[Row], np.ndarray]:
        """Returns `check_rows`' result, which is the last call's if the batch holds the very same objects."""
        inputs = [batch["input_ids"], batch.get("token_mask"), *filter(is_packed, batch.values())]
        marks = set(map(id, inputs)), batch["input_ids"]._version  # it counts the writes
        if self._checked is None or marks != self._checked[0]:
            self._checked = marks, inputs, check_rows(batch, self.family, self.route)  # held, so that no id is reused
        return self._checked[2]

    def judge(self, rows: Sequence[Row], samples: int) -> list[Row]:
        """Marks as masked, and returns, the rows that do not fit, of a step with `samples` rows. Raises as `admit`."""
        self._require_for({kind for row in rows for kind in row.counts if not row.masked})
        for row in rows:
            row.masked |= bool(row.idle and row.problem)  # it trains nothing
        live = [row for row in rows if not row.masked]
        if settings.reporting():  # now, because NeMo-RL may later mask these very rows for their log-prob error
            self._taken |= {row.index: row for row in live if self.trains and (row.problem or row.repairs)}
            return []
        broken = [row for row in live if row.problem]
        if counted := [row for row in broken if not row.exempt]:
            logger.warning("Masked out of the loss: %s", self._within_limit(counted, samples))
        for row in broken:
            if row.exempt:
                logger.warning("Masked out of the loss: %s", row.problem)
            row.masked = True
            if self.trains:  # a teacher's steps are never closed
                self._taken[row.index] = row
        return broken

    def _require_for(self, kinds: set[str]) -> None:
        """Stops the job at its first row of a kind that it cannot protect."""
        if self.family.strict and kinds - self._required:
            with reporting.guard("the driver's check"):
                require("nemo_rl")
                if "sound" in kinds and self.route.learner == MEGATRON:  # its encoder would keep dropout on
                    liveness.require_in("policy", self.workers, [])
        self._required |= kinds

    def _within_limit(self, broken: Sequence[Row], samples: int) -> AlignmentError:
        """Returns one error for all the `broken` rows if they may be masked, and otherwise raises it."""
        masked = len({row.index for row in (*self._taken.values(), *broken) if not row.exempt})
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [misfit for index, problem in problems for misfit in listed(problem, sample=index)]
        indices = [f"sample {row.index} is row {row.in_dataset}" for row in broken if row.in_dataset is not None]
        what = f"the given images ({', '.join(indices)} of the dataset)" if indices else "what the generator saw"
        summary, allowed = to_be_masked(masked, samples, what)
        index, first = problems[0]
        error = restated(first, misfits, f"{summary}. Sample {index}: {first.summary}")
        if not allowed:
            self._taken, self.pending, self._samples = {}, [], []
            raise error
        return error

    def observe(self, batch: Batch, rows: Sequence[Row]) -> None:
        """Notes the log-probs of a batch that is about to be trained on, or of a part of one."""
        with never_stopping():
            self._samples += samples_of(batch, rows, self.family)

    def close_step(self, rows: Sequence[Row]) -> dict[str, float]:
        """Returns the step's metrics, given the `rows` of its final batch, and starts the next step's count."""
        trained, taken = [row for row in rows if not row.masked], list(self._taken.values())
        self._taken, self._checked = {}, None
        self.claim.update(trained, self.encoder_gap is not None, self.workers)
        reports = settings.reporting()
        repaired, refused = ("would_repair", "would_refuse") if reports else ("repaired", "masked")
        counted = Counter[tuple[str, object]]((kind, level) for row in trained for kind, level in row.levels)
        for row in taken if reports else trained:
            if not row.problem:
                counted.update((kind, repaired) for kind, _ in row.repairs)
        for row in taken:
            counted.update({(kind, refused): number for kind, number in _refused_items(row).items()})
            if reports:
                _report(row)

        self._kinds |= {kind for kind, _ in counted}
        metrics: dict[str, float] = {}
        for kind, what in product(sorted(self._kinds), [*reversed(Level), "repaired", "masked", repaired, refused]):
            metrics[f"{kind}s/{what}".replace(" ", "_")] = counted[kind, what]
        metrics |= {"images/masked_samples": 0 if reports else len(taken), "images/protected": int(self.claim.holds)}
        if self.encoder_gap is not None:
            metrics["images/encoder_gap"] = self.encoder_gap
        samples, self._samples = self._samples, []
        with never_stopping():
            metrics |= self._watch.step(samples)
        return metrics


def _refused_items(row: Row) -> dict[str, int]:
    """Returns how many items of each kind go with a refused row. One without media counts once, by its fault."""
    if row.problem is None:
        return {}
    return row.counts or {modality_of(listed(row.problem)[0].kind).kind: 1}


def _report(row: Row) -> None:
    """Counts a row's faults by cause, which names the first rows of each in the log."""
    where = f"sample {row.index}"
    if row.in_dataset is not None:
        where += f", row {row.in_dataset} of the dataset"
    if row.problem:
        for kind, number in _refused_items(row).items():
            reporting.would("refuse", kind, row.problem.code or "other", f"{where}: {row.problem}", number)
    else:
        for (kind, cause), number in Counter((kind, cause) for kind, cause in row.repairs).items():
            reporting.would("repair", kind, cause, where, number)
