"""Checks each batch of AutoModel's fine-tuning recipe as it is collated, where its rows' indices are still known."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core.causes import TOO_MANY_MASKED
from ...core.fit import Media
from ...errors import AlignmentError, count, listed, log, restated
from ...families.family import Family, value_at
from ...families.registry import family_named, family_of_model
from ...insertion.check import MASK, SKIPPED, Skipped, check
from ...insertion.packing import describe_documents
from ...insertion.text import IGNORE
from ...media.registry import MODALITIES
from ...media.sound.geometry import SoundSettings
from ..served import is_served, padded_sounds
from . import dead_lora
from .examples import Padding, ServingCollator, overlooks_pictures

Batch = dict[str, Any]
_VIDEOS = "pixel_values_videos"
_VERBS = ("repair", "refuse")
_LOADERS = {"dataloader": "dataset", "val_dataloader": "validation dataset"}


class Numbered(NamedTuple):
    number: int
    example: Any


class NumberedDataset:
    """Wraps a dataset so that each example comes with its index."""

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
        return getattr(object.__getattribute__(self, "dataset"), name)  # `copy` asks before `dataset` is set


@dataclass(frozen=True)
class CheckedCollator:
    """Wraps the recipe's collator: takes `Numbered` examples, and names or masks each row whose media do not fit."""

    collate: Callable[[list[Any]], Batch]
    family: Family
    dataset_name: str

    def __call__(self, rows: Sequence[Numbered]) -> Batch:
        batch = self.collate([row.example for row in rows])
        if not isinstance(batch, dict) or not {"input_ids", "labels"} <= batch.keys():
            return batch
        if settings.reporting():
            with reporting.guard("collate_fn"):
                self._name_misfit(rows, dict(batch))
            return batch
        error = self._misfit(batch)
        if error is None:
            return batch
        # A batch does not say which row an image belongs to, so its rows are collated again, one by one.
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
            log(f"{verdict}: {self._named(found, [rows[place]], batch)}")
        return masked

    def _name_misfit(self, rows: Sequence[Numbered], batch: Batch) -> None:
        """Logs the rows of the first batches that do not fit. Collating them singly could draw random numbers."""
        if (error := self._misfit(batch)) and reporting.is_early((self.dataset_name, error.code)):
            reporting.log(f"would refuse or mask: {self._named(error, rows, batch)}")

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
                return error  # the row trains nothing, but the log should name it
            batch[MASK] = torch.zeros_like(ids, dtype=torch.bool)
            for span in (span for placement in placements for span in placement.spans):
                batch[MASK].view(-1)[span.position : span.position + span.length] = True
        return None

    def _without(self, places: list[int], batch: Batch, singles: list[Batch], counted: int) -> Batch:
        """Returns the batch without labels or slots in these rows. Their media stay, so every rank still encodes."""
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


def install(module: ModuleType, edits: Edits) -> None:
    # The launcher runs the recipe's own file as `__main__`, which no import hook sees. Its set-up ends with this call.
    wrap(edits, required(module, "BaseRecipe"), "load_checkpoint", _guard, "self", report=_guard)


def _guard(call: Call) -> Any:
    """Puts the check into the data loaders of a recipe that trains a strict family's model."""
    recipe = call["self"]
    model = next(iter(getattr(recipe, "model_parts", ())), None)
    family = family_of_model(getattr(model, "module", model))
    if not hasattr(recipe, "processor"):  # only the VLM recipe has one
        return call()
    known = family or family_named("", {"model_type": value_at(model, "config.model_type")})
    if known is not None and known.name not in settings.families_off():
        with reporting.guard("load_checkpoint"):
            for part in recipe.model_parts:
                dead_lora.refuse_under_loss(part, getattr(recipe, "loss_fn", None))
    if is_served(known):
        reads_only_image = family is not None and overlooks_pictures(recipe)
        padding = partial(padded_sounds, type(family) if family else known, recipe.processor)
        for attribute in _LOADERS:
            _serve(getattr(recipe, attribute, None), family, reads_only_image, padding)
    if family is None or getattr(recipe, "pp_enabled", False):  # a pipeline's collator hides the media
        return call()
    for attribute, name in _LOADERS.items():
        loader: Any = getattr(recipe, attribute, None)
        if getattr(loader, "batch_sampler", None) is None or isinstance(loader.collate_fn, CheckedCollator):
            continue
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            vars(loader)["dataset"] = NumberedDataset(loader.dataset)  # a `DataLoader` forbids setting it
            loader.collate_fn = CheckedCollator(loader.collate_fn, family, name)
    if (settings.reporting() or settings.max_masked()) and "_run_train_optim_step" not in vars(recipe):
        step = _reported_step if settings.reporting() else _counted_step
        recipe._run_train_optim_step = partial(step, recipe, recipe._run_train_optim_step)
    return call()


def _serve(loader: Any, family: Any, reads_only_image: bool, padding: Padding) -> None:
    """Has a loader's collator take its pictures and sounds as vLLM will."""
    batches = getattr(loader, "batch_sampler", None) is not None
    if batches and not isinstance(loader.collate_fn, CheckedCollator | ServingCollator):
        config = getattr(family, "sound_config", None)
        sound = config and SoundSettings.from_config({"sound_config": config.to_dict()})
        loader.collate_fn = ServingCollator(loader.collate_fn, sound, reads_only_image, padding)


def _reported_step(recipe: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs one optimiser step as on stock, and logs what `forward` has counted in it on all ranks."""
    before = reporting.totals.copy()
    logged = step(*args, **kwargs)
    with reporting.guard("_run_train_optim_step"):
        added, names = reporting.totals - before, [(verb, each.kind) for verb in _VERBS for each in MODALITIES]
        own = [sum(number for key, number in added.items() if key[:2] == name) for name in names]
        for (verb, kind), number in zip(names, recipe._dp_allreduce(torch.tensor(own)).tolist(), strict=True):
            logged.metrics[f"{kind}s/would_{verb}"] = number
    return logged


def _counted_step(recipe: Any, step: Any, batches: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    """Runs one optimiser step, unless too many rows are masked. All ranks share the count, so all stop or none."""
    masked = sum(batch[SKIPPED].masked_rows for batch in batches if SKIPPED in batch)
    masked, rows = recipe._dp_allreduce(torch.tensor([masked, sum(len(batch["labels"]) for batch in batches)])).tolist()
    if masked / rows > settings.max_masked():
        summary = f"{masked} of this step's {count(rows, 'row')} cannot be trained on their media"
        allowed = f"{settings.MAX_MASKED}={settings.max_masked():g}"
        raise AlignmentError(f"{summary}, more than {allowed} allows.", cause=TOO_MANY_MASKED)
    logged = step(batches, *args, **kwargs)
    logged.metrics["images/masked_samples"] = masked
    return logged
