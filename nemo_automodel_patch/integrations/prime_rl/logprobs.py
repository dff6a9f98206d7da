"""Reads both sides' log-probs from a rank's micro-batches, for the job's `Watch`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...logprobs.rollouts import Rollout
from ...logprobs.watch import Sample


class Place(NamedTuple):
    """Where a sample lies in a step. It names its images by key, so that Prime-RL can free their files."""

    name: str
    micro_batch: int
    span: slice
    first_media: int | None  # within the sample
    images: list[int]


@dataclass
class Logprobs:
    """One rank's part of a step."""

    micro_batches: list[Mapping[str, Tensor | None]] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    learner: list[Tensor] = field(default_factory=list)  # of each micro-batch so far, still on its device

    def samples(self, repaired: Mapping[int, bool]) -> Iterator[Sample]:
        """Yields the samples with tokens that the policy sampled. Call it after the last micro-batch."""
        rows = [_row(batch, learner) for batch, learner in zip(self.micro_batches, self.learner, strict=True)]
        for place in self.places:
            ids, sampled, generator, learner = (stream[place.span].numpy() for stream in rows[place.micro_batch])
            positions = sampled.nonzero()[0]
            if positions.size:
                rollout = Rollout(False, ids, positions, generator[positions], learner[positions])
                yield Sample(place.name, any(map(repaired.get, place.images)), rollout.summary(place.first_media))


def _row(micro_batch: Mapping[str, Tensor | None], learner: Tensor) -> tuple[Tensor, ...]:
    """Returns a micro-batch's ids, its mask of sampled tokens, and the generator's and the learner's log-probs."""
    streams = {name: value[0] for name, value in micro_batch.items() if isinstance(value, Tensor) and value.dim() == 2}
    sampled = streams["loss_mask"].bool()
    if "rl_weights" in streams:  # a token that only has a weight for cross-entropy was written by another model
        weighted = streams["rl_weights"] != 0
        if "ref_kl_weights" in streams:
            weighted |= streams["ref_kl_weights"] != 0
        sampled = sampled & weighted
    return streams["input_ids"], sampled, streams["inference_logprobs"].float(), learner.float().cpu()
