"""Gives NeMo-RL's fine-tuning the pictures and sounds that vLLM will serve, and each row its index."""

from types import ModuleType
from typing import Any

from ... import settings
from ...activation.edits import Edits, NotNeeded
from ...activation.wrapping import Call
from ...families.registry import family_named
from ..served import is_served, padded_sounds, with_served_pictures
from .job import Job, family_of
from .processors import wrap_processor
from .rollouts.prompts import add_clips
from .transport import NOTES, note_of


def install(module: ModuleType, edits: Edits) -> None:
    if not hasattr(module, "sft_processor"):
        raise NotNeeded("this NeMo-RL has no `sft_processor`; rows are checked all the same")
    wrap_processor(edits, module, "sft_processor", _sft, "datum_dict tokenizer")


def _sft(call: Call) -> Any:
    """Makes a fine-tuning row's media as vLLM will, and sends its index along, so that the driver can name the row."""
    job, processor = Job.current(), call["tokenizer"]
    family = family_of(processor)
    known = family or family_named(type(processor).__name__, {})
    if is_served(known):
        call["datum_dict"] = with_served_pictures(call["datum_dict"], "messages")
    with padded_sounds(known, processor):
        datum = call()
    if family and family.hears and job.route.takes_sound and datum["loss_multiplier"] and not settings.reporting():
        for message in datum["message_log"]:
            add_clips(message, family.tokens["clip"], job.route.learner)
        datum["length"] = sum(len(message["token_ids"]) for message in datum["message_log"])
    gated = job.declared and not job.route.obstacle  # otherwise nothing would take the note out again
    if gated and (not job.route.strict or family is not None) and "idx" in datum:
        datum["message_log"][0][NOTES] = note_of(index=int(datum["idx"]))
    return datum
