"""With a whole batch in hand and no collective begun: raise or mask, and count."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ... import settings
from ...errors import AlignmentError, count, listed, restated, warn_once
from ...families.family import BaseFamily
from ...record.record import Level
from .job import logger
from .learners import megatron
from .route import AUTOMODEL, Route
from .rows import Row, check_rows


class Gate:
    """One policy's decisions. A step shows it the same rows several times: for log-probs, and then to train."""

    def __init__(self, family: BaseFamily, route: Route, *, trains: bool) -> None:
        self._family, self.route, self._trains, self._max_masked = family, route, trains, settings.max_masked()
        self.tokens = family.tokens["image"]
        self._masked: dict[int, int] = {}  # the images of each row that this step has masked
        self.refitted = False
        self.encoder_gap: float | None = None  # between the generator's encoder and the learner's, when last compared

    def admit(self, data: Any, *, final: bool = False) -> list[Row]:
        """Masks the rows whose images do not fit, or raises `AlignmentError` if that is not allowed.

        PPO asks for log-probs without its masks. What only they can decide then waits for the `final` call.
        """
        rows, strict = check_rows(data, self._family), self.route.learner == AUTOMODEL
        if not strict:
            megatron.check_in_its_place(rows, data, self.tokens)
        uncounted = any(row.items and not row.record and not row.video for row in rows)
        if uncounted and "generation_logprobs" in data and self.route.repairs:
            warn_once(
                "Some rollouts were made without this package, or by code that it does not wrap, so their images are "
                "only counted, and neither repaired nor verified."
            )
        if any(row.video for row in rows) and not strict:
            warn_once("Video is only counted: its frames are not compared with the generator's.")
        broken = [row for row in rows if row.problem is not None and not row.masked]
        if not final and "sample_mask" not in data:
            # Without `token_mask`, a strict learner's row may only seem broken, and needs its real log-probs.
            broken = [row for row in broken if strict and row.entries and not row.refused]
        if broken:
            self._mask(broken, data, len(rows))
        return rows

    def _mask(self, broken: Sequence[Row], data: Any, samples: int) -> None:
        masked = self._masked | {row.index: max(len(row.runs), 1) for row in broken}
        error = self._error(broken, len(masked), samples)
        if len(masked) / samples > self._max_masked or "sample_mask" not in data:
            self._masked = {}
            raise error
        logger.warning("Masked out of the loss: %s", error)
        self._masked = masked if self._trains else {}  # a teacher's steps are never closed
        for row in broken:
            # In place: the algorithm holds the same tensor, and weighs its advantages and metrics by it.
            data["sample_mask"][row.index] = 0
            row.masked = True

    def close_step(self, rows: Sequence[Row]) -> dict[str, float]:
        """The step's metrics."""
        images = [image for row in rows if not row.masked for image in row.record or ()]
        levels = Counter(image.level for image in images)
        levels[Level.COUNT] += sum(len(row.items) for row in rows if not row.masked and not row.record)
        masked, self._masked = self._masked, {}
        return {
            **{f"images/{str(level).replace(' ', '_')}": levels[level] for level in reversed(Level)},
            "images/repaired": sum(image.repaired for image in images),
            "images/masked": sum(masked.values()),
            "images/masked_samples": len(masked),
            **({} if self.encoder_gap is None else {"images/encoder_gap": self.encoder_gap}),
        }

    def _error(self, broken: Sequence[Row], masked: int, samples: int) -> AlignmentError:
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [misfit for index, problem in problems for misfit in listed(problem, sample=index)]
        indices = [f"sample {row.index} is row {row.in_dataset}" for row in broken if row.in_dataset is not None]
        what = f"the given images ({', '.join(indices)} of the dataset)" if indices else "what the generator saw"
        summary = f"{masked} of {count(samples, 'sample')} cannot be trained on {what}"
        if 0 < self._max_masked < masked / samples:
            summary += f", more than {settings.MAX_MASKED}={self._max_masked:g} allows"
        return restated(problems[0][1], misfits, f"{summary}. Sample {problems[0][0]}: {problems[0][1].summary}")
