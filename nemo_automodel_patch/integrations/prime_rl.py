"""Prime-RL's multimodal adapter for Nemotron Omni: ours where it has none, and otherwise its own, corrected."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from .. import reporting, rollout, settings
from ..activation.control import require
from ..activation.edits import Edits, NotNeeded
from ..activation.wrapping import Call, required, wrap
from ..core.fit import Item, fit
from ..core.runs import find_runs, runs_of
from ..families.nemotron_omni import NemotronOmni
from ..families.registry import family_of_model
from ..insertion.check import COUNTS, MASK
from ..media.image.sources import Source
from ..media.modality import Tensors
from ..media.pixels import padded
from ..readback import read
from ..record.compare import repair_cause
from ..rollout.materialize import Request, materialize

_TYPES, _IMAGE = "mm_token_type_ids", 1  # Prime-RL's mask of slots, and its value for an image's


class NemotronHOmniAdapter:
    """Makes the pixels that vLLM made, also where it shrank an image to fit its context.

    Args:
        pad: accepts images of mixed sizes, for a model that crops by `imgs_sizes`. Prime-RL's own stacks them.
        overrides: fields of `rollout.ImageSettings` in which the generator differs from the image processor.
    """

    model_types = frozenset({"nemotron_h_omni"})

    def __init__(self, *, pad: bool = False, **overrides: Any) -> None:
        self._pad, self._overrides = pad, overrides

    @property
    def forward_policy(self) -> Any:
        from prime_rl.multimodal.base import ForwardPolicy

        return ForwardPolicy(requires_mm_token_type_ids=True, defer_context_parallelism=True)

    def materialize(self, image_processor: Any, images: Sequence[Source], placeholder_lengths: Sequence[int]) -> Any:
        """Prime-RL's `MaterializedMM`. Raises `AlignmentError` for a length that vLLM cannot have given its image."""
        _require_patches()
        batch = rollout.reproduce(images, placeholder_lengths, _settings(image_processor, self._overrides))
        return _materialized(batch, self.forward_policy, pad=self._pad)


def _settings(image_processor: Any, overrides: Mapping[str, Any]) -> rollout.ImageSettings:
    return rollout.ImageSettings.from_processor(image_processor, **{"resize": settings.resize(), **overrides})


def _materialized(batch: rollout.ImageBatch, forward_policy: Any, *, pad: bool = False) -> Any:
    from prime_rl.multimodal.base import MaterializedMM

    shapes = dict.fromkeys(f"{height}x{width}" for height, width in batch.imgs_sizes.tolist())
    if len(shapes) > 1 and not pad:
        raise ValueError(
            f"Prime-RL stacks a micro-batch's images, but these were processed to {' and '.join(shapes)} pixels. "
            "Give all images one size before generation, small enough that vLLM does not shrink them."
        )
    names = ("pixel_values", "imgs_sizes", COUNTS, "num_patches")
    return MaterializedMM(kwargs={name: getattr(batch, name) for name in names}, forward_policy=forward_policy)


def install(module: ModuleType, edits: Edits) -> None:
    """Registers our adapter in Prime-RL, unless it has its own."""
    adapters = required(module, "_BY_MODEL_TYPE")
    missing = NemotronHOmniAdapter.model_types - adapters.keys()
    for own in {type(each) for each in adapters.values() if _is_omni(each)}:
        wrap(edits, own, "materialize", _guard)
    if not missing:
        raise NotNeeded("Prime-RL has its own adapter for Nemotron Omni, which prime-rl-sources corrects")
    for model_type in missing:
        edits.set_item(adapters, model_type, NemotronHOmniAdapter())


def _is_omni(owner: Any) -> bool:
    """Whether a Prime-RL adapter, or a model's config, is for Nemotron Omni."""
    return NemotronOmni.is_named("", {"model_type": getattr(owner, "model_types", getattr(owner, "model_type", ""))})


def _guard(call: Call) -> Any:
    _require_patches()
    return call()


def _require_patches() -> None:
    if "prime_rl.trainer" in sys.modules:  # without our patch of it, the trainer drops transparency first
        with reporting.guard("materialize"):
            require("prime_rl")


def install_sources(module: ModuleType, edits: Edits) -> None:
    """Makes the adapters work from the rollout's original files, which still have their transparency."""

    def materialize(call: Call) -> Any:
        adapter, processor, images = call["adapter"], call["processor"], call["refs"].images
        omni = _is_omni(adapter) and hasattr(processor, "image_processor")
        # Anything but inline images is Prime-RL's to refuse: a rollout must not name a file for the trainer to read.
        if not omni or not all(ref.url.startswith("data:image/") for ref in images):
            return call()
        urls, lengths = [ref.url for ref in images], [ref.length for ref in images]
        if isinstance(adapter, NemotronHOmniAdapter):  # stock has none, and so cannot run this job
            return adapter.materialize(processor.image_processor, urls, lengths)
        return _corrected(call, urls, lengths)

    wrap(edits, module, "materialize_mm_refs", materialize, "refs processor adapter", report=materialize)


def _corrected(call: Call, urls: list[str], lengths: list[int]) -> Any:
    """Runs Prime-RL's own adapter, and replaces its result only if that is not what vLLM saw."""
    made, own = None, None
    with contextlib.suppress(ValueError):  # it refuses an image that vLLM shrank
        made = call()
        own = Tensors(made.kwargs["pixel_values"], made.kwargs["imgs_sizes"].numpy())
    known = _settings(call["processor"].image_processor, {})
    (items,) = materialize([Request(urls, runs_of(lengths), known, own=own)])
    if isinstance(items, Exception):
        raise items
    images, record = [item.values for item in items], rollout.Record(item.entry for item in items)
    repaired = [index for index, image in enumerate(record) if image.repaired]
    if settings.reporting():
        sizes = [] if own is None or own.layout is None else own.layout.tolist()
        for index in repaired:
            where = "image {} of a micro-batch, which vLLM had at {}x{} pixels".format(index, *record[index].size)
            reporting.would("repair", "image", repair_cause(record[index], sizes), where)
    if not repaired or settings.reporting():
        return made
    batch = rollout.ImageBatch(padded([tile for image in images for tile in image]), record)
    return _materialized(batch, call["adapter"].forward_policy)


def install_slots(module: ModuleType, edits: Edits) -> None:
    """Checks each image against its own run of placeholders before Prime-RL calls the model."""

    def forward(call: Call) -> Any:
        model, media, types = call["model"], call["mm_kwargs"] or {}, call[_TYPES]
        if types is None or COUNTS not in media or types.shape != call["input_ids"].shape or not _is_omni(model.config):
            return call()
        # Prime-RL's model compares the totals. Here each image is held to its own run in the mask.
        host = read({"ids": call["input_ids"], MASK: types == _IMAGE, COUNTS: media[COUNTS]})
        tokens = NemotronOmni.of_config(vars(model.config)).tokens["image"]
        runs = find_runs(host["ids"], tokens, has_media=True, valid=host[MASK])
        fit(runs, [Item(features) for features in host[COUNTS].reshape(-1).tolist()])
        if family_of_model(model) and not settings.reporting():
            call["mm_kwargs"] = media | {MASK: types == _IMAGE}
        return call()

    wrap(edits, module, "forward", forward, f"model input_ids mm_kwargs {_TYPES}", report=forward)
