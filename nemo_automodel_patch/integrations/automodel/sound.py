"""Makes AutoModel's sound encoder compute what vLLM's computes from the same weights."""

from types import ModuleType
from typing import Any

from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...errors import refusal
from ...families.nemotron_omni import NemotronOmni
from ...model.sound import as_generator


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, required(module, NemotronOmni.model_classes[0]), "extract_sound_feature", _extract, "self")


def _extract(call: Call) -> Any:
    """Sets the encoder up on each call, because `model.train()` resets it and a model may predate the patch."""
    encoder = call["self"].sound_encoder
    if not hasattr(getattr(encoder, "config", None), "scale_input"):  # none, or no Parakeet
        return call()
    parakeet = next((module for module in encoder.modules() if "input_scale" in vars(module)), None)  # under wrappers
    if parakeet is None:
        raise refusal("this sound encoder", "it has no `input_scale`, so it cannot be run as vLLM runs it")
    as_generator(encoder)  # not undone, because activation checkpointing runs its layers again in the backward pass
    scale, parakeet.input_scale = parakeet.input_scale, 1.0
    try:
        return call()
    finally:
        parakeet.input_scale = scale
