"""Sends Qwen's 3-D positions to every stage of AutoModel's pipeline. Only the first stage sees ids and media.

Also stops Gemma 4's images, within which the stages would attend causally.
"""

import inspect
from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

import torch

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core.causes import CAUSAL_IMAGES
from ...errors import AlignmentError
from ...families.family import UnknownForm, value_at
from ...families.gemma import Gemma4
from ...families.registry import family_named
from ...insertion.certain import TYPES
from ...readback import Reading
from . import checked, positions
from .arguments import are_token_ids, is_like, is_plain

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
        if "pixel_values" in media:
            _refuse_causal_images(call["model_parts"][0], call["batch"])
        if _IDS in media:
            _give_positions(call["model_parts"][0], media, call["batch"])
        return call()

    wrap(edits, module, "prepare_vlm_media_for_pp", prepare, "batch", report=prepare)
    wrap(edits, module, "stage_vlm_media_for_pp", stage, "model_parts batch", report=stage)


def _refuse_causal_images(model: torch.nn.Module, batch: MutableMapping[str, Any]) -> None:
    """Raises, on every stage, if the unsplit model would attend both ways within one of this batch's images."""
    both_ways = value_at(model, "config.text_config.use_bidirectional_attention") == "vision"
    if not both_ways or Gemma4.name in settings.families_off():
        return
    forward = value_at(model, "model.language_model.forward")
    if value_at(forward, "__name__") != "pipeline_forward_gemma4_text":
        return
    if TYPES in inspect.signature(forward).parameters:  # a later release that knows where the images are
        return
    types, mask = batch.get(TYPES), batch.get("attention_mask")
    if not is_plain(types):  # the first stage's check refuses images without them
        return
    if mask is not None and not is_like(mask, types):  # a ready mask is used as it is, with or without a pipeline
        return
    slots = types == 1 if mask is None else (types == 1) & (mask != 0)  # the mask hides a dummy image
    if slots.any():
        summary = f"{type(model).__name__} is split into a pipeline, and this batch has images."
        raise AlignmentError(summary, cause=CAUSAL_IMAGES)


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
