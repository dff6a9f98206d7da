"""`Verdict`: what the check of one row comes to, without its tensors, so that it can travel to the driver."""

import json
from dataclasses import dataclass, field
from typing import Self

from ...errors import AlignmentError
from ...media.entry import Entry, Level
from ...media.registry import modality_of
from . import route as names
from .job import Job
from .rows import Row
from .transport import note_of, refusal_in


@dataclass
class Verdict:
    """One row's result. `index`, `masked`, `problem`, `exempt` and `in_dataset` are as in `Row`.

    Attributes:
        counts: how many items of each kind it has.
        levels: the kind and the `Level` of each item that fits.
        repairs: the kind and the cause of each item that was repaired, or in report mode would have been.
        shows: the names of the protections that its media have had.
        lacks: for each protection that they have not had, the reason.
    """

    index: int
    masked: bool
    problem: AlignmentError | None = None
    exempt: bool = False
    in_dataset: int | None = None
    counts: dict[str, int] = field(default_factory=dict)
    levels: list[tuple[str, int]] = field(default_factory=list)
    repairs: list[tuple[str, str]] = field(default_factory=list)
    shows: list[str] = field(default_factory=list)
    lacks: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, row: Row, job: Job, *, sampled: bool) -> Self:
        """Grades a checked row. `sampled` says that it is a rollout, whose media must be the generator's."""
        verdict = cls(row.index, row.masked, row.problem, row.exempt, row.in_dataset, row.counts(), repairs=row.repairs)
        if row.problem:
            return verdict
        for kind, total in () if row.left_as_stock else verdict.counts.items():
            levels = [entry.level for entry in row.record.of_kind(kind)]
            verdict.levels += [(kind, level) for level in levels + [Level.COUNT] * (total - len(levels))]
        reasons = {names.ROWS: ""} if verdict.counts else {}
        if sampled and job.route.repairs and verdict.counts and not (row.left_as_stock and not row.record):
            reasons |= _of_a_strict_row(row, job) if job.route.strict else _of_a_checked_row(row)
        for name, why in (reasons | row.unchecked).items():
            verdict.lacks.update({name: why}) if why else verdict.shows.append(name)
        return verdict

    def refused_items(self) -> dict[str, int]:
        """How many items of each kind go with a refused row. One without media counts once, by its fault's kind."""
        if self.counts:
            return self.counts
        unit = self.problem.misfits[0].kind if self.problem and self.problem.misfits else "image"
        return {modality_of(unit).kind: 1}

    def to_json(self) -> str:
        """The verdict as a note. Its `index` is left out, because rows are regrouped on their way."""
        return note_of(self.problem, verdict={k: v for k, v in vars(self).items() if k not in ("index", "problem")})

    @classmethod
    def from_json(cls, note: str, index: int) -> Self:
        return cls(index, problem=refusal_in(note), **json.loads(note)["verdict"])


def _of_a_strict_row(row: Row, job: Job) -> dict[str, str]:
    """For each protection that the row's media should have, why an item falls short of it, or "" if none does."""
    found = {names.SEAL: ""} if any(entry.sealed for entry in row.record.entries) else {}
    for kind in row.counts():
        entries = row.record.of_kind(kind)
        why = next(filter(None, (_shortfall(entry, job) for entry in entries)), "")
        if not entries and not job.route.carried:
            why = (
                "Some rollouts were made without this package, or by code that it does not wrap, so their "
                f"{kind}s are only counted, and neither repaired nor verified"
            )
        found[names.of_kind(kind)] = why
    return found


def _shortfall(entry: Entry, job: Job) -> str:
    if entry.level is Level.COUNT:
        return f"Some {entry.kind}s were only counted, because their size in vLLM or their file could not be told"
    if entry.captured:
        return ""
    if job.route.generator == "vllm" and not job.route.gym:
        return f"vLLM made no record of some {entry.kind}s, so they were remade by their counts alone"
    if job.observed and job.vision and entry.settings not in (job.vision.settings, job.vision.video):
        return f"Some {entry.kind}s were made with other settings than those that vLLM was seen to use"
    return ""


def _of_a_checked_row(row: Row) -> dict[str, str]:
    unturned = (
        "Some prompts were made without this package, or not by `vlm_hf_data_processor`, so their images are only "
        "counted, and neither turned nor flattened as vLLM does"
    )
    uncompared = (
        "Some prompts were not shown to be vLLM's: its workers lack this package, or tokenise the text otherwise"
    )
    turns = int(row.starts_of_responses().sum())
    return {
        names.PICTURE: unturned * (row.notes.repaired is None),
        names.SIZES: uncompared * (row.notes.compared < turns),
    }
