"""Finds Prime-RL's token exports, which have a folder for each step and a file for each rank."""

from pathlib import Path
from typing import Any

FILES = "rank_*.jsonl"
LEARNER = "trainer_logprobs"
_WEIGHTS = ("rl_weights", "ref_kl_weights")


def steps_in(folder: Path) -> list[Path]:
    """The steps' folders at or below `folder`."""
    return sorted({file.parent for file in folder.rglob(FILES) if file.absolute().parent.match("step_*")})


def as_dump(fields: dict[str, Any]) -> dict[str, Any]:
    """An exported row under the names of NeMo-RL's dumps. Raises `ValueError` if it lacks a field."""
    names = {"token_loss_mask": "loss_mask", "generation_logprobs": "inference_logprobs", "prev_logprobs": LEARNER}
    for name in (LEARNER, "loss_mask", "inference_logprobs", "token_ids"):
        if not isinstance(fields.get(name), list) or len(fields[name]) != len(fields[LEARNER]):
            raise ValueError(f"`{name}` must be a list with a value for each token, as in Prime-RL's token exports")
    row = {ours: fields[theirs] for ours, theirs in names.items()}
    # A token that only has a weight for cross-entropy was written by another model, and has no log-prob of the policy.
    rl, distilled = (fields.get(name) or [None] * len(fields[LEARNER]) for name in _WEIGHTS)
    weighted = zip(fields["loss_mask"], rl, distilled, strict=True)
    row["token_loss_mask"] = [bool(kept and (own != 0 or other)) for kept, own, other in weighted]
    agent = {"name": fields["env_name"]} if fields.get("env_name") else None
    return row | {"token_ids": fields["token_ids"], "agent_ref": agent}
