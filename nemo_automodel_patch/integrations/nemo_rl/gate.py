"""With a whole batch in hand and no collective begun: raise or mask, and count."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ... import settings
from ...errors import AlignmentError, count, listed, restated, warn_once
from ...families.family import Family
from ...record.record import Level
from .job import logger
from .learners import megatron
from .route import AUTOMODEL, Route
from .rows import Row, check_rows


class Gate:
    """One policy's decisions. A step shows it the same rows several times: for log-probs, and then to train."""

    def __init__(self, family: Family, route: Route, *, trains: bool) -> None:
        self._family, self.route, self._trains, self._max_masked = family, route, trains, settings.max_masked()
        self.tokens = family.tokens["image"]
        self.frames = list(dict.fromkeys(family.tokens.values()))  # of images, and of sounds
        self._masked: dict[int, Row] = {}  # the rows that this step has masked
        self._modalities = {"images"}  # those that have metrics: the others from the step in which they first come
        self.refitted = False
        self.encoder_gap: float | None = None  # between the generator's encoder and the learner's, when last compared

    def admit(self, data: Any, *, final: bool = False) -> list[Row]:
        """Masks the rows whose images do not fit, or raises `AlignmentError` if that is not allowed.

        PPO asks for log-probs without its masks. What only they can decide then waits for the `final` call.
        """
        rows, strict = check_rows(data, self._family), self.route.learner == AUTOMODEL
        if not strict:
            megatron.check_in_its_place(rows, data, self.frames)
        if "generation_logprobs" in data and self.route.repairs:
            _warn_of_unrecorded([row for row in rows if row.problem is None and not row.masked])
        broken = [row for row in rows if row.problem is not None and not row.masked]
        if not final and "sample_mask" not in data:
            # Without `token_mask`, a strict learner's row may only seem broken, and needs its real log-probs.
            broken = [row for row in broken if strict and row.entries and not row.refused]
        if broken:
            self._mask(broken, data, len(rows))
        return rows

    def _mask(self, broken: Sequence[Row], data: Any, samples: int) -> None:
        masked = self._masked | {row.index: row for row in broken}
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
        trained, masked, self._masked = [row for row in rows if not row.masked], list(self._masked.values()), {}
        counted = Counter[str]()
        for row in trained:
            for modality, (entries, total) in _media_of(row).items():
                counted.update(_metric(modality, entry.level) for entry in entries)
                counted[_metric(modality, Level.COUNT)] += max(total - len(entries), 0)
                counted[f"{modality}/repaired"] += sum(entry.repaired for entry in entries)
        for row in masked:
            videos, sounds = sum(length > 1 for length in row.lengths), len(row.sound_runs)
            images = row.lengths.count(1) if videos else max(len(row.runs), not sounds)
            counted.update({"images/masked": images, "videos/masked": videos, "sounds/masked": sounds})
        self._modalities |= {name.partition("/")[0] for name in +counted}
        kinds = (*reversed(Level), "repaired", "masked")
        names = [_metric(modality, kind) for modality in sorted(self._modalities) for kind in kinds]
        gap = {} if self.encoder_gap is None else {"images/encoder_gap": self.encoder_gap}
        return {name: counted[name] for name in names} | {"images/masked_samples": len(masked)} | gap

    def _error(self, broken: Sequence[Row], masked: int, samples: int) -> AlignmentError:
        problems = [(row.index, row.problem) for row in broken if row.problem is not None]
        misfits = [misfit for index, problem in problems for misfit in listed(problem, sample=index)]
        indices = [f"sample {row.index} is row {row.in_dataset}" for row in broken if row.in_dataset is not None]
        what = f"the given images ({', '.join(indices)} of the dataset)" if indices else "what the generator saw"
        summary = f"{masked} of {count(samples, 'sample')} cannot be trained on {what}"
        if 0 < self._max_masked < masked / samples:
            summary += f", more than {settings.MAX_MASKED}={self._max_masked:g} allows"
        return restated(problems[0][1], misfits, f"{summary}. Sample {problems[0][0]}: {problems[0][1].summary}")


def _media_of(row: Row) -> dict[str, tuple[Sequence[Any], int]]:
    """By modality: the row's entries of the record, and how many items it has."""
    images, sounds = (row.record or (), len(row.items)), (row.sounds, len(row.sound_runs))
    return {"images": images, "videos": (row.videos, len(row.videos)), "sounds": sounds}


def _metric(modality: str, what: object) -> str:
    return f"{modality}/{what}".replace(" ", "_")


def _warn_of_unrecorded(rows: Sequence[Row]) -> None:
    unrecorded = {
        "images": any(row.items and not row.record for row in rows),
        "videos": any(video.source is None for row in rows for video in row.videos),
        "sounds": any(row.sound_runs and not row.sounds for row in rows),
    }
    for modality in filter(unrecorded.get, unrecorded):
        warn_once(
            f"Some rollouts were made without this package, or by code that it does not wrap, so their {modality} are "
            "only counted, and neither repaired nor verified."
        )
