"""Wraps NeMo-RL's data processors, which recipes find by name in a registry."""

from types import ModuleType
from typing import Any

from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call, Handler, required, wrap
from .job import Job, family_of
from .transport import NOTES, note_of


def wrap_processor(edits: Edits, module: ModuleType, name: str, handler: Handler, needs: str = "") -> None:
    """Wraps a data processor in both modes, both in its module and in NeMo-RL's registry."""
    original = required(module, name)
    wrap(edits, module, name, handler, needs, report=handler)
    registry = getattr(module, "PROCESSOR_REGISTRY", {})
    for key in [key for key, function in registry.items() if function is original]:
        edits.set_item(registry, key, getattr(module, name))


def install_sft(module: ModuleType, edits: Edits) -> None:
    if not hasattr(module, "sft_processor"):
        raise NotNeeded("this NeMo-RL has no `sft_processor`; rows are checked all the same")
    wrap_processor(edits, module, "sft_processor", _add_index)


def _add_index(call: Call) -> Any:
    """Sends a fine-tuning row's index in its dataset along, so that the driver's check can name the row."""
    datum = call()
    job = Job.current()
    gated = job.declared and not job.route.obstacle  # otherwise nothing would take the note out again
    if gated and (not job.route.strict or family_of(call.get("tokenizer")) is not None) and "idx" in datum:
        datum["message_log"][0][NOTES] = note_of(index=int(datum["idx"]))
    return datum
