"""Sends each fine-tuning row's index in its dataset along, so that the driver's check can name the row."""

from types import ModuleType
from typing import Any

from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call
from .job import Job, family_of
from .processors import wrap_processor
from .transport import NOTES, note_of


def install(module: ModuleType, edits: Edits) -> None:
    if not hasattr(module, "sft_processor"):
        raise NotNeeded("this NeMo-RL has no `sft_processor`; rows are checked all the same")
    wrap_processor(edits, module, "sft_processor", _process)


def _process(call: Call) -> Any:
    datum = call()
    job = Job.current()
    gated = job.declared and not job.route.obstacle  # otherwise nothing would take the note out again
    if gated and (not job.route.strict or family_of(call.get("tokenizer")) is not None) and "idx" in datum:
        datum["message_log"][0][NOTES] = note_of(index=int(datum["idx"]))
    return datum
