"""Checks each batch of AutoModel's fine-tuning recipe as it is collated, where its rows' indices are still known."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import settings
from ...core.fit import Media
from ...errors import AlignmentError, listed, logger, restated
from ...families.family import Family
from ...insertion.check import MASK, SKIPPED, Skipped, check
from ...insertion.packing import describe_documents
from ...insertion.text import IGNORE

Batch = dict[str, Any]
_VIDEOS = "pixel_values_videos"


class Numbered(NamedTuple):
    number: int
    example: Any


class NumberedDataset:
    """A dataset whose examples know their index."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: list[int]) -> list[Numbered]:
        together = getattr(self.dataset, "__getitems__", None)
        examples = together(indices) if together else [self.dataset[index] for index in indices]
        return list(map(Numbered, indices, examples))

    def __getitem__(self, index: int) -> Numbered:
        return Numbered(index, self.dataset[index])

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dataset"), name)  # a copy asks before it has one


@dataclass(frozen=True)
class CheckedCollator:
    """The recipe's collator, for `Numbered` examples. A batch that fits is returned as it made it."""

    collate: Callable[[list[Any]], Batch]
    family: Family
    dataset_name: str

    def __call__(self, rows: Sequence[Numbered]) -> Batch:
        batch = self.collate([row.example for row in rows])
        if not isinstance(batch, dict) or not {"input_ids", "labels"} <= batch.keys():
            return batch
        error = self._misfit(batch)
        if error is None:
            return batch
        # Nothing in a batch says whose each image is, so its rows are collated again, one by one.
        singles = [batch] if len(rows) == 1 else [self.collate([row.example]) for row in rows]
        errors = {place: found for place, found in enumerate(map(self._misfit, singles)) if found}
        videos = [single[_VIDEOS] for single in singles if single.get(_VIDEOS) is not None]
        if videos:  # the collator joins every row's frames, and so loses where a video ends
            batch[_VIDEOS] = videos
            if not errors and self._misfit(batch) is None:
                return batch
        if not errors or len(batch["input_ids"]) != len(rows):
            raise self._named(error, rows, batch)
        labelled = [place for place in errors if (batch["labels"][place] != IGNORE).any()]
        if labelled and not settings.max_masked():
            fix = f" To mask such rows, set {settings.MAX_MASKED}."
            raise self._named(errors[labelled[0]], [rows[labelled[0]]], batch, fix)
        masked = self._without(list(errors), batch, singles, len(labelled))
        if self._misfit(masked):  # such as pixels that no encoder could take
            raise self._named(next(iter(errors.values())), [rows[next(iter(errors))]], batch, " It cannot be masked.")
        for place, found in errors.items():
            verdict = "Masked out of the loss" if place in labelled else "No labels are left, so it trains nothing"
            logger.warning("%s: %s", verdict, self._named(found, [rows[place]], batch))
        return masked

    def _misfit(self, batch: Batch) -> AlignmentError | None:
        """The error that `forward` would raise for this batch, or None.

        `forward` never sees the labels. If the batch fits only once they tell text from slots, it gets a mask of slots.
        """
        ids, labels = batch["input_ids"], batch["labels"]
        try:
            check(self.family, ids, dict(batch, labels=None))
        except AlignmentError as error:
            try:  # the recipe's labels are shifted
                placements = check(self.family, ids, dict(batch, labels=labels.roll(1, dims=-1)))
            except AlignmentError:
                return error
            if not placements and not (labels != IGNORE).any():
                return error  # so that it is named in the log
            batch[MASK] = torch.zeros_like(ids, dtype=torch.bool)
            for span in (span for placement in placements for span in placement.spans):
                batch[MASK].view(-1)[span.position : span.position + span.length] = True
        return None

    def _without(self, places: list[int], batch: Batch, singles: list[Batch], counted: int) -> Batch:
        """The batch with no label and no slot in these rows. Their media stay, so every rank encodes as on stock."""
        ids, labels = batch["input_ids"].clone(), batch["labels"].clone()
        placeholders = torch.tensor([tokens.placeholder for tokens in self.family.tokens.values()])
        ids[places], labels[places] = ids[places].masked_fill(torch.isin(ids[places], placeholders), 0), IGNORE
        entries, seen = defaultdict[str, set[int]](set), Counter[str]()
        for place, single in enumerate(singles):
            for media in self._media(single):
                if place in places:
                    entries[media.kind].update(range(seen[media.kind], seen[media.kind] + len(media.rows)))
                seen[media.kind] += len(media.rows)
        return batch | {"input_ids": ids, "labels": labels, SKIPPED: Skipped(dict(entries), counted)}

    def _media(self, batch: Mapping[str, Any]) -> list[Media]:
        given = {name: batch[name] for name in self.family.media_arguments if batch.get(name) is not None}
        small: dict[str, Tensor] = {name: given[name] for name in self.family.small_arguments if name in given}
        try:
            return self.family.items(given, {name: torch.as_tensor(each).numpy() for name, each in small.items()})
        except AlignmentError:
            return []

    def _named(self, error: AlignmentError, rows: Sequence[Numbered], batch: Batch, more: str = "") -> AlignmentError:
        ids = batch["input_ids"]
        noun = "Pack" if describe_documents(dict(batch, position_ids=None), ids.numel()) else "Row"
        where = f"{noun}{'s' * (len(rows) > 1)} {', '.join(str(row.number) for row in rows)} of the {self.dataset_name}"
        misfits = error.misfits if len(rows) > 1 or not error.misfits else listed(error, row=None)
        return restated(error, misfits, f"{where}: {error.summary}{more}")
