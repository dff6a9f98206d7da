"""The driver's decision on each batch, taken before any worker starts a collective: raise or mask, and count."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

from ... import settings
from ...errors import AlignmentError, count, listed, restated, warn_once
from ...families.family import Family
from ...media.entry import Level
from .job import logger
from .learners import learner_for
from .route import Route
from .rows import Row, check_rows


class Gate:
    """Checks one policy's batches. A step shows it the same rows several times: for log-probs, and then to train.

    Attributes:
        learner: the kind of model in the policy's workers.
        refitted: whether a refit of this policy has passed through our wrapper.
        encoder_gap: the difference between the generator's vision encoder and the learner's, when last compared.
    """

    def __init__(self, family: Family, route: Route, *, trains: bool) -> None:
        self._family, self.route, self._trains, self._max_masked = family, route, trains, settings.max_masked()
        self.learner = learner_for(family, route)
        self.refitted = False
        self.encoder_gap: float | None = None
        self._masked: dict[int, Row] = {}  # the rows that this step has masked, by index
        self._kinds = {"image"}  # the modalities that have metrics; another joins when it first comes

    def admit(self, batch: Any, *, final: bool = False) -> list[Row]:
        """Checks every row, and zeroes the `sample_mask` of those whose media do not fit.

        Args:
            final: whether this is the step's call to train. PPO asks for log-probs without its loss masks, and a
                verdict that depends on them waits for this call.

        Raises:
            AlignmentError: more rows would have to be masked than the setting allows.
        """
        rows = check_rows(batch, self._family)
        self.learner.check(rows, batch)
        if "generation_logprobs" in batch and self.route.repairs:
            _warn_of_unrecorded([row for row in rows if not row.problem and not row.masked], self._family)
        judged = rows if final or "sample_mask" in batch else self.learner.judge_without_masks(rows)
        broken = [row for row in judged if row.problem and not row.masked]
        if counted := [row for row in broken if not row.exempt]:
            logger.warning("Masked out of the loss: %s", self._within_limit(counted, batch))
        for row in broken if "sample_mask" in batch else ():
            if row.exempt:
                logger.warning("Masked out of the loss: %s", row.problem)
            # In place: the algorithm holds the same tensor, and weighs its advantages and metrics by it.
            batch["sample_mask"][row.index], row.masked = 0, True
            if self._trains:  # a teacher's steps are never closed
                self._masked[row.index] = row
        return rows

    def close_step(self, rows: Sequence[Row]) -> dict[str, float]:
        """Returns the step's metrics, given the `rows` of its final batch, and starts the next step's count."""
        trained, masked, self._masked = [row for row in rows if not row.masked], list(self._masked.values()), {}
        counted = Counter[tuple[str, object]]()
        for row in trained:
            for kind, total in row.counts().items():
                entries = row.record.of_kind(kind)
                counted.update((kind, entry.level) for entry in entries)
                counted[kind, Level.COUNT] += max(total - len(entries), 0)
                counted[kind, "repaired"] += sum(entry.repaired for entry in entries) + (row.repaired or 0)
        for row in masked:
            counted.update({(kind, "masked"): total for kind, total in (row.counts() or {"image": 1}).items()})
        self._kinds |= {kind for kind, _ in +counted}
        names = product(sorted(self._kinds), (*reversed(Level), "repaired", "masked"))
        metrics = {f"{kind}s/{what}".replace(" ", "_"): counted[kind, what] for kind, what in names}
        gap = {} if self.encoder_gap is None else {"images/encoder_gap": self.encoder_gap}
        return metrics | {"images/masked_samples": len(masked)} | gap

    def _within_limit(self, broken: Sequence[Row], batch: Any) -> AlignmentError:
        """Returns one error for all the `broken` rows if they may be masked, and otherwise raises it."""
        masked = len({row.index for row in (*self._masked.values(), *broken) if not row.exempt})
        samples = len(batch["input_ids"])
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [misfit for index, problem in problems for misfit in listed(problem, sample=index)]
        indices = [f"sample {row.index} is row {row.in_dataset}" for row in broken if row.in_dataset is not None]
        what = f"the given images ({', '.join(indices)} of the dataset)" if indices else "what the generator saw"
        summary = f"{masked} of {count(samples, 'sample')} cannot be trained on {what}"
        if 0 < self._max_masked < masked / samples:
            summary += f", more than {settings.MAX_MASKED}={self._max_masked:g} allows"
        index, first = problems[0]
        error = restated(first, misfits, f"{summary}. Sample {index}: {first.summary}")
        if masked / samples > self._max_masked or "sample_mask" not in batch:
            self._masked = {}
            raise error
        return error


def _warn_of_unrecorded(rows: Sequence[Row], family: Family) -> None:
    """Warns once of each modality whose rollouts went around this package."""
    for row in rows:
        for kind in row.counts():
            if family.strict and not row.record.of_kind(kind):
                warn_once(
                    "Some rollouts were made without this package, or by code that it does not wrap, so their "
                    f"{kind}s are only counted, and neither repaired nor verified."
                )
            elif not family.strict and row.repaired is None:
                warn_once(
                    "Some prompts were made without this package, or not by `vlm_hf_data_processor`, so their images "
                    "are only counted, and neither turned nor flattened as vLLM does."
                )
