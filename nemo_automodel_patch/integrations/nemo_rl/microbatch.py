"""In the policy worker: checks each row against its record, and tells `forward` which tokens are slots."""

import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ... import settings
from ...activation.edits import Edits
from ...insertion.media import Spec
from ...insertion.runs import Run, find_runs
from ..automodel.shape import CLASS
from . import notes
from .rows import Row, check_rows, part_of
from .wrapping import Call, around

MASK = "media_token_validity_mask"
_MODELS = {CLASS, "NemotronHOmniForCausalLM"}
_BATCH = "_nemo_automodel_patch_batch"

logger = logging.getLogger("nemo_automodel_patch")


def install_data(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        inputs = call()
        inputs.vlm_kwargs.pop(notes.KEY, None)
        setattr(inputs, _BATCH, call["mb"])  # the rows are known here, and the model only later
        return inputs

    around(edits, module, "process_microbatch", "mb", process)


def install_forward(module: ModuleType, edits: Edits) -> None:
    def forward(call: Call) -> Any:
        model, inputs = call["model"], call["processed_inputs"]
        if not _is_ours(model, inputs):
            return call()

        def hook(model: Any, args: Any, arguments: dict[str, Any]) -> Any:
            return args, amended(arguments, model, inputs)

        with model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True):
            return call()

    def build(call: Call) -> Any:
        model, inputs = call["model"], call["processed_inputs"]
        return amended(call(), model, inputs) if _is_ours(model, inputs) else call()

    if hasattr(module, "_build_model_batch"):  # later releases build the arguments first, and shard them
        around(edits, module, "_build_model_batch", "model processed_inputs", build)
    else:
        around(edits, module, "model_forward", "model processed_inputs", forward)


def _is_ours(model: Any, inputs: Any) -> bool:
    return hasattr(inputs, _BATCH) and any(cls.__name__ in _MODELS for cls in type(model).__mro__)


def amended(arguments: Mapping[str, Any], model: Any, inputs: Any) -> dict[str, Any]:
    """`forward`'s arguments. A healthy microbatch keeps them as they are."""
    arguments, batch, ids = dict(arguments), getattr(inputs, _BATCH), arguments["input_ids"]
    no_slots = {MASK: torch.zeros_like(ids, dtype=torch.bool)}
    if getattr(inputs, "cp_buffers", None):  # the rows are sharded by now, and NeMo-RL allows no media with that
        return arguments | no_slots

    spec = Spec.of(model)
    rows = check_rows(batch, spec, pixels=True)
    for row in rows:
        if row.problem is not None and not row.masked:
            raise notes.restated(row.problem, [replace(misfit, row=row.index) for misfit in row.problem.misfits])
    if any(row.pixels for row in rows) and not settings.job():
        _warn_of_driver()

    slots = np.zeros((len(rows), len(rows[0].prompt)), dtype=bool)
    for row in rows:
        runs = [] if row.problem else list(row.runs)
        if spec.sound is not None:
            heard = bool(part_of(batch, "sound_features", row.index))
            runs += find_runs(row.prompt, spec.sound, has_media=heard) if heard or not row.masked else []
        _mark(slots[row.index], runs)
    if any(row.problem and (row.pixels or row.sizes) for row in rows):
        arguments |= _stand_ins(arguments, rows, slots, spec)
    elif MASK not in arguments and np.array_equal(slots, _placeholders(batch["input_ids"], spec)):
        return arguments
    # Packed ids are shaped unlike the rows. They come without media, so a slot among them is an error anyway.
    return arguments | ({MASK: torch.from_numpy(slots).to(ids.device)} if slots.any() else no_slots)


def _mark(slots: np.ndarray, runs: Sequence[Run]) -> None:
    for run in runs:
        slots[run.start : run.start + run.length] = True


def _placeholders(ids: torch.Tensor, spec: Spec) -> np.ndarray:
    return np.isin(ids.cpu().numpy(), [tokens.placeholder for tokens in (spec.image, spec.sound) if tokens])


def _stand_ins(arguments: Mapping[str, Any], rows: Sequence[Row], slots: np.ndarray, spec: Spec) -> dict[str, Any]:
    """Shrinks each image of a broken, masked row to one feature, and gives it a slot in `slots`.

    Dropping the images would be simpler, but a rank that skips a sharded vision tower hangs the others.
    """
    ids, step = arguments["input_ids"].clone(), spec.pixels_per_feature or 0
    sizes: list[tuple[int, int]] = []
    kept: list[int] = []
    first = 0
    for row in rows:
        entries = range(first, first := first + row.entries)
        if row.problem is None:
            sizes += row.sizes if row.pixels else []
            kept += entries
            continue
        slots[row.index] = False
        places = list(range(0, ids.shape[1], 2))[: row.entries]
        ids[row.index, places], slots[row.index, places] = spec.image.placeholder, True
        sizes += [(step, step)] * len(places)
        kept += entries[: len(places)]
    pixels = arguments.get("pixel_values")
    changes = {"input_ids": ids, "imgs_sizes": torch.tensor(sizes, device=ids.device) if sizes else None}
    if pixels is not None and len(kept) < len(pixels):
        changes["pixel_values"] = pixels[kept]
    return changes | {name: None for name in ("num_patches", "num_tokens") if name in arguments}


@functools.cache
def _warn_of_driver() -> None:
    if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
        logger.warning(
            "nemo-automodel-patch is live in this policy worker but not in the driver, so images are only counted, "
            "and neither repaired nor verified. See docs/nemo-rl.md#install."
        )
