"""Llama-Nemotron-VL, the retrieval model. An image is some tiles of one size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..core.fit import Item, Media, group_tiles
from ..core.runs import NOWHERE, Tokens
from .family import Family, UnknownForm, number, shaped, value_at

_LANGUAGE = {"architectures": ["LlamaBidirectionalModel"]}


@dataclass(frozen=True)
class LlamaNemotronVL(Family):
    name = "llama-nemotron-vl"
    pattern = r"llama_?nemotron_?vl"
    media_arguments = ("pixel_values", "image_flags", "num_patches_list")
    small_arguments = ("image_flags", "num_patches_list")
    example = {"vision_config": {"model_type": "siglip_vision_model"}, "llm_config": _LANGUAGE}, {}

    tokens: Mapping[str, Tokens]
    patch: int  # pixels along one side of a patch
    ratio: float  # features for each patch, along one side

    @classmethod
    def of_config(cls, config: Any) -> Self:
        ratio = value_at(config, "downsample_ratio")
        if not isinstance(ratio, int | float):
            raise UnknownForm("its config has no `downsample_ratio`")
        tokens = Tokens(number(config, "img_context_token_id"), NOWHERE, NOWHERE)
        return cls({"image": tokens}, number(config, "vision_config.patch_size"), ratio)

    @classmethod
    def of_model(cls, model: Any) -> Self:
        """Takes the frame's tokens from the model's tokenizer, because the config does not name them."""
        if "extract_feature" in vars(model):
            raise UnknownForm("its `extract_feature` was replaced, so its config may not count its features")
        family = super().of_model(model)
        id_of = value_at(model, "processor.tokenizer.convert_tokens_to_ids")
        frame: list[Any] = [id_of("<img>"), id_of("</img>")] if id_of else [None]
        if not all(isinstance(token, int) for token in frame):
            return family
        return replace(family, tokens={"image": Tokens(family.tokens["image"].placeholder, *frame)})

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        tiles, _, height, width = shaped(given, "pixel_values", None, None, None, None).shape
        features = int(height // self.patch * self.ratio) * int(width // self.patch * self.ratio)
        real = np.ones(tiles, dtype=bool)
        if "image_flags" in host and not isinstance(given["image_flags"], list):  # the model ignores a list
            real = host["image_flags"].reshape(-1) == 1
        items = [Item(features, (height, width), (index,), joinable=True) for index in np.flatnonzero(real).tolist()]
        per_image = host["num_patches_list"].reshape(-1).tolist() if "num_patches_list" in host else []
        if sum(per_image) == len(items):  # the model ignores this too, so it may count anything
            items = group_tiles(items, per_image)
        return [Media("image", items, [features] * tiles, given["pixel_values"])]
