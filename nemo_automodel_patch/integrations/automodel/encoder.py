"""AutoModel's own encoder calls, made exactly as its forward makes them, so that no bit changes."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...errors import refusal
from ...insertion.media import Images, Spec, batches, subsampled
from ...insertion.runs import Tokens
from .shape import CLASS


def spec_of(model: Any) -> Spec:
    image, sound = getattr(model, "img_context_token_id", None), getattr(model, "sound_context_token_id", None)
    if image is None:
        raise refusal(CLASS, "it has no `img_context_token_id`")
    patch, ratio = getattr(model, "patch_size", None), getattr(model, "downsample_ratio", None)
    hears = getattr(model, "sound_encoder", None) is not None
    return Spec(
        image=Tokens.framing(image),
        sound=None if sound is None else Tokens.framing(sound),
        pixels_per_feature=round(patch / ratio) if patch and ratio else None,
        frames_per_tubelet=getattr(model, "video_temporal_patch_dim", None),
        sound_features=functools.partial(_sound_features, model) if hears else None,
    )


def _sound_features(model: Any, frames: int) -> int:
    config = getattr(model.sound_encoder, "config", None)
    if config is None or not hasattr(config, "subsampling_factor"):
        raise refusal(CLASS, "its sound encoder is not a Parakeet, whose output length we can predict")
    kernel, stride = config.subsampling_conv_kernel_size, config.subsampling_conv_stride
    return subsampled(frames, factor=config.subsampling_factor, kernel=kernel, stride=stride)


class OmniEncoder:
    """`suspend` is AutoModel's `cp_dispatcher_suspended` (0.6 on): ring attention must not intercept the encoders."""

    def __init__(
        self, model: Any, embeds: Tensor, suspend: Callable[[Any], AbstractContextManager[None]] | None
    ) -> None:
        self._model = model
        self._embeds = embeds
        self._unsharded = (lambda: suspend(getattr(model, "cp_mesh", None))) if suspend else nullcontext

    def images(self, images: Images) -> Tensor:
        model, pixels = self._model, images.pixel_values
        with self._unsharded():
            if not images.padded:
                return _joined([model.extract_feature(batch) for batch in batches(pixels)])
            if isinstance(pixels, Tensor):
                return model.extract_feature_dynamic(batches(pixels)[0], images.sizes)
            return _joined([model.extract_feature_dynamic(crop[None], [crop.shape[1:]]) for crop in images.crops()])

    def videos(self, videos: Sequence[Tensor]) -> Tensor:
        with self._unsharded():
            return _joined([self._model.extract_video_feature(video) for video in videos])

    def sound(self, features: Tensor, attention_mask: Tensor | None) -> Tensor:
        mask = None if attention_mask is None else attention_mask.to(self._embeds.device)
        with self._unsharded():
            return self._model.extract_sound_feature(features.to(self._embeds), mask)


def _joined(features: list[Tensor]) -> Tensor:
    return features[0] if len(features) == 1 else torch.cat([part.flatten(end_dim=-2) for part in features])
