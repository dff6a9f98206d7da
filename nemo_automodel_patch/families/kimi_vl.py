"""Kimi VL and Kimi K2.5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..core.fit import Item, Media
from ..core.runs import Run, Tokens
from .family import Family, UnknownForm, number, shaped, value_at, whole_images


@dataclass(frozen=True)
class KimiVL(Family):
    name = "kimi-vl"
    pattern = r"kimi_?vl"
    media_arguments = ("pixel_values", "image_grid_hws")
    small_arguments = ("image_grid_hws",)
    example = {}, {"image_grid_hws": [[4, 4]]}

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    merge: Sequence[int]  # patches down and across one feature

    @classmethod
    def of_config(cls, config: Any) -> Self:
        placeholder = number(config, "media_placeholder_token_id")
        tokens = Tokens(placeholder, placeholder - 2, placeholder - 1)  # configs name only the last of 163603 to 163605
        merge = value_at(config, "vision_config.merge_kernel_size")
        if not isinstance(merge, list | tuple) or len(merge) != 2:
            raise UnknownForm("its config has no `vision_config.merge_kernel_size` of two numbers")
        return cls({"image": tokens}, number(config, "vision_config.patch_size"), tuple(merge))

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        grids = shaped(host, self.small_arguments[0], None, None)
        if grids.shape[1] not in (2, 3):
            raise UnknownForm(f"`{self.small_arguments[0]}` has neither two nor three columns")
        grids = grids[:, -2:]  # frames, where they are given, are averaged
        counts, sizes = (grids // self.merge).prod(axis=1).tolist(), (grids * self.patch).tolist()
        return whole_images(counts, sizes, given["pixel_values"])


class KimiK25(KimiVL):
    pattern = r"kimi_?k25"
    media_arguments = ("pixel_values", "grid_thws")
    small_arguments = ("grid_thws",)
    example = {}, {"grid_thws": [[1, 4, 4]]}

    def fit(self, runs: Sequence[Run], items: Sequence[Item]) -> None:
        """Also accepts a single placeholder for each image, which this model expands itself."""
        if sum(run.length for run in runs) != len(items):
            super().fit(runs, items)
