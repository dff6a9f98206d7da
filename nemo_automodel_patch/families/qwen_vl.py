"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, their MoE forms, and the images of Qwen's Omni models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.fit import Item, Media
from ..core.runs import Tokens
from .family import CheckedFamily, UnknownForm, number, shaped, value_at


@dataclass(frozen=True)
class QwenVL(CheckedFamily):
    name = "qwen-vl"
    pattern = r"qwen(2_5|3)_?(vl|omni)|qwen3_5"
    media_arguments = ("pixel_values", "image_grid_thw")
    small_arguments = ("image_grid_thw",)
    example = {"vision_start_token_id": 151652}, {"image_grid_thw": [[1, 4, 4]], "pixel_values": [[0.0]] * 16}

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    merge: int  # patches along one side of a feature

    @classmethod
    def of_config(cls, config: Any) -> Self:
        config = value_at(config, "thinker_config") or config
        start = number(config, "vision_start_token_id")
        end = value_at(config, "vision_end_token_id") or start + 1  # Qwen3-Omni's config may leave it out
        tokens = Tokens(number(config, "image_token_id", "image_token_index"), start, end)
        patch, merge = number(config, "vision_config.patch_size"), number(config, "vision_config.spatial_merge_size")
        return cls({"image": tokens}, patch, merge)

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        if "pixel_values" not in given:
            return []
        if getattr(given["pixel_values"], "ndim", 2) > 3:
            raise UnknownForm("`pixel_values` is not a table of patches")
        grids = shaped(host, "image_grid_thw", None, 3).tolist()
        counts = [frames * height * width // self.merge**2 for frames, height, width in grids]
        sizes = [(height * self.patch, width * self.patch) for _, height, width in grids]
        items = [Item(counts[index], size, (index,)) for index, size in enumerate(sizes)]
        return [Media("image", items, counts, given["pixel_values"])]
