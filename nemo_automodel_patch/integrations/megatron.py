"""Makes Megatron-Bridge's sound encoder compute what vLLM's computes from the same weights."""

from types import ModuleType
from typing import Any

from .. import reporting
from ..activation.edits import Edits
from ..activation.wrapping import Call, required, wrap
from ..model.sound import as_generator


def install(module: ModuleType, edits: Edits) -> None:
    wrap(edits, required(module, "BridgeSoundEncoder"), "forward", _forward, "self")


def _forward(call: Call) -> Any:
    """Sets the encoder up on each call, because `model.train()` resets it."""
    as_generator(call["self"].encoder)
    reporting.performed[reporting.SOUND_ENCODER] += 1
    return call()
