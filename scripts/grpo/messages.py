"""What the command, the generator and the learner send one another."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import task

if TYPE_CHECKING:
    from nemo_automodel_patch.rollout import Record


@dataclass(frozen=True)
class Options:
    """The command's options, and a temporary `folder` that all processes share."""

    folder: str
    task: str
    steps: int
    seed: int
    dtype: str
    warm_up: int
    dumps: str | None

    @property
    def checkpoint(self) -> Path:
        return Path(self.folder, "checkpoint")


@dataclass(frozen=True)
class Sample:
    """One prompt and one response."""

    kind: str
    problem: task.Problem
    prompt: list[int]  # vLLM's ids, with a run of placeholders for each picture, tubelet or sound
    record: "Record"  # what vLLM made of the problem's files
    response: list[int] = field(default_factory=list)
    advantage: float = 1.0
    # How vLLM sampled the response. A teacher's has none of these.
    logprobs: list[float] = field(default_factory=list)
    allowed: list[list[int]] = field(default_factory=list)  # for each token, those that top-k kept
    experts: list[list[list[int]]] = field(default_factory=list)  # [tokens - 1, layers, top-k]: the last is not fed

    @property
    def token_counts(self) -> list[int]:
        """The length of each run of placeholders."""
        return [len(list(run)) for token, run in groupby(self.prompt) if token == task.placeholder(self.kind)]
