"""Prime-RL's multimodal adapter for Nemotron Omni, and its registration where Prime-RL has none."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .. import rollout, settings
from ..activation.control import require
from ..activation.edits import Edits, NotNeeded
from ..activation.wrapping import Call, required, wrap
from ..rollout.sources import Source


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
        from prime_rl.multimodal.base import MaterializedMM

        if "prime_rl.trainer" in sys.modules:  # without our patch of it, the trainer drops transparency first
            require("prime_rl")
        known = rollout.ImageSettings.from_processor(image_processor, **{"resize": settings.resize()} | self._overrides)
        batch = rollout.reproduce(images, placeholder_lengths, known)
        shapes = dict.fromkeys(f"{height}x{width}" for height, width in batch.imgs_sizes.tolist())
        if len(shapes) > 1 and not self._pad:
            raise ValueError(
                f"Prime-RL stacks a micro-batch's images, but these were processed to {' and '.join(shapes)} pixels. "
                "Give all images one size before generation, small enough that vLLM does not shrink them."
            )
        names = ("pixel_values", "imgs_sizes", "num_tokens", "num_patches")
        return MaterializedMM(kwargs={name: getattr(batch, name) for name in names}, forward_policy=self.forward_policy)


def install(module: ModuleType, edits: Edits) -> None:
    adapters = required(module, "_BY_MODEL_TYPE")
    missing = NemotronHOmniAdapter.model_types - adapters.keys()
    if not missing:
        raise NotNeeded("Prime-RL has its own adapter for Nemotron Omni")
    for model_type in missing:
        edits.set_item(adapters, model_type, NemotronHOmniAdapter())


def install_sources(module: ModuleType, edits: Edits) -> None:
    def materialize(call: Call) -> Any:
        adapter, processor, images = call["adapter"], call["processor"], call["refs"].images
        ours = isinstance(adapter, NemotronHOmniAdapter) and hasattr(processor, "image_processor")
        # Anything but inline images is Prime-RL's to refuse: a rollout must not name a file for the trainer to read.
        if not ours or not all(ref.url.startswith("data:image/") for ref in images):
            return call()
        urls, lengths = [ref.url for ref in images], [ref.length for ref in images]
        return adapter.materialize(processor.image_processor, urls, lengths)

    wrap(edits, module, "materialize_mm_refs", materialize, "refs processor adapter")
