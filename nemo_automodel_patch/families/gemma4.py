"""Gemma 4, dense, MoE and unified."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..core.fit import Item, Media
from ..core.runs import Tokens
from .family import CheckedFamily, number, shaped, value_at


@dataclass(frozen=True)
class Gemma4(CheckedFamily):
    name = "gemma4"
    pattern = r"gemma4"
    media_arguments = ("pixel_values", "image_position_ids")
    small_arguments = ("image_position_ids",)
    example = {"vision_config": {}}, {"image_position_ids": [[[x, y] for y in range(6) for x in range(6)]]}

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    pooling: int  # patches along one side of a feature
    fills_by_type: bool = False

    @classmethod
    def of_config(cls, config: Any) -> Self:
        tokens = Tokens(*(number(config, f"{name}_token_id") for name in ("image", "boi", "eoi")))
        patch, pooling = number(config, "vision_config.patch_size"), number(config, "vision_config.pooling_kernel_size")
        if value_at(config, "model_type") == "gemma4_unified":  # its processor has joined the patches already
            patch, pooling = patch * pooling, 1
        return cls({"image": tokens}, patch, pooling)

    @classmethod
    def of_model(cls, model: Any) -> Self:
        own_moe = type(value_at(model, "model")).__name__.endswith("Gemma4MoEModel")  # sharding adds a prefix
        return replace(super().of_model(model), fills_by_type=own_moe)

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        if "pixel_values" not in given:
            return []
        positions = shaped(host, "image_position_ids", None, None, 2)  # each patch's x and y, and -1 for padding
        counts = ((positions != -1).any(axis=2).sum(axis=1) // self.pooling**2).tolist()
        extents = ((positions.max(axis=1, initial=-1) + 1) * self.patch).tolist()
        items = [Item(counts[index], (height, width), (index,)) for index, (width, height) in enumerate(extents)]
        return [Media("image", items, counts, given["pixel_values"])]
