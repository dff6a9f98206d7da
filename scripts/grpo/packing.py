"""From rollouts to one packed microbatch. This is where the generator's media reach the learner."""

from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import task
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_automodel_patch import rollout
from nemo_automodel_patch.rollout import sound_sources, video_sources

SETTINGS: dict[str, Any] = {
    "images": rollout.ImageSettings(**task.LIMITS),
    "video": rollout.VideoSettings(target_patches=task.FRAME_PATCHES),
    "sound": rollout.SoundSettings(mel_bins=task.MEL_BINS),
}
ARGUMENTS = {
    "images": ("pixel_values", "imgs_sizes"),
    "video": ("pixel_values", "imgs_sizes", "num_frames"),
    "sound": ("sound_features", "sound_attention_mask"),
}
IGNORE = -100


@dataclass
class Sample:
    kind: str
    files: list[str]
    prompt: list[int]
    response: list[int]
    advantage: float = 1.0
    # What the generator reports. The warm-up has none of it.
    logprobs: list[float] = field(default_factory=list)
    allowed: list[list[int]] = field(default_factory=list)
    experts: list[list[list[int]]] = field(default_factory=list)

    @property
    def token_counts(self) -> list[int]:
        return [len(list(run)) for token, run in groupby(self.prompt) if token == task.placeholder(self.kind)]


def planned_counts(kind: str, paths: list[str]) -> list[int]:
    """The runs that the generator would give a request, for the warm-up, which has no generator."""
    settings = SETTINGS[kind]
    if kind == "sound":
        return [each.tokens for each in rollout.plan(map(sound_sources.header, paths), settings)]
    if kind == "video":
        plans = rollout.plan([video_sources.header(path, settings) for path in paths], settings)
        return [count for each in plans for count in each.token_counts]
    sizes = [Image.open(path).size[::-1] for path in paths]
    return [grid.tokens for grid in rollout.plan(sizes, settings, task.TEXT_TOKENS)]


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
    if paths := [path for each in samples for path in each.files]:
        # The ids say how many tokens each item got. That and the source are enough to rebuild the generator's tensors.
        counts, kind = [count for each in samples for count in each.token_counts], samples[0].kind
        batch = rollout.reproduce(paths, counts, SETTINGS[kind])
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
