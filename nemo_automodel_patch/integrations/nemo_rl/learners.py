"""`Learner`: what the model in a policy's workers accepts, and how the driver makes a bad row harmless to it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ... import settings
from ...core import causes
from ...core.fit import fit
from ...core.runs import Run, Tokens
from ...errors import AlignmentError, Misfit, count
from ...families.family import Family
from ...insertion.certain import TYPES
from ...insertion.check import COUNTS, MASK
from ...insertion.pairing import hold_to_record
from ...media.modality import Modality, Tensors
from ...media.registry import modality_of
from ...record.compare import compare
from . import once
from .route import AUTOMODEL, MEGATRON, Route
from .rows import HOST, Row, host_copies, located, modalities_apart
from .transport import FIELDS, MEGATRON_SOUND, SOUND_FIELDS, part_of, take_out

# The batch fields of each modality that has more than its `argument` and its `layout_argument`.
_FIELDS = {
    "image": ("pixel_values", "imgs_sizes", "num_frames", "num_patches", "image_flags", COUNTS),
    "sound": SOUND_FIELDS,
}


class Learner(ABC):
    """The driver's view of the model that a batch goes to."""

    def check(self, rows: Sequence[Row], batch: Any) -> None:  # noqa: B027 (a model may need no further check)
        """Sets the `problem` of each row whose media fit, but which this model would still get wrong."""

    def judge_without_masks(self, rows: Sequence[Row]) -> list[Row]:
        """Returns the rows whose verdict cannot wait for the loss masks, which PPO's call for log-probs lacks."""
        return []

    @abstractmethod
    def prepare(self, batch: Any, broken: list[int]) -> Any:
        """Returns the batch for the workers, in which the `broken` rows cannot stop the model or shift a feature.

        The given batch and its tensors stay as they are.
        """

    def prepare_in_place(self, batch: Any, broken: list[int]) -> Any:
        """As `prepare`, for the data plane: every row keeps its length, and only packed fields are added or changed."""
        return self.prepare(batch, broken)


def learner_for(family: Family, route: Route) -> Learner:
    """Returns the learner of a policy with this family and route."""
    if not family.strict:
        return CheckedLearner(family, by_type=family.fills_by_type and route.learner == AUTOMODEL)
    if route.strict_forward:
        return StrictLearner(family.tokens)
    return StockLearner(family.tokens, hears=family.hears and route.learner == MEGATRON, spellings=family.spellings)


@dataclass(frozen=True)
class StrictLearner(Learner):
    """AutoModel with strict insertion. Its `forward` checks the seal, and `policy_worker` tells it the slots."""

    tokens: Mapping[str, Tokens]

    def check(self, rows: Sequence[Row], batch: Any) -> None:
        """In report mode `forward` is stock's, so the driver checks the seal and looks for stray placeholders."""
        for row in rows if settings.reporting() else ():
            fitted = row.problem is None
            StockLearner(self.tokens).check([row], batch)
            if fitted and row.problem and row.problem.code == causes.STRAY_PLACEHOLDER.code:
                row.problem, row.repairs = None, [("image", causes.STRAY_PLACEHOLDER.code)]

    def prepare_in_place(self, batch: Any, broken: list[int]) -> Any:
        """The workers deal with a broken row that has pixels, since it is masked. Any other row becomes text."""
        batch, text = copy.copy(batch), [row for row in broken if not part_of(batch, "pixel_values", row)]
        for modality in (modality_of("image"), *modalities_apart(self.tokens)) if text else ():
            take_out(batch, text, self.tokens[modality.unit], (*_fields(modality), *FIELDS))
        return batch

    def judge_without_masks(self, rows: Sequence[Row]) -> list[Row]:
        """A row that has media and only seems broken would train later, so it must not get a stand-in's log-probs."""
        return [row for row in rows if row.parts and not row.refused]

    def prepare(self, batch: Any, broken: list[int]) -> Any:
        batch = copy.copy(batch)
        if broken:
            batch["sample_mask"] = batch.get("sample_mask", torch.ones(len(batch["input_ids"]))).clone()
            batch["sample_mask"][broken] = 0
        batch[HOST] = host_copies(batch)
        return batch


@dataclass(frozen=True)
class StockLearner(Learner):
    """A strict family's model that runs without this package: Megatron's, a checkpoint's own code, or a value model.

    It takes every packed field as an argument and every placeholder for a slot, even in a masked row, and compares only
    the totals. So the driver checks the seal in its place, and takes a broken row's media and placeholders out.

    Attributes:
        tokens, spellings: as in `Family`.
        hears: whether it takes a sound's placeholder for a slot even in a batch without sound, as Megatron's does.
    """

    tokens: Mapping[str, Tokens]
    hears: bool = False
    spellings: Mapping[str, str] = field(default_factory=dict)

    def check(self, rows: Sequence[Row], batch: Any) -> None:
        for row in (row for row in rows if row.problem is None and not row.left_as_stock):
            recorded = [each for each in modalities_apart(self.tokens) if row.record.of_kind(each.kind)]
            slotted = modalities_apart(self.tokens) if self.hears else recorded
            try:
                for modality in ([modality_of("image")] if row.parts and row.paired else []) + slotted:
                    runs = [run for run in row.runs[modality.kind] if modality.resizable or not run.cut]
                    self._refuse_strays(row, runs, modality, batch.get(MASK))
                if not row.masked:
                    _check_seals(row, batch, recorded)
            except AlignmentError as error:
                row.problem = located(row, error)

    def prepare(self, batch: Any, broken: list[int]) -> Any:
        batch = without_our_fields(batch)
        pictured = [row for row in broken if part_of(batch, "pixel_values", row) or part_of(batch, "imgs_sizes", row)]
        if pictured and self.tokens:
            take_out(batch, pictured, self.tokens["image"], _FIELDS["image"])
        # A refused sound has placeholders and no clips, so here every broken row counts.
        for modality in modalities_apart(self.tokens) if broken else ():
            take_out(batch, broken, self.tokens[modality.unit], _fields(modality))
        return batch

    def _refuse_strays(self, row: Row, runs: Sequence[Run], modality: Modality, valid: Tensor | None) -> None:
        """Raises `AlignmentError` if the row has one of the modality's placeholders outside of its `runs`."""
        placeholder = self.tokens[modality.unit].placeholder
        stray = row.ids == placeholder
        if valid is not None:  # later releases tell the model which are slots
            stray &= valid[row.index].numpy() != 0
        for run in runs:
            stray[run.start : run.start + run.length] = False
        if not stray.any():
            return
        token = self.spellings.get(modality.unit, f"token {placeholder}")
        detail = (
            f"{count(int(stray.sum()), 'placeholder')} outside of any {modality.kind}, the first at {stray.argmax()}"
        )
        remedy = (
            f"list `{token}` in `policy.generation.bad_words`, or on Gym in the model's `extra_body.bad_words`, "
            "and take it out of the dataset's text."
        )
        summary = f"The learner would take `{token}` in the text for a slot."
        cause = replace(causes.STRAY_PLACEHOLDER, remedy=remedy)
        raise AlignmentError(summary, [Misfit(modality.unit, detail=detail)], cause)


@dataclass(frozen=True)
class CheckedLearner(Learner):
    """A checked family's model, in any backend. It inserts its own images, and compares only the totals.

    Attributes:
        by_type: whether it finds its slots by their token type, so that other placeholders do it no harm.
    """

    family: Family
    by_type: bool

    def check(self, rows: Sequence[Row], batch: Any) -> None:
        """Marks each row with a placeholder outside of its images. A policy may sample one, so no limit applies."""
        for row in () if self.by_type and TYPES in batch else rows:
            placeholders = (row.ids == self.family.tokens["image"].placeholder).sum()
            if row.items and placeholders > sum(item.features or 0 for item in row.items):
                what = "has a placeholder outside of its images, which the model would take for a slot"
                row.problem = AlignmentError(f"Sample {row.index} {what}.", cause=causes.STRAY_PLACEHOLDER)
                row.exempt = True

    def judge_without_masks(self, rows: Sequence[Row]) -> list[Row]:
        """Clears the problem of each row without images: its placeholders may be text that the policy sampled."""
        for row in (row for row in rows if not row.parts):
            row.problem = None
        return []

    def prepare(self, batch: Any, broken: list[int]) -> Any:
        """Replaces a broken row that has images by a masked copy of a healthy one, and makes text of any other.

        Dropping the images would be simpler, but a rank that skips a sharded vision tower hangs the others.
        """
        batch, rows = without_our_fields(batch), range(len(batch["input_ids"]))
        if not broken:
            return batch
        pictured = [row for row in rows if part_of(batch, self.family.media_arguments[0], row)]
        healthy = next((row for row in pictured if row not in broken), None)
        copied = [] if healthy is None else [row for row in broken if row in pictured]
        batch = batch.select_indices([healthy if row in copied else row for row in rows])  # its tensors are new
        if "sample_mask" in batch:
            batch["sample_mask"][broken] = 0
        return self.prepare_in_place(batch, [row for row in broken if row not in copied])

    def prepare_in_place(self, batch: Any, broken: list[int]) -> Any:
        batch = without_our_fields(batch)
        take_out(batch, broken, self.family.tokens["image"], self.family.media_arguments)
        if TYPES in batch:
            types = batch[TYPES] = batch[TYPES].clone()
            types[broken] = types[broken].masked_fill(types[broken] == 1, 0)  # 1 marks an image's tokens
        return batch


def _fields(modality: Modality) -> Sequence[str]:
    return _FIELDS.get(modality.kind, (modality.argument, modality.layout_argument))


def without_our_fields(batch: Any) -> Any:
    """Returns a copy of the batch that has only stock's fields."""
    batch = copy.copy(batch)
    for name in FIELDS:
        batch.pop(name, None)
    return batch


def _check_seals(row: Row, batch: Any, apart: Sequence[Modality]) -> None:
    """Raises `AlignmentError` unless the row's pixels, and its values of the modalities `apart`, are the recorded."""
    for paired in row.paired:
        if row.record.of_kind(modality_of(paired.media.kind).kind):
            measured = once.measured(part_of(batch, "pixel_values", row.index), row.sizes)
            hold_to_record(row.record, paired, {"image": measured})
    for modality in apart:
        entries, runs = row.record.of_kind(modality.kind), row.runs[modality.kind]
        if (own := _tensors(batch, row.index, modality)) is None:
            fit(runs, [], modality.unit)
        else:
            values = modality.split(own, runs, entries[0].settings, entries).values
            compare(modality, entries, list(map(modality.measure, values)))


def _tensors(batch: Any, row: int, modality: Modality) -> Tensors | None:
    """Returns a row's values of one modality, from AutoModel's fields or Megatron's. None if it has neither."""
    values, layout = (part_of(batch, name, row) for name in (modality.argument, modality.layout_argument))
    if not values and modality.kind == "sound":
        values, lengths = (part_of(batch, name, row) for name in MEGATRON_SOUND)
        layout = [torch.arange(values[0].shape[1]) < each[:, None] for each in lengths if values]
    return Tensors(torch.cat(values), torch.cat(layout).numpy() if layout else None) if values else None
