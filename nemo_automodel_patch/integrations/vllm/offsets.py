"""Keeps each item's place in step with the prompt's ids, which a caller may edit after vLLM has rendered them.

NeMo-RL's server does that in every later turn. vLLM trusts the old offsets, and puts the features on other tokens.
Ids are compared as strings of one character a token, which Python searches quickly.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ... import reporting
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...media.settings import MERGE
from . import capture
from .engine import MEL_MASK, PIXELS, PROCESSOR, input_processor_class, refuse, serves

# By vLLM's name for a modality: the token that opens an item, its placeholder, and the token that closes it.
_TOKENS = {"image": ["<img>", "<image>", "</img>"], "audio": ["<so_start>", "<so_embedding>", "<so_end>"]}

_rendered = WeakIdKeyDictionary()  # by placeholder range: the ids that stood there


class Placement(NamedTuple):
    """The ids that an item needs, and where the request says that they start."""

    ids: str
    start: int


def install(module: ModuleType, edits: Edits) -> None:
    def process(call: Call, request: Any = None) -> Any:
        request = request or call()
        if request.mm_features and serves(call["self"].renderer, module):
            _realign(request, call["self"].renderer)
            for feature in request.mm_features:
                if not was_rendered_here(feature.mm_position):
                    _check_callers_range(feature, request, call["self"].renderer)
        return request

    def report(call: Call) -> None:
        request, trial = call(), copy.copy(call())
        trial.mm_features = list(map(copy.copy, request.mm_features or ()))
        for given, moved in zip(request.mm_features or (), process(call, trial).mm_features, strict=True):
            old, new = given.mm_position, moved.mm_position
            if (old.offset, old.get_num_embeds()) != (new.offset, new.get_num_embeds()):
                where = f"in request {request.request_id}, its features go to {old.offset} and belong at {new.offset}"
                reporting.would("repair", given.modality.replace("audio", "sound"), "stale-offset", where)

    wrap(edits, required(module, PROCESSOR), "apply", _remember, report=_remember)
    wrap(edits, input_processor_class(), "process_inputs", process, "self", report)


def locate(prompt: str, spans: Sequence[Placement]) -> list[int] | None:
    """Where each span starts: as stated if that is right, or else in the only way that they all fit, in order."""
    if all(span.start >= 0 and prompt.startswith(span.ids, span.start) for span in spans):
        return [span.start for span in spans]
    earliest, latest, end, start = [], [], 0, len(prompt)
    for first, last in zip(spans, reversed(spans), strict=True):
        earliest.append(prompt.find(first.ids, end))
        latest.append(start := prompt.rfind(last.ids, 0, start))
        if earliest[-1] < 0 or start < 0:
            return None
        end = earliest[-1] + len(first.ids)
    return earliest if earliest == latest[::-1] else None


def was_rendered_here(place: Any) -> bool:
    """Whether this process's renderer made a placeholder range. Otherwise it came with the request."""
    return place in _rendered


def _text(ids: Sequence[int]) -> str:
    return "".join(map(chr, ids))


def _remember(call: Call) -> Any:
    result = call()
    for places in result["mm_placeholders"].values():
        for place in places:
            _rendered[place] = _text(result["prompt_token_ids"][place.offset : place.offset + place.length])
    return result


def _realign(request: Any, renderer: Any) -> None:
    prompt = _text(request.prompt_token_ids)
    known = [each for each in request.mm_features if each.mm_position in _rendered or each.modality == "image"]
    spans = [_span(feature.mm_position, prompt, renderer.tokenizer.convert_tokens_to_ids) for feature in known]
    starts = locate(prompt, spans)
    if starts == [span.start for span in spans]:
        return
    if starts is None or len(known) < len(request.mm_features):
        stale = next(each for each, span in zip(known, spans, strict=True) if locate(prompt, [span]) != [span.start])
        why = (
            f"its ids no longer hold the {stale.mm_position.length} tokens of its {stale.modality} at "
            f"{stale.mm_position.offset}, and its media fit them nowhere else or in several ways. The ids were edited "
            "after rendering, or an earlier turn had the image at another size. Keep every run of placeholders whole, "
            "and resize images first with `nemo_automodel_patch.rollout.pin`."
        )
        refuse(request, renderer, why)
    for feature, span, start in zip(known, spans, starts, strict=True):
        old = feature.mm_position
        feature.mm_position = dataclasses.replace(old, offset=old.offset + start - span.start)
        capture.moved(old, feature.mm_position)
        if old in _rendered:
            _rendered[feature.mm_position] = _rendered[old]


def _check_callers_range(feature: Any, request: Any, renderer: Any) -> None:
    """Makes a range that the caller sent take as many features as its item has. vLLM's engine would die otherwise."""
    fields, place = feature.data.get_data() if feature.data else {}, feature.mm_position
    if feature.modality not in _TOKENS or f"{feature.modality}_embeds" in fields:
        return
    start, slot, end = renderer.tokenizer.convert_tokens_to_ids(_TOKENS[feature.modality])
    ids = request.prompt_token_ids[place.offset : place.offset + place.length]
    if place.is_embed is None and ids[:1] + ids[-1:] == [start, end]:  # before 0.30, a render reply leaves it out
        place = feature.mm_position = dataclasses.replace(place, is_embed=torch.tensor(ids) == slot)
    features = _count_features(fields, renderer.model_config.hf_config)
    if features not in (None, place.get_num_embeds()):
        why = (
            f"its {feature.modality} at {place.offset} has {place.get_num_embeds()} placeholders, but its data give "
            f"{features} features. Send the ids, the ranges and the data of one render reply together."
        )
        refuse(request, renderer, why)


def _count_features(fields: Mapping[str, Any], config: Any) -> int | None:
    if PIXELS in fields:
        return fields[PIXELS].numel() // (3 * (MERGE * config.patch_size) ** 2)
    if MEL_MASK in fields:
        return sum(math.ceil(int(clip.sum()) / config.sound_config.subsampling_factor) for clip in fields[MEL_MASK])
    return None


def _span(place: Any, prompt: str, ids_of: Callable[[list[str]], list[int]]) -> Placement:
    if place in _rendered:
        return Placement(_rendered[place], place.offset)
    # The caller made this range for an image. It may hold the frame, or the placeholders alone.
    start, slot, end = map(chr, ids_of(_TOKENS["image"]))
    framed = start + slot * (place.length - 2) + end
    if place.is_embed is not None or prompt.startswith(framed, place.offset):
        return Placement(framed, place.offset)
    return Placement(start + slot * place.length + end, place.offset - 1)
