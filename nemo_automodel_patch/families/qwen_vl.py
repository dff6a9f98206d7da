"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, their MoE forms, and the images of Qwen's Omni models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from ..core.fit import Media
from ..core.runs import Tokens
from .family import Family, Placeholder, ResizeRule, UnknownForm, number, shaped, value_at, whole_images


@dataclass(frozen=True)
class QwenVL(Family):
    name = "qwen-vl"
    pattern = r"qwen(2_5|3)_?(vl|omni)|qwen3_5"
    released: ClassVar[tuple[Placeholder, ...]] = (
        Placeholder("Qwen", "image", Tokens(151_655, 151_652, 151_653)),
        Placeholder("Qwen", "video", Tokens(151_656, 151_652, 151_653)),
        Placeholder("Qwen", "sound", Tokens(151_646, 151_647, 151_648)),
        Placeholder("Qwen", "sound", Tokens(151_675, 151_669, 151_670)),
        Placeholder("Qwen3.5", "image", Tokens(248_056, 248_053, 248_054)),
        Placeholder("Qwen3.5", "video", Tokens(248_057, 248_053, 248_054)),
    )
    in_nemo_rl, adds_frame, has_axes = True, False, True
    media_arguments = ("pixel_values", "image_grid_thw")
    small_arguments = ("image_grid_thw",)
    example = {"vision_start_token_id": 151652}, {"image_grid_thw": [[1, 4, 4]], "pixel_values": [[0.0]] * 16}

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    merge: int  # patches along one side of a feature
    made_from_types: str = ""

    @classmethod
    def of_config(cls, config: Any) -> Self:
        config = value_at(config, "thinker_config") or config
        start = number(config, "vision_start_token_id")
        end = value_at(config, "vision_end_token_id") or start + 1  # Qwen3-Omni's config may leave it out
        tokens = Tokens(number(config, "image_token_id", "image_token_index"), start, end)
        patch, merge = number(config, "vision_config.patch_size"), number(config, "vision_config.spatial_merge_size")
        by_ids = value_at(config, "audio_config")  # as the Omni models go
        return cls({"image": tokens}, patch, merge, "" if by_ids else "position_ids")

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        if getattr(given["pixel_values"], "ndim", 2) > 3:
            raise UnknownForm("`pixel_values` is not a table of patches")
        grids = shaped(host, "image_grid_thw", None, 3).tolist()
        counts = [frames * height * width // self.merge**2 for frames, height, width in grids]
        sizes = [(height * self.patch, width * self.patch) for _, height, width in grids]
        return whole_images(counts, sizes, given["pixel_values"])

    @staticmethod
    def sound_padding(processor: Any, samples: int) -> int:
        if type(processor).__name__ != "Qwen3OmniMoeProcessor":
            return 0
        return -samples % processor.feature_extractor.hop_length  # the processor would drop a partial frame

    def resize_rule(self, processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> ResizeRule:
        if not processor:
            raise UnknownForm("it has no preprocessor_config.json, which holds the limits of an image's size")

        def limit(name: str, edge: str) -> int:
            paths = name, f"size.{name}", f"size.{edge}_edge"
            return number(overrides, *paths, default=number(processor, *paths, default=0))

        least, most = limit("min_pixels", "shortest"), limit("max_pixels", "longest")
        return partial(self._grid, least or 56 * 56, most or 28 * 28 * 1280)  # transformers' defaults

    def _grid(self, least: int, most: int, size: tuple[int, int]) -> tuple[int, int, int]:
        """Rounds each side to whole tokens, and scales the image if its area in pixels then leaves the limits."""
        if max(size) / min(size) > 200:
            raise ValueError("an image of {}x{} pixels is over 200 times as long as it is wide".format(*size))
        cell, area = self.patch * self.merge, math.prod(size)
        cells = [round(side / cell) for side in size]
        if math.prod(cells) * cell**2 > most:
            cells = [max(1, math.floor(side / math.sqrt(area / most) / cell)) for side in size]
        elif math.prod(cells) * cell**2 < least:
            cells = [math.ceil(side * math.sqrt(least / area) / cell) for side in size]
        return cells[0] * self.merge, cells[1] * self.merge, math.prod(cells)


class Qwen2VL(QwenVL):
    """Known to `audit` only."""

    name = "qwen2-vl"
    pattern = r"\bqwen2_vl\b"
    released = ()
    in_nemo_rl = False
