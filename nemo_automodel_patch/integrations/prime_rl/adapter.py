"""Prime-RL's multimodal adapter for Nemotron Omni, where it has none."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from ... import reporting, rollout, settings
from ...activation.control import require
from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import required
from ...families.nemotron_omni import NANO, NemotronOmni
from ...insertion.check import COUNTS
from ...media.image.settings import ImageSettings
from ...media.image.sources import Source
from ...media.modality import Parts
from ...media.pixels import padded
from ...media.registry import modality_of
from ...record.record import Record

MODEL_TYPES = frozenset({"nemotron_h_omni", NANO})


class NemotronHOmniAdapter:
    """Makes the pixels that vLLM made, also where it shrank an image to fit its context.

    Args:
        pad: pads images of mixed sizes with zeros, for a model that crops by `imgs_sizes`. Otherwise they are flat.
        overrides: fields of `rollout.ImageSettings` in which the generator differs from the image processor.
            A trainer's job has no use for them, because it observes the generator.
    """

    model_types = MODEL_TYPES

    def __init__(self, *, pad: bool = False, **overrides: Any) -> None:
        self.pad, self._overrides = pad, overrides

    @property
    def forward_policy(self) -> Any:
        from prime_rl.multimodal.base import ForwardPolicy

        return ForwardPolicy(requires_mm_token_type_ids=True, defer_context_parallelism=True)

    def materialize(self, image_processor: Any, images: Sequence[Source], placeholder_lengths: Sequence[int]) -> Any:
        """Prime-RL's `MaterializedMM`. Raises `AlignmentError` for a length that vLLM cannot have given its image."""
        if "prime_rl.trainer" in sys.modules:  # without our patch of it, the trainer drops transparency first
            with reporting.guard("materialize"):
                require("prime_rl")
        # In report mode vLLM may choose either of two grids, and a job must not stop for that.
        assumed: dict[str, Any] = {"resize": settings.resize(), "one_grid": settings.reporting()}
        known = replace(settings_of_processor(image_processor), **assumed | self._overrides)
        batch = rollout.reproduce(images, placeholder_lengths, known)
        return materialized(self, modality_of("image").views(batch.pixel_values, batch.record), batch.record)


def settings_of_processor(image_processor: Any) -> ImageSettings:
    """The settings of a checkpoint's image processor. For our model they stand in its place."""
    if isinstance(image_processor, ImageSettings):
        return image_processor
    return ImageSettings.from_processor(image_processor)


def materialized(adapter: Any, images: Sequence[Parts], record: Record) -> Any:
    """Prime-RL's `MaterializedMM` of these images. Its own model takes mixed sizes as one flat tensor."""
    from prime_rl.multimodal.base import MaterializedMM

    tiles = [tile for image in images for tile in image]
    if len({tile.shape for tile in tiles}) == 1:
        pixels = torch.stack(tiles)
    elif getattr(adapter, "pad", False):
        pixels = padded(tiles)
    else:
        pixels = torch.cat([tile.reshape(-1) for tile in tiles])
    batch = rollout.ImageBatch(pixels, record)
    kwargs = {name: getattr(batch, name) for name in ("pixel_values", "imgs_sizes", COUNTS, "num_patches")}
    return MaterializedMM(kwargs=kwargs, forward_policy=adapter.forward_policy)


def is_omni(model_types: object) -> bool:
    """Whether a model type, or any in a collection of them, is Nemotron Omni's."""
    return NemotronOmni.is_named("", {"model_type": model_types})


def install(module: ModuleType, edits: Edits) -> None:
    adapters = required(module, "_BY_MODEL_TYPE")
    if is_omni(list(adapters)):
        raise NotNeeded("Prime-RL has its own adapter for Nemotron Omni, which prime-rl-sources corrects")
    for model_type in MODEL_TYPES:
        edits.set_item(adapters, model_type, NemotronHOmniAdapter())
