"""Reads both sides' log-probs from a batch that is about to be trained on, for the job's `Watch`."""

from collections.abc import Sequence

import numpy as np

from ... import settings
from ...families.family import Family
from ...logprobs.rollouts import Rollout
from ...logprobs.watch import Sample, not_watched
from .batches import Batch
from .rows import Row

FIELDS = ("input_ids", "token_mask", "sample_mask", "generation_logprobs", "prev_logprobs")
SKIPPED = (
    "NeMo-RL does not compute the learner's under `loss_fn.force_on_policy_ratio`, unless "
    "`grpo.seq_logprob_error_threshold` is set"
)


def samples_of(batch: Batch, rows: Sequence[Row], family: Family) -> list[Sample]:
    """Returns the rows that have both sides' log-probs. In fine-tuning and plain distillation none has."""
    if any(name not in batch for name in FIELDS):
        return []
    ids, sampled, weights, generator, learner = (batch[name].numpy(force=True) for name in FIELDS)
    placeholders = [tokens.placeholder for tokens in family.tokens.values()]
    samples, is_computed = [], False
    for place, row in enumerate(rows):
        if row.problem and not settings.reporting():  # the learner has scored it without its media
            continue
        positions = np.flatnonzero(sampled[place, 1:] != 0) + 1  # as in the loss: nothing predicts the first token
        scores = generator[place, positions], learner[place, positions]
        rollout = Rollout(not weights[place], ids[place], positions, *scores)
        if rollout.is_scored():
            is_computed |= bool(rollout.learner.any())
            first_media = _first(ids[place], placeholders) if row.has_media else None
            is_repaired = bool(row.repairs) and not row.problem and not settings.reporting()
            samples.append(Sample(f"sample {row.index}", is_repaired, rollout.summary(first_media)))
    if samples and not is_computed:
        not_watched(SKIPPED)
        return []
    return samples


def _first(ids: np.ndarray, placeholders: Sequence[int]) -> int:
    return int(np.logical_or.reduce([ids == placeholder for placeholder in placeholders]).argmax())
