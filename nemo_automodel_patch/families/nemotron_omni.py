"""Nemotron Nano Omni and Nemotron 3.5 Super: images, video and sound."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ..core.causes import NO_SOUND_ENCODER, malformed
from ..core.fit import Item, Media, group_tiles
from ..core.images import Images, grid_items
from ..core.runs import Tokens
from ..errors import count, refusal
from ..media.sound.geometry import CLIP_SECONDS, clip_items, subsampled
from ..media.video.tubelets import Videos, separate
from .family import Family, Placeholder

MODULE = "nemo_automodel.components.models.nemotron_omni.model"
SUPER, NANO = "NemotronH_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3"

_NAMED = ("pixel_values", "image_flags", "imgs_sizes", "pixel_values_videos", "sound_features", "sound_attention_mask")
# Each encoder method, and the number of arguments that we pass to it.
_ENCODERS = {"extract_feature": 1, "extract_feature_dynamic": 2, "extract_video_feature": 1, "extract_sound_feature": 2}
_HYBRID = "nemotron_h"  # the language model's type
_CLIP_FRAMES = CLIP_SECONDS * 100  # Parakeet's mel frames are 10 ms apart
_VOCABULARY = 131_072  # ids 18 to 20 are digits in Qwen's vocabulary, whose chat template always brings a larger id


def framing(placeholder: int) -> Tokens:
    """A placeholder with its frame, which configs do not name. In Nemotron's vocabularies the frame's ids follow it."""
    return Tokens(placeholder, placeholder + 1, placeholder + 2)


def _stated_tubelet(config: Mapping[str, Any]) -> int:
    """The number of frames in a tubelet, from a checkpoint's config. The released checkpoints have 2."""
    key = "video_temporal_patch_size"
    return config.get(key) or (config.get("vision_config") or {}).get(key) or 2


@dataclass(frozen=True)
class NemotronOmni(Family):
    name = "nemotron-omni"
    pattern = r"nemotron\w*omni"
    released = (
        Placeholder("Nemotron Omni", "image", framing(18), _VOCABULARY),  # video too, with a run for each tubelet
        Placeholder("Nemotron Omni", "sound", framing(27), _VOCABULARY),
    )
    strict = in_nemo_rl = True
    model_classes = ("NemotronOmniForConditionalGeneration", "NemotronHOmniForCausalLM")
    architectures = (NANO, SUPER)
    spellings: ClassVar[Mapping[str, str]] = {"image": "<image>", "clip": "<so_embedding>"}
    media_arguments = (*_NAMED, "num_patches", "num_frames")
    small_arguments = ("imgs_sizes", "image_flags", "num_patches", "num_frames", "sound_attention_mask")
    tower = "vision_model"

    tokens: Mapping[str, Tokens]
    cell: int | None = None  # pixels along one side of a feature
    tubelet: int | None = None  # frames in one; None if the model takes no video
    hears: bool = False  # whether the model has a sound encoder
    sound_config: Any = None  # that encoder's

    @classmethod
    def is_named(cls, class_name: str, config: Mapping[str, Any]) -> bool:
        """Under any label, a tower beside a Nemotron-H with routed experts is Omni. Nemotron Nano VL has none."""
        text = config.get("llm_config") or config.get("text_config")
        hybrid = isinstance(text, Mapping) and ("hybrid_override_pattern" in text or text.get("model_type") == _HYBRID)
        by_content = hybrid and text and text.get("n_routed_experts") and config.get("vision_config")
        return bool(by_content) or super().is_named(class_name, config)

    @classmethod
    def of_model(cls, model: Any) -> Self:
        sound_encoder = getattr(model, "sound_encoder", None)
        for name in ["img_context_token_id", *["sound_context_token_id"] * hasattr(model, "sound_encoder")]:
            if not hasattr(model, name):
                raise refusal(type(model).__name__, f"it has no `{name}`")
        tokens = dict.fromkeys(["image", "tubelet"], framing(model.img_context_token_id))
        if getattr(model, "sound_context_token_id", None) is not None:
            tokens["clip"] = framing(model.sound_context_token_id)
        patch, ratio = getattr(model, "patch_size", None), getattr(model, "downsample_ratio", None)
        cell = round(patch / ratio) if patch and ratio else None
        tubelet = getattr(model, "video_temporal_patch_dim", None)
        return cls(tokens, cell, tubelet, sound_encoder is not None, getattr(sound_encoder, "config", None))

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        """The family with the image tokens of a config.json in either spelling, and without geometry."""
        return cls({"image": framing(config.get("img_context_token_id") or config.get("image_token_id") or 18)})

    @classmethod
    def of_processor(cls, processor: Any, config: Mapping[str, Any]) -> Self | None:
        """Recognises the processor by its class name, the config or its tokens: checkpoint code may have any name."""
        named = cls.is_named(type(processor).__name__, config)
        sees = hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")
        if not named and (config or not sees or "VL" in type(processor).__name__):  # Nemotron VL has the same tokens
            return None
        words = getattr(processor, "image_token", "<image>"), "<img>", "</img>"
        ids = tuple(map(processor.tokenizer.convert_tokens_to_ids, words))
        if not named and (ids[0] is None or ids != framing(ids[0])):
            return None
        patch = getattr(getattr(processor, "image_processor", None), "patch_size", None) or 16
        spelled = None not in ids and len(set(ids)) == len(ids)  # a tokenizer gives one id to all that it lacks
        tokens = dict.fromkeys(["image", "tubelet"], Tokens(*ids) if spelled else framing(ids[0]))
        sound = tuple(map(processor.tokenizer.convert_tokens_to_ids, ("<so_embedding>", "<so_start>", "<so_end>")))
        if sound[0] is not None and sound == framing(sound[0]):
            tokens["clip"] = framing(sound[0])
        hears = "clip" in tokens and (not config or bool(config.get("sound_config")))
        return cls(tokens, cell=2 * patch, tubelet=_stated_tubelet(config), hears=hears)

    @classmethod
    def changes(cls, module: ModuleType) -> list[str]:
        model = getattr(module, cls.model_classes[0])
        parameters = inspect.signature(model.forward).parameters
        changes = [f"`forward` has no `{name}`" for name in _NAMED if name not in parameters]
        for name, arguments in _ENCODERS.items():
            try:
                inspect.signature(getattr(model, name)).bind(*[None] * (1 + arguments))
            except AttributeError:
                changes.append(f"`{name}` is gone")
            except TypeError:
                changes.append(f"`{name}` takes other arguments")
        return changes

    def embedding(self, model: Any) -> Any:
        return model.language_model.get_input_embeddings()

    def backbone(self, model: Any) -> Any:
        return model.language_model.model

    def items(self, given: Mapping[str, Any], host: Mapping[str, np.ndarray]) -> list[Media]:
        media, videos = [], None
        if "pixel_values_videos" in given:
            videos = Videos.read(given["pixel_values_videos"], self._tubelet())
        if "pixel_values" in given:
            images = Images.read(given["pixel_values"], host.get("imgs_sizes"))
            if np.any(host.get("num_frames", 1) > 1):
                if videos is not None:
                    malformed("Video is given twice: by `num_frames` and as `pixel_values_videos`.")
                images, videos = separate(images, host["num_frames"], self._tubelet())
            if images.sizes or videos is None:
                media.append(self._images(images, host))
        if videos is not None:
            media.append(Media("tubelet", *self._grid_items(videos.sizes, "tubelet"), videos))
        if "sound_features" in given and "clip" in self.tokens:
            media.append(self._sound(given, host.get("sound_attention_mask")))
        return media

    def encode(self, model: Any, media: Media, embeds: Any) -> list[Any]:
        """Calls the encoders exactly as AutoModel's `forward` does, so that no bit changes."""
        if media.kind == "clip":
            features, mask = media.data
            return [model.extract_sound_feature(features.to(embeds), mask if mask is None else mask.to(embeds.device))]
        if media.kind == "tubelet":
            return [model.extract_video_feature(video) for video in media.data.tensors()]
        images: Images = media.data
        if not images.padded:
            return [model.extract_feature(batch) for batch in images.batches]
        if not images.listed:
            return [model.extract_feature_dynamic(images.batches[0], images.sizes)]
        return [model.extract_feature_dynamic(crop[None], [crop.shape[1:]]) for crop in images.crops()]

    def _grid_items(self, sizes: list[tuple[int, int]], kind: str) -> tuple[list[Item], list[int]]:
        if self.cell is None:
            raise refusal("this model", "it has no `patch_size` and `downsample_ratio` to predict its features from")
        items = grid_items(sizes, self.cell, kind)
        return items, [item.features or 0 for item in items]

    def _images(self, images: Images, host: Mapping[str, np.ndarray]) -> Media:
        entries, rows = self._grid_items(images.sizes, "image")
        real = _real_tiles(images, host.get("image_flags"))
        items = [entry for entry, flag in zip(entries, real, strict=True) if flag]
        if "num_patches" in host:
            tiles = host["num_patches"].reshape(-1).tolist()
            if sum(tiles) == len(real) and min(tiles) >= 0:  # they count the padding tiles too
                tiles = [sum(real[first:stop]) for first, stop in pairwise(accumulate(tiles, initial=0))]
            items = group_tiles(items, tiles)
        return Media("image", items, rows, images)

    def _tubelet(self) -> int:
        if not self.tubelet:
            malformed("The batch holds video, but the model's config has no `video_temporal_patch_size`.")
        return self.tubelet

    def _sound(self, given: Mapping[str, Any], mask: np.ndarray | None) -> Media:
        features, config = given["sound_features"], self.sound_config
        if not self.hears:
            return Media("clip", [], [], cause=NO_SOUND_ENCODER)
        if not hasattr(config, "subsampling_factor"):
            raise refusal("this model", "its sound encoder is not a Parakeet, whose output length we can predict")
        convolutions = config.subsampling_factor, config.subsampling_conv_kernel_size, config.subsampling_conv_stride
        items = clip_items(features, mask, _CLIP_FRAMES, convolutions)
        rows = [subsampled(features.shape[1], *convolutions)] * len(items)
        return Media("clip", items, rows, (features, given.get("sound_attention_mask")))


def _real_tiles(images: Images, image_flags: np.ndarray | None) -> list[bool]:
    """False for each padding tile. As in AutoModel, `imgs_sizes` overrides the flags."""
    if image_flags is None or images.padded:
        return [True] * len(images.sizes)
    flags = image_flags.reshape(-1).tolist()
    if set(flags) - {0, 1}:
        malformed(f"`image_flags` must be 0 or 1, but holds {sorted(set(flags))}.")
    if len(flags) == len(images.sizes):
        return [flag == 1 for flag in flags]
    if not images.listed or len(flags) != len(images.batches):
        malformed(f"`pixel_values` holds {count(len(images.sizes), 'tile')}, but `image_flags` {len(flags)}.")
    return [flag == 1 for flag, batch in zip(flags, images.batches, strict=True) for _ in range(len(batch))]
