"""Puts the check of rows into AutoModel's fine-tuning recipe, and counts the masked ones over all ranks."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from ... import settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core.causes import TOO_MANY_MASKED
from ...errors import AlignmentError, count
from ...families.registry import family_of_model
from ...insertion.check import SKIPPED
from .bad_rows import CheckedCollator, NumberedDataset

_LOADERS = {"dataloader": "dataset", "val_dataloader": "validation dataset"}


def install(module: ModuleType, edits: Edits) -> None:
    # The launcher runs the recipe's own file as `__main__`, which no import hook sees. Its set-up ends with this call.
    wrap(edits, required(module, "BaseRecipe"), "load_checkpoint", _guard, "self")


def _guard(call: Call) -> Any:
    recipe = call["self"]
    model = next(iter(getattr(recipe, "model_parts", ())), None)
    family = family_of_model(getattr(model, "module", model))
    # Only the VLM recipe has a processor. A pipeline's collator hides the media, so there `forward` alone checks.
    if family is None or not hasattr(recipe, "processor") or getattr(recipe, "pp_enabled", False):
        return call()
    for attribute, name in _LOADERS.items():
        loader: Any = getattr(recipe, attribute, None)
        if getattr(loader, "batch_sampler", None) is None or isinstance(loader.collate_fn, CheckedCollator):
            continue
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            vars(loader)["dataset"] = NumberedDataset(loader.dataset)  # a loader refuses the assignment
            loader.collate_fn = CheckedCollator(loader.collate_fn, family, name)
    if settings.max_masked() and "_run_train_optim_step" not in vars(recipe):
        recipe._run_train_optim_step = partial(_counted_step, recipe, recipe._run_train_optim_step)
    return call()


def _counted_step(recipe: Any, step: Any, batches: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    """Every rank takes part in the count, and so all of them stop or none."""
    masked = sum(batch[SKIPPED].masked_rows for batch in batches if SKIPPED in batch)
    masked, rows = recipe._dp_allreduce(torch.tensor([masked, sum(len(batch["labels"]) for batch in batches)])).tolist()
    if masked / rows > settings.max_masked():
        summary = f"{masked} of this step's {count(rows, 'row')} cannot be trained on their media"
        allowed = f"{settings.MAX_MASKED}={settings.max_masked():g}"
        raise AlignmentError(f"{summary}, more than {allowed} allows.", cause=TOO_MANY_MASKED)
    logged = step(batches, *args, **kwargs)
    logged.metrics["images/masked_samples"] = masked
    return logged
