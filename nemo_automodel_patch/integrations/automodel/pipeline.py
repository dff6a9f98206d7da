"""Sends Qwen's 3-D positions to every stage of AutoModel's pipeline. Only the first stage sees ids and media."""

from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

import torch

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...families.family import UnknownForm, value_at
from ...families.registry import family_named
from ...readback import Reading
from . import checked, positions
from .arguments import are_token_ids, is_plain

_IDS = "input_ids"
_CHUNKED_GRIDS = {"image_grid_thw": "image_grid_hws", "video_grid_thw": "video_grid_thw"}  # AutoModel's names


def install(module: ModuleType, edits: Edits) -> None:
    key = required(module, "VLM_PP_MEDIA_KEY")

    def prepare(call: Call) -> Any:
        """Keeps the ids beside the media, because the recipe takes them out of the batch before it stages those."""
        has_grids = any(call["batch"].get(name) is not None for name in _CHUNKED_GRIDS)
        batch = call()
        if has_grids and key in batch and are_token_ids(batch.get(_IDS)):
            batch[key][_IDS] = batch[_IDS]
        return batch

    def stage(call: Call) -> Any:
        media = call["batch"].get(key) or {}
        if _IDS in media:
            _give_positions(call["model_parts"][0], media, call["batch"])
        return call()

    wrap(edits, module, "prepare_vlm_media_for_pp", prepare, "batch", report=prepare)
    wrap(edits, module, "stage_vlm_media_for_pp", stage, "model_parts batch", report=stage)


def _give_positions(model: torch.nn.Module, media: dict[str, Any], batch: MutableMapping[str, Any]) -> None:
    """Puts the whole batch's positions under `BY_ROW`, which each stage's check turns into `position_ids`.

    Where that cannot be done, the first stage refuses a batch that has none.
    """
    family = family_named("", {"model_type": value_at(model, "config.model_type")})
    if family is None or not family.has_axes or family.name in settings.families_off() or not checked.is_checked(model):
        return
    if batch.get("qkv_format") == "thd":  # its rows have been regrouped since they were collated
        return
    grids = {name: torch.cat(media[chunked]) for name, chunked in _CHUNKED_GRIDS.items() if media.get(chunked)}
    try:
        repaired = positions.from_grids(model.config, media[_IDS], grids, batch, Reading())()
    except UnknownForm:
        return
    if settings.reporting():
        if repaired:
            reporting.would("repair", "forward", "positions", "a pipeline's stages give images the positions of text")
        return
    axes = repaired.get("position_ids", batch.get("position_ids"))
    if is_plain(axes) and axes.shape[1:] == media[_IDS].shape:
        batch.pop("position_ids", None)
        batch[positions.BY_ROW] = axes.movedim(1, 0)
