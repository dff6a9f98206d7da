"""Gemma 4, dense and MoE."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.fit import Item, Media
from ..core.runs import Tokens
from .family import CheckedFamily, number, shaped


@dataclass(frozen=True)
class Gemma4(CheckedFamily):
    name = "gemma4"
    pattern = r"gemma4(?!_?unified)"
    media_arguments = ("pixel_values", "image_position_ids")
    small_arguments = ("image_position_ids",)

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    pooling: int  # patches along one side of a feature

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        tokens = Tokens(*(number(config, f"{name}_token_id") for name in ("image", "boi", "eoi")))
        patch, pooling = number(config, "vision_config.patch_size"), number(config, "vision_config.pooling_kernel_size")
        return cls({"image": tokens}, patch, pooling)

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        if "pixel_values" not in given:
            return []
        positions = shaped(host, "image_position_ids", None, None, 2)  # each patch's x and y, and -1 for padding
        counts = ((positions != -1).any(axis=2).sum(axis=1) // self.pooling**2).tolist()
        extents = ((positions.max(axis=1, initial=-1) + 1) * self.patch).tolist()
        items = [Item(counts[index], (height, width), (index,)) for index, (width, height) in enumerate(extents)]
        return [Media("image", items, counts, given["pixel_values"])]
