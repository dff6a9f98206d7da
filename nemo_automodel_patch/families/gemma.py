"""Gemma 4 (dense, MoE and unified), and the geometry of Gemma 3."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ..core.fit import Media
from ..core.runs import Tokens
from .family import Family, Placeholder, ResizeRule, UnknownForm, number, shaped, value_at, whole_images


@dataclass(frozen=True)
class Gemma4(Family):
    name = "gemma4"
    pattern = r"gemma4"
    released = (
        Placeholder("Gemma 4", "image", Tokens(258_880, 255_999, 258_882)),
        Placeholder("Gemma 4", "video", Tokens(258_884, 255_999, 258_882)),
        Placeholder("Gemma 4", "sound", Tokens(258_881, 256_000, 258_883)),
    )
    in_nemo_rl = True
    media_arguments = ("pixel_values", "image_position_ids")
    small_arguments = ("image_position_ids",)
    example = {"vision_config": {}}, {"image_position_ids": [[[x, y] for y in range(6) for x in range(6)]]}

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    pooling: int  # patches along one side of a feature
    fills_by_type: bool = False
    made_from_types: str = ""

    @classmethod
    def of_config(cls, config: Any) -> Self:
        tokens = Tokens(*(number(config, f"{name}_token_id") for name in ("image", "boi", "eoi")))
        patch, pooling = number(config, "vision_config.patch_size"), number(config, "vision_config.pooling_kernel_size")
        if value_at(config, "model_type") == "gemma4_unified":  # its processor has joined the patches already
            patch, pooling = patch * pooling, 1
        both_ways = value_at(config, "text_config.use_bidirectional_attention") == "vision"  # within an image
        has_experts = bool(value_at(config, "text_config.enable_moe_block"))
        return cls({"image": tokens}, patch, pooling, has_experts, "attention_mask" * both_ways)

    @classmethod
    def of_model(cls, model: Any) -> Self:
        own_moe = type(value_at(model, "model")).__name__.endswith("Gemma4MoEModel")  # sharding adds a prefix
        return replace(super().of_model(model), fills_by_type=own_moe)

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        positions = shaped(host, "image_position_ids", None, None, 2)  # each patch's x and y, and -1 for padding
        counts = ((positions != -1).any(axis=2).sum(axis=1) // self.pooling**2).tolist()
        extents = ((positions.max(axis=1, initial=-1) + 1) * self.patch).tolist()
        return whole_images(counts, [(height, width) for width, height in extents], given["pixel_values"])

    def resize_rule(self, processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> ResizeRule:
        budget = number(overrides, "max_soft_tokens", default=number(processor, "max_soft_tokens", default=0))
        return partial(self._grid, budget or 280)

    def _grid(self, budget: int, size: tuple[int, int]) -> tuple[int, int, int]:
        """Scales an image, up or down, to the most whole tokens that the `budget` holds."""
        cell = self.patch * self.pooling
        scale = math.sqrt(budget * cell**2 / math.prod(size))
        rows, columns = (math.floor(scale * side / cell) for side in size)
        if not rows or not columns:
            length = min(max(size) // min(size), budget)
            rows, columns = (length, 1) if rows else (1, length)
        return rows * self.pooling, columns * self.pooling, rows * columns


@dataclass(frozen=True)
class Gemma3(Family):
    """Known to `audit` and `diagnose` only. Every image becomes the same square."""

    name = "gemma3"
    pattern = r"\bgemma3\b"
    released = (Placeholder("Gemma 3", "image", Tokens(262_144, 255_999, 256_000)),)

    tokens: Mapping[str, Tokens]
    side: int  # in patches
    features: int

    @classmethod
    def of_config(cls, config: Any) -> Self:
        ids = (number(config, f"{name}_token_index", f"{name}_token_id") for name in ("image", "boi", "eoi"))
        side = number(config, "vision_config.image_size") // number(config, "vision_config.patch_size")
        return cls({"image": Tokens(*ids)}, side, number(config, "mm_tokens_per_image"))

    def resize_rule(self, processor: Mapping[str, Any], overrides: Mapping[str, Any]) -> ResizeRule:
        if {**processor, **overrides}.get("do_pan_and_scan"):
            raise UnknownForm("`do_pan_and_scan` adds crops, which are not counted")
        return self._grid

    def _grid(self, size: tuple[int, int]) -> tuple[int, int, int]:
        return self.side, self.side, self.features
