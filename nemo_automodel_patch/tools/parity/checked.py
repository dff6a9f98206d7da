"""Compares Qwen VL or Gemma 4 with the trace: the prompt, the pixels and the log-probs."""

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForImageTextToText

from ...integrations.automodel import positions
from ...media.image.sources import as_vllm_takes
from .gaps import UNLIKE, Gap
from .prompts import as_stock_opens, opened
from .samples import Sample, Scoring

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def rehearse(scoring: Scoring) -> None:
    """Raises unless the processor loads, transformers can build the model, and the device is there."""
    _require_processor(scoring)
    with init_empty_weights():
        AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(scoring.folder, trust_remote_code=False))
    torch.empty(1, device=scoring.device)


def _require_processor(scoring: Scoring) -> None:
    if scoring.prompter.processor is None:
        raise ValueError(f"the processor of {scoring.folder} cannot be loaded: {scoring.prompter.lacking}")


def compare(scoring: Scoring, engine: Mapping[str, Any]) -> str:
    """Adds the gaps to `scoring` and the log-probs to its samples. Returns the name of the learner's class."""
    _require_processor(scoring)
    prompter, inputs = scoring.prompter, {}
    for sample in scoring.samples:
        files = sample.row.of_kind("image")
        pictures = [as_vllm_takes(opened(content)) for content in files]
        own, stock = (
            prompter.processed(sample.row, each, return_tensors="pt")
            for each in (pictures, [as_stock_opens(content) for content in files])
        )
        if sample.row.rollout is None:
            scoring.gaps.append(prompter.compare(sample.number, sample.prompt, own["input_ids"][0].tolist()))
        for index, picture in enumerate(pictures):
            pixels = prompter.processor.image_processor([picture], return_tensors="pt")["pixel_values"]
            scoring.gaps.append(sample.compare_media("image", index, [pixels]))
        inputs[sample] = [_arguments(scoring, sample, each) for each in (own, stock)]
        if inputs[sample][0] is None:
            scoring.gaps.append(Gap("media", "image", UNLIKE, row=sample.number, detail="They have other sizes."))

    for step, dtype in enumerate(scoring.dtypes):
        with tempfile.TemporaryDirectory() as spill:  # accelerate keeps on disk what the memory does not hold
            place = {"device_map": "auto", "offload_folder": spill, "max_memory": _memory(scoring.device)}
            model = AutoModelForImageTextToText.from_pretrained(scoring.folder, dtype=dtype, **place)
            for sample, (_, stock) in inputs.items():
                if stock and not step:
                    sample.stock = _logprobs(model, sample, stock)
            positions.correct_times(model)
            for number, (sample, (own, _)) in enumerate(inputs.items()):
                scoring.progress(step * len(inputs) + number, len(scoring.dtypes) * len(inputs))
                sample.own += [_logprobs(model, sample, own)] if own else []
            name = type(model).__name__
            del model
    return name


def _memory(device: torch.device) -> dict[Any, int]:
    """What accelerate may fill on the host and on `device`. The rest is for the activations."""
    from accelerate.utils import get_max_memory

    allowed = {"cpu", (device.index or 0) if device.type == "cuda" else "cpu"}
    return {place: int(0.7 * int(free)) for place, free in get_max_memory().items() if place in allowed}


def _arguments(scoring: Scoring, sample: Sample, made: Mapping[str, Any]) -> dict[str, Any] | None:
    """The processor's media with the sample's ids, or None if they do not fill its placeholders."""
    ids, slot = sample.ids[None], scoring.prompter.family.tokens["image"].placeholder
    if (made["input_ids"] == slot).sum() != (ids == slot).sum():
        return None
    types = {name: (ids == slot).long() for name in _TOKEN_TYPES if name in made}
    return {**made, **types, "input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _logprobs(model: Any, sample: Sample, arguments: Mapping[str, Any]) -> torch.Tensor:
    device = model.device if model.device.type != "meta" else "cpu"
    given = {name: value.to(device) for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    logits = model(**given, logits_to_keep=sample.positions - 1, use_cache=False).logits[0]
    sample.try_temperatures(logits)  # the last run's stand, which is the package's in float32
    return sample.logprobs(logits)
