"""What the learner's half works on: the trace's samples, and the state of one scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.folder import Checkpoint
from ...record.record import Record
from ...rollout.verification import VERIFY_SLACK
from .asked import Asked
from .gaps import Gap, distance
from .halves import Progress
from .prompts import Prompter
from .trace import Row, Trace

TEMPERATURES = [step / 20 for step in range(2, 41)]  # those that a dump's log-probs are tried against
_TRIED_TOKENS = 64


class Sample:
    """One row as the engine ran it, and the learner's log-probs of its scored tokens once they are known.

    Attributes:
        positions: of the scored tokens in `ids`.
        generated, prefill: the engine's log-probs as it sampled, and from a prefill. A dump's row has only the second.
        own: the learner's, in each dtype. It stays empty if the learner cannot make this row's media.
        stock: the learner's without the package, or None if that would stop.
        by_temperature: for a dump's row, the learner's of its first scored tokens at each of `TEMPERATURES`.
    """

    def __init__(self, trace: Trace, summary: Mapping[str, Any], row: Row, asked: Asked) -> None:
        self.trace, self.number, self.row, self.asked = trace, summary["row"], row, asked
        self.ids, self.positions = (trace.of_sample(self.number, name) for name in ("ids", "positions"))
        self.record, self.traced = Record.from_json(summary["record"]), summary["traced_tokens"]
        self.prefill = (trace.of_model if self.traced else trace.of_sample)(self.number, "prefill")
        self.generated = self.prefill if row.rollout else trace.of_sample(self.number, "sampled")
        self.own: list[Tensor] = []
        self.stock: Tensor | None = None
        self.by_temperature = torch.empty(len(TEMPERATURES), 0)

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.positions[0]].tolist()

    def in_engine(self, name: str) -> Tensor:
        return self.trace.of_model(self.number, name)

    def logprobs(self, logits: Tensor, rows: slice = slice(None), temperature: float | None = None) -> Tensor:
        """The log-probs of these `rows` of the scored tokens, from the logits that predict them."""
        logits = logits.float() / (temperature or self.asked.temperature)
        return logits.log_softmax(-1).cpu().gather(1, self.ids[self.positions[rows], None])[:, 0]

    def try_temperatures(self, logits: Tensor) -> None:
        """Sets `by_temperature` from the logits of the first scored tokens."""
        if self.row.rollout:
            first = slice(min(len(logits), _TRIED_TOKENS))
            self.by_temperature = torch.stack([self.logprobs(logits[first], first, tried) for tried in TEMPERATURES])

    def compare_media(self, kind: str, index: int, parts: Sequence[Tensor]) -> Gap:
        """Compares the learner's values of one item with the engine's, at the precision that the engine gave them."""
        theirs = self.trace.of_sample(self.number, f"{kind}.{index}")
        ours = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]).to(theirs.dtype)
        gap = distance(theirs, ours)
        return Gap("media", kind, gap, VERIFY_SLACK / 4, self.number, detail=f"It is {kind} {index} of that row.")


@dataclass
class Scoring:
    """One run of the learner.

    Attributes:
        folder, weights: for a LoRA, its base, and that with the LoRA added. Otherwise both are the checkpoint's folder.
        dtypes: the engine's, and then float32 if that is another.
    """

    folder: Path
    weights: Path | Checkpoint
    prompter: Prompter
    samples: Sequence[Sample]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    trust: bool
    progress: Progress
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
