"""Turns a learner's ids back into a prompt for vLLM, which would expand a whole run of placeholders again."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.runs import Tokens, find_runs

Prompt = dict[str, Any]
_UNITS = {"image": "image", "audio": "clip"}  # by vLLM's name of a modality, its key in `Family.tokens`


def items_in(media: Mapping[str, Any], modality: str) -> list[Any]:
    """Returns the items of one modality in a prompt's `multi_modal_data`, where a single one may stand alone."""
    value = media.get(modality)
    if isinstance(value, list) or (isinstance(value, tuple) and modality == "image"):  # a sound is a pair
        return list(value)
    return [] if value is None else [value]


def collapsed(prompt: Prompt, ids: Sequence[int], known: Mapping[str, Tokens], adds_frame: bool) -> Prompt:
    """Returns the prompt with `ids` in place of its own text or ids, and one placeholder there for each item.

    `known` and `adds_frame` are a family's. A text prompt stays as it is if it has media of any other kind.
    """
    media, ids = prompt.get("multi_modal_data") or {}, list(ids)
    for modality in media:
        tokens = known.get(_UNITS.get(modality, ""))
        if tokens is None:
            if "prompt_token_ids" not in prompt:
                return prompt
            continue
        runs = [run for run in find_runs(ids, tokens, has_media=False) if run.opened and run.closed]
        frame = int(adds_frame)  # it goes too if vLLM adds it
        for run in reversed(runs[: len(items_in(media, modality))]):
            ids[run.start - frame : run.start + run.length + frame] = [tokens.placeholder]
    return {name: value for name, value in prompt.items() if name != "prompt"} | {"prompt_token_ids": ids}
