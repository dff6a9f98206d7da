"""From rollouts to one packed microbatch. This is where the generator's images reach the learner."""

from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import task
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_automodel_patch import rollout

SETTINGS = rollout.ImageSettings(**task.LIMITS)
IGNORE = -100


@dataclass
class Sample:
    images: list[str]
    prompt: list[int]
    response: list[int]
    advantage: float = 1.0
    # What the generator reports. The warm-up has none of it.
    logprobs: list[float] = field(default_factory=list)
    allowed: list[list[int]] = field(default_factory=list)
    experts: list[list[list[int]]] = field(default_factory=list)

    @property
    def token_counts(self) -> list[int]:
        return [len(list(run)) for token, run in groupby(self.prompt) if token == task.IMAGE]


def pack(samples: list[Sample]) -> dict[str, Any]:
    """Keyword arguments for the model's `forward`."""
    lengths = [len(each.prompt) + len(each.response) for each in samples]
    sampled = _row([[False] * len(each.prompt) + [True] * len(each.response) for each in samples])
    ids = _row([each.prompt + each.response for each in samples])
    inputs = {
        "input_ids": ids,
        "labels": ids.where(sampled, IGNORE),
        "cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "media_token_validity_mask": ~sampled,  # a placeholder that the policy samples is text
    }
    if paths := [path for each in samples for path in each.images]:
        # The ids say how many tokens each image got. That and the source are enough to rebuild the generator's pixels.
        batch = rollout.reproduce(paths, [count for each in samples for count in each.token_counts], SETTINGS)
        inputs |= {"pixel_values": batch.pixel_values, "imgs_sizes": batch.imgs_sizes}
        inputs["image_record"] = batch.record.to_tensor()
    if samples[0].logprobs:
        masks = pad_sequence([torch.tensor(ids) for each in samples for ids in each.allowed], True, -1)
        inputs["sampling_mask"] = masks.new_full((*ids.shape, masks.shape[1]), -1).index_put((sampled,), masks)
        unrouted = [[[-1] * len(layer) for layer in samples[0].experts[0]]]
        inputs["routed_experts"] = _row([each.experts + unrouted for each in samples])
    return inputs


def _row(documents: list[list[Any]]) -> Tensor:
    return torch.tensor([[value for document in documents for value in document]])
