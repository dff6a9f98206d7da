"""Keeps each item's place in step with the prompt's ids, which a caller may edit after vLLM has rendered them.

NeMo-RL's server does that in every later turn. vLLM trusts the old offsets, and puts the features on other tokens.
Ids are compared as strings of one character a token, which Python searches quickly.
"""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from . import capture
from .engine import PROCESSOR, input_processor_class, serves

_rendered = WeakIdKeyDictionary()  # by placeholder range: the ids that stood there


class Span(NamedTuple):
    """The ids that an item needs, and where the request says that they start."""

    ids: str
    start: int


def install(module: ModuleType, edits: Edits) -> None:
    def process(call: Call) -> Any:
        request = call()
        if request.mm_features and serves(call["self"].renderer, module):
            _realign(request, call["self"].renderer)
        return request

    wrap(edits, required(module, PROCESSOR), "apply", _remember)
    wrap(edits, input_processor_class(), "process_inputs", process, "self")


def locate(prompt: str, spans: Sequence[Span]) -> list[int] | None:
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
        _forget(renderer, [feature.mm_hash for feature in request.mm_features if feature.data is not None])
        stale = next(each for each, span in zip(known, spans, strict=True) if locate(prompt, [span]) != [span.start])
        raise importlib.import_module("vllm.exceptions").VLLMValidationError(
            f"nemo-automodel-patch refuses this request: its ids no longer hold the {stale.mm_position.length} tokens "
            f"of its {stale.modality} at {stale.mm_position.offset}, and its media fit them nowhere else or in several "
            "ways. The ids were edited after rendering, or an earlier turn had the image at another size. Keep every "
            "run of placeholders whole, and resize images first with `nemo_automodel_patch.rollout.pin`."
        )
    for feature, span, start in zip(known, spans, starts, strict=True):
        old = feature.mm_position
        feature.mm_position = dataclasses.replace(old, offset=old.offset + start - span.start)
        capture.moved(old, feature.mm_position)


def _span(place: Any, prompt: str, ids_of: Callable[[list[str]], list[int]]) -> Span:
    if place in _rendered:
        return Span(_rendered[place], place.offset)
    # The caller made this range for an image. It may hold the frame, or the placeholders alone.
    start, slot, end = map(chr, ids_of(["<img>", "<image>", "</img>"]))
    framed = start + slot * (place.length - 2) + end
    if place.is_embed is not None or prompt.startswith(framed, place.offset):
        return Span(framed, place.offset)
    return Span(start + slot * place.length + end, place.offset - 1)


def _forget(renderer: Any, hashes: list[str]) -> None:
    """The front end believes that the engine has these items now, and would send their next request without pixels."""
    cache = renderer.mm_processor_cache
    if hasattr(renderer, "queue_mm_cache_invalidations"):
        renderer.queue_mm_cache_invalidations(hashes)
    elif type(cache).__name__ == "MultiModalProcessorSenderCache":  # the other kinds keep the pixels
        for name in hashes:
            cache._cache.pop(name, None)
