"""The composite's config. It reads transformers' field names and the released ones, and saves those it was given."""

import json
from pathlib import Path
from typing import Any, ClassVar

from transformers import PretrainedConfig

from ..checkpoint.hub import cached_folder
from ..errors import CheckpointError
from ..families.nemotron_omni import NANO, SUPER

# transformers' name -> the released name
_SPELLINGS = {
    "text_config": "llm_config",
    "audio_config": "sound_config",
    "image_token_id": "img_context_token_id",
    "video_token_id": "video_context_token_id",
    "audio_token_id": "sound_context_token_id",
    "vision_hidden_size": "vit_hidden_size",
}
_DEFAULTS: dict[str, Any] = {
    "architectures": [SUPER],
    "downsample_ratio": 0.5,
    "force_image_size": 512,
    "img_context_token_id": 18,
    "projector_hidden_size": 20480,
    "ps_version": "v2",
    "sound_context_token_id": 27,
    "tie_word_embeddings": False,
}
_TOWER_DEFAULTS = {
    "hidden_size": 1280,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "mlp_ratio": 4.0,
    "layer_norm_eps": 1e-6,
    "qkv_bias": True,
    "patch_size": 16,
    "max_img_size": 2048,
    "num_cls_tokens": 3,
    "num_registers": 7,
}
# Other values would change the tower's arithmetic but not its tensors, so no later check could notice them.
_TOWER_FIXED = {"hidden_act": "gelu", "use_swiglu_ffn": False, "layerscale_value": 1.0, "num_channels": 3}
# The released Parakeet has no attention bias and no input scaling, unlike transformers' default.
_SOUND_DEFAULTS = {
    "attention_bias": False,
    "scale_input": False,
    "projection_hidden_size": 4096,
    "projection_bias": False,
}
_TIMM_SIZES = {"small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16), "huge": (1280, 32, 16)}

# Each release of transformers knows its own layer names only, but all of them read a pattern.
_PATTERNS = {"layers_block_type": "hybrid_override_pattern", "mtp_layers_block_type": "mtp_hybrid_override_pattern"}
_SYMBOLS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}


class TowerConfig(PretrainedConfig):
    """RADIO's dimensions, from transformers' fields or else from the timm-style `args` of the released models."""

    model_type = "radio"

    def __init__(self, **fields: Any) -> None:
        for name, value in _TOWER_FIXED.items():
            if fields.get(name, value) != value:
                raise CheckpointError(f"`vision_config.{name}` is {fields[name]!r}, but only {value!r} is supported.")
        super().__init__(**_TOWER_DEFAULTS | _from_args(fields.get("args") or {}) | fields)


class NemotronHOmniConfig(PretrainedConfig):
    """The config of `NemotronHOmniForCausalLM`, with sub-configs for language, vision and sound.

    `vision_final_layernorm` says whether the projector starts with Super 3.5's LayerNorm. Checkpoints imply that by
    having an MTP head; it is a field here so that switching the head off keeps the norm.
    """

    model_type = "nemotron_h_omni"
    attribute_map: ClassVar = _SPELLINGS
    sub_configs: ClassVar = dict.fromkeys(("llm_config", "vision_config", "sound_config"), PretrainedConfig)

    def __init__(self, **fields: Any) -> None:
        from transformers import NemotronHConfig, ParakeetEncoderConfig  # not when the registry imports this file

        given = {name: value for name, value in _plain(fields).items() if value is not None}
        fields = _DEFAULTS | given
        fields |= {released: fields.pop(name) for name, released in _SPELLINGS.items() if name in given}

        llm = NemotronHConfig(**_with_patterns(_plain(fields.pop("llm_config", {}))))
        llm.time_step_limit = tuple(llm.time_step_limit)  # AutoModel compares it with a tuple
        sound = fields.pop("sound_config", None)
        tower = _plain(fields.pop("vision_config", {}))
        if frames := fields.get("video_temporal_patch_size") or tower.get("video_temporal_patch_size"):
            frames = frames if frames > 1 else None
        if "patch_size" in fields:
            tower.setdefault("patch_size", fields["patch_size"])

        self.llm_config = llm
        self.vision_config = TowerConfig(**tower | {"video_temporal_patch_size": frames})
        self.sound_config = None if sound is None else ParakeetEncoderConfig(**_SOUND_DEFAULTS | _plain(sound))
        fields["video_temporal_patch_size"] = frames
        fields["patch_size"] = self.vision_config.patch_size
        fields.setdefault("vit_hidden_size", self.vision_config.hidden_size)
        fields.setdefault("vision_final_layernorm", llm.num_nextn_predict_layers > 0)
        super().__init__(**fields)
        self._check()

    @classmethod
    def of(cls, config: PretrainedConfig) -> "NemotronHOmniConfig":
        """Returns `config` if it is of this class, or else a copy of it in this class."""
        return config if isinstance(config, cls) else cls.from_fields(config.to_dict())

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "NemotronHOmniConfig":
        """Builds the Nano Omni or the Super config, according to the `model_type` in `fields`."""
        return (NanoOmniConfig if fields.get("model_type") == NANO else NemotronHOmniConfig)(**fields)

    def local_folder(self) -> Path | None:
        """Returns the folder that this config came from, or the Hub's cached copy, or None."""
        if not self.name_or_path:
            return None
        if Path(self.name_or_path).is_dir():
            return Path(self.name_or_path)
        return cached_folder(self.name_or_path, getattr(self, "_commit_hash", None))

    def to_json_string(self, use_diff: bool = True) -> str:
        """Returns the original config.json with later changes applied, so that other libraries read it as before."""
        folder = self.local_folder()
        try:
            original = json.loads((folder / "config.json").read_bytes()) if folder else None
            before = original and self.from_fields(original).to_diff_dict()
        except (OSError, ValueError):  # the checkpoint has gone, or been replaced
            before = None
        if not before or not original:
            return super().to_json_string(use_diff)
        return json.dumps(_updated(original, before, self.to_diff_dict()), indent=2) + "\n"

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in super().to_dict().items() if name not in self.sub_configs}
        fields |= {name: part.to_diff_dict() for name in self.sub_configs if (part := getattr(self, name)) is not None}
        fields["llm_config"] = _with_patterns(fields["llm_config"])
        fields["llm_config"]["num_hidden_layers"] = self.llm_config.num_hidden_layers
        if self.video_temporal_patch_size is None:  # transformers takes no null here
            del fields["video_temporal_patch_size"]
        return fields

    def to_diff_dict(self) -> dict[str, Any]:
        """Returns every field, defaults included, because other readers of the file have other defaults."""
        fields = {name: value for name, value in self.to_dict().items() if name != "_name_or_path"}
        if self.vision_final_layernorm and not self.llm_config.num_nextn_predict_layers:
            fields["llm_config"]["num_nextn_predict_layers"] = 1  # how transformers and vLLM learn of the norm
        return fields

    def _check(self) -> None:
        problems = {
            f"`ps_version` is {self.ps_version!r}, not 'v2'": self.ps_version != "v2",
            f"`downsample_ratio` is {self.downsample_ratio}, not one over a whole number": not (
                0 < self.downsample_ratio <= 1 and (1 / self.downsample_ratio).is_integer()
            ),
            f"`vit_hidden_size` is {self.vit_hidden_size}, but the tower's width {self.vision_config.hidden_size}": (
                self.vit_hidden_size != self.vision_config.hidden_size
            ),
            "`tie_word_embeddings` is set": self.tie_word_embeddings or self.llm_config.tie_word_embeddings,
        }
        if found := [problem for problem, present in problems.items() if present]:
            raise CheckpointError(f"This config is not supported: {'; '.join(found)}.")


class NanoOmniConfig(NemotronHOmniConfig):
    """The same config under Nano Omni's model type, so that `AutoConfig` needs none of that checkpoint's code."""

    model_type = NANO

    def __init__(self, **fields: Any) -> None:  # transformers would otherwise generate one
        super().__init__(**{"architectures": [NANO]} | fields)


def obstacle(config: PretrainedConfig) -> str | None:
    """Returns why the composite cannot be built from `config`, or None if it can."""
    language = getattr(config, "llm_config", None) or getattr(config, "text_config", None)
    if getattr(language, "model_type", None) not in ("nemotron_h", None, ""):
        return f"its language model is a {language.model_type}."  # type: ignore[union-attr]
    try:
        NemotronHOmniConfig.of(config)
    except Exception as error:  # transformers' validators raise types of their own
        return str(error)
    return None


def _updated(original: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Applies the changes from `before` to `now`, which have the released names, to `original`, in its own names."""
    synonyms = _SPELLINGS | {"torch_dtype": "dtype"}
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    fields = _with_patterns(original) if set(changed) & set(_PATTERNS.values()) else dict(original)
    for name in changed:
        for key in [key for key in fields if synonyms.get(key, key) == name] or [name]:
            parts: list[Any] = [fields.get(key), before.get(name), now.get(name)]
            if name not in now:
                fields.pop(key, None)
            else:
                fields[key] = _updated(*parts) if all(isinstance(part, dict) for part in parts) else now[name]
    return fields


def _plain(config: Any) -> dict[str, Any]:
    """Returns the fields of a dict or a config without `model_type`, which the new class sets itself."""
    fields = config.to_dict() if isinstance(config, PretrainedConfig) else config
    return {name: _floats(value) for name, value in fields.items() if name != "model_type"}


def _floats(value: Any) -> Any:
    """Decodes {"__float__": "Infinity"}, which transformers writes because JSON has no infinity."""
    if isinstance(value, dict) and value.keys() == {"__float__"}:
        return float(value["__float__"])
    return [_floats(item) for item in value] if isinstance(value, list) else value


def _with_patterns(llm: dict[str, Any]) -> dict[str, Any]:
    """Returns a language model's fields with each list of layer kinds written as a pattern, such as "M*E"."""
    llm = dict(llm)
    if layer_types := llm.pop("layer_types", None):
        llm.setdefault("layers_block_type", layer_types)
    for listed, pattern in _PATTERNS.items():
        if layers := llm.pop(listed, None):
            llm[pattern] = [_SYMBOLS.get(layer, layer) for layer in layers]
        if symbols := llm.pop(pattern, None):
            if unknown := set(symbols) - set(_SYMBOLS.values()):
                raise CheckpointError(f"The config names layers of unknown kinds: {sorted(unknown)}.")
            llm[pattern] = "".join(symbols)
    return llm


def _from_args(args: dict[str, Any]) -> dict[str, Any]:
    """Returns the tower's dimensions from the timm-style `args` of a released config."""
    found: dict[str, Any] = {}
    for size, dimensions in _TIMM_SIZES.items():
        if str(args.get("model")).startswith(f"vit_{size}_"):
            found |= zip(("hidden_size", "num_hidden_layers", "num_attention_heads"), dimensions, strict=True)
    if args.get("cpe_max_size"):
        found["max_img_size"] = args["cpe_max_size"]
    if multiple := args.get("register_multiple"):
        teachers = {teacher["name"] for teacher in args.get("teachers") or ()}
        summaries = len(teachers) if args.get("cls_token_per_teacher") else 1
        registers = args.get("cpe_num_registers") or multiple - summaries % multiple
        found |= {"num_cls_tokens": summaries, "num_registers": registers}
    return found
