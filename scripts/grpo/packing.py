"""From rollouts to one packed microbatch. This is where the generator's media reach the learner."""

from itertools import accumulate
from typing import Any

import torch
from messages import Sample
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_automodel_patch import rollout

ARGUMENTS = {
    "images": ("pixel_values", "imgs_sizes"),
    "video": ("pixel_values", "imgs_sizes", "num_frames"),
    "sound": ("sound_features", "sound_attention_mask"),
}
IGNORE = -100


def pack(samples: list[Sample], settings: Any) -> dict[str, Any]:
    """Keyword arguments for the model's `forward`. `settings` are those that `observe` found in the generator."""
    lengths = [len(each.prompt) + len(each.response) for each in samples]
    sampled = _row([[False] * len(each.prompt) + [True] * len(each.response) for each in samples])
    ids = _row([each.prompt + each.response for each in samples])
    inputs = {
        "input_ids": ids,
        "labels": ids.where(sampled, IGNORE),
        "cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "media_token_validity_mask": ~sampled,  # a placeholder that the policy samples is text
    }
    if paths := [path for each in samples for path in each.problem.files]:
        # No pixels travel: the files, the ids and vLLM's record are enough to rebuild its tensors, and to prove them.
        counts, kind = [count for each in samples for count in each.token_counts], samples[0].kind
        record = sum((each.record for each in samples), rollout.Record())
        batch = rollout.reproduce(paths, counts, settings, record)
        inputs |= {name: getattr(batch, name) for name in ARGUMENTS[kind]}
        inputs["image_record"] = batch.record.to_tensor()
    if samples[0].logprobs:
        masks = pad_sequence([torch.tensor(ids) for each in samples for ids in each.allowed], True, -1)
        inputs["sampling_mask"] = masks.new_full((*ids.shape, masks.shape[1]), -1).index_put((sampled,), masks)
        unrouted = [[[-1] * len(layer) for layer in samples[0].experts[0]]]
        inputs["routed_experts"] = _row([each.experts + unrouted for each in samples])
    return inputs


def _row(documents: list[list[Any]]) -> Tensor:
    return torch.tensor([[value for document in documents for value in document]])
