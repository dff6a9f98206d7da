"""The shape of AutoModel's Omni class that we know how to protect. Version strings say too little to go by."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...errors import UnsupportedUpstreamError

MODULE = "nemo_automodel.components.models.nemotron_omni.model"
CLASS = "NemotronOmniForConditionalGeneration"

_MEDIA = ("pixel_values", "image_flags", "imgs_sizes", "pixel_values_videos", "sound_features", "sound_attention_mask")
_HARMLESS = (
    "attention_mask",
    "labels",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "past_key_values",
    "position_ids",
    "return_dict",
    "use_cache",
    "_pre_embed_only",
)
# Each encoder method, and the number of arguments that we pass to it.
_ENCODERS = {"extract_feature": 1, "extract_feature_dynamic": 2, "extract_video_feature": 1, "extract_sound_feature": 2}


def recognise(module: ModuleType) -> Any:
    """The class, or an error that lists what changed."""
    cls = getattr(module, CLASS, None)
    if not isinstance(cls, type):
        raise UnsupportedUpstreamError(f"it has no class {CLASS}")
    if changes := _changes(cls):
        raise UnsupportedUpstreamError("; ".join(changes))
    return cls


def unknown_parameters(method: Callable[..., Any]) -> list[str]:
    """Named parameters that no supported release has. They are refused on use, and are harmless until then."""
    known = {"self", "input_ids", "inputs_embeds", *_MEDIA, *_HARMLESS}
    parameters = inspect.signature(method).parameters.values()
    return [each.name for each in parameters if each.name not in known and each.kind is not each.VAR_KEYWORD]


def _changes(cls: Any) -> list[str]:
    parameters = inspect.signature(cls.forward).parameters
    changes = [f"`forward` has no `{name}`" for name in ("input_ids", *_MEDIA) if name not in parameters]
    for name, arguments in _ENCODERS.items():
        try:
            inspect.signature(getattr(cls, name)).bind(*[None] * (1 + arguments))
        except AttributeError:
            changes.append(f"`{name}` is gone")
        except TypeError:
            changes.append(f"`{name}` takes other arguments")
    if prepare := getattr(cls, "prepare_model_inputs_for_cp", None):
        names = inspect.signature(prepare).parameters
        if "batch" not in names and not names.keys() >= {"input_ids", *_MEDIA}:
            changes.append("`prepare_model_inputs_for_cp` takes other arguments")
    return changes
