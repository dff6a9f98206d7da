"""The composite model for Nemotron 3.5 Super and Nano Omni: AutoModel's language model with our own vision tower."""

import math
import os
from contextlib import nullcontext
from functools import partial
from typing import Any, Self, cast

import torch
from accelerate import init_empty_weights
from nemo_automodel.components.models.common import BackendConfig, HFCheckpointingMixin
from nemo_automodel.components.models.nemotron_omni import model as omni
from nemo_automodel.components.moe.fsdp_mixin import MoEFSDPSyncMixin
from nemo_automodel.shared.utils import dtype_from_str
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_utils import local_torch_dtype

from .. import settings
from ..checkpoint.catalogue import stays_float32
from ..checkpoint.model_io import load_into
from ..core.fit import Media
from ..families.nemotron_omni import NemotronOmni
from ..fsdp.opt_in import register, require_wrapping
from ..insertion.cache import Lookup
from ..insertion.check import GLOBAL_IDS, check
from ..insertion.scatter import insert
from ..insertion.text import IGNORE
from ..readback import Reading
from . import backbone, logprobs, pretrained, sound
from .config import NemotronHOmniConfig
from .encoder import VisionProjector, encode
from .state_dict_adapter import NemotronHOmniStateDictAdapter
from .tower import RadioTower

_Omni = omni.NemotronOmniForConditionalGeneration
PLAIN_BACKEND = {"attn": "sdpa", "linear": "torch", "experts": "torch", "dispatcher": "torch"}
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
_LOAD_OPTIONS = {"backend", "freeze_tower", "torch_dtype", "trust_remote_code", *backbone.OPTIONS}


class NemotronHOmniForCausalLM(HFCheckpointingMixin, nn.Module, MoEFSDPSyncMixin):
    """Nemotron 3.5 Super or Nano Omni for training, without any of the checkpoint's own code.

    It has the attributes of AutoModel's Omni class, so AutoModel and NeMo-RL treat the two alike. The constructor
    loads no weights; `from_pretrained` does.

    Args:
        config: the checkpoint's config, in transformers' spelling or the released one.
        backend: AutoModel's `BackendConfig`, or a dict of its fields.
        freeze_tower: freezes the vision tower, and leaves the projector trainable.
        options: for AutoModel's language model, such as `num_nextn_predict_layers=0` to leave out the MTP head.

    Raises:
        CheckpointError: the config describes a model that this class cannot build.
    """

    ModelCapabilities = _Omni.ModelCapabilities
    tie_word_embeddings_support = getattr(_Omni, "tie_word_embeddings_support", None)
    _keep_in_fp32_modules_strict = omni.NemotronV3ForCausalLM._keep_in_fp32_modules_strict
    cp_mesh: Any = None  # AutoModel's parallelizer sets it

    def __init__(
        self, config: PretrainedConfig, backend: Any = None, *, freeze_tower: bool = False, **options: Any
    ) -> None:
        super().__init__()
        settings.validate()
        self.config = config = NemotronHOmniConfig.of(config)
        self.backend = BackendConfig(**backend) if isinstance(backend, dict) else backend or BackendConfig()
        options = pretrained.follow_tensors(config, options)
        dtype = dtype_from_str(config.dtype or config.llm_config.dtype, torch.bfloat16)
        if not dtype.is_floating_point:
            raise ValueError(f"`dtype` must be a floating-point type, not {dtype}.")
        config.dtype = config.llm_config.dtype = dtype

        self.patch_size = config.patch_size
        self.downsample_ratio = config.downsample_ratio
        self.video_temporal_patch_dim = config.video_temporal_patch_size
        self.img_context_token_id = config.img_context_token_id
        self.sound_context_token_id = config.sound_context_token_id

        with local_torch_dtype(dtype):
            self.language_model = backbone.build(config.llm_config, self.backend, **options)
            self.vision_model = RadioTower(config.vision_config).requires_grad_(not freeze_tower)
            self.vision_projector = VisionProjector(config)
            self.sound_encoder = self.sound_projection = None
            if config.sound_config is not None:
                self.sound_encoder, self.sound_projection = sound.build(config)
        self.model = omni._ModelProxy(self.language_model)  # where the MoE parallelizer looks for the layers
        if self.backend.enable_hf_state_dict_adapter:
            self.state_dict_adapter = NemotronHOmniStateDictAdapter(self)
        register(self, opted_in=True)

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuses to be sharded by an unpatched `fully_shard`, which shows itself by making a subclass."""
        super().__init_subclass__(**options)
        if hasattr(cls, "unshard"):
            require_wrapping()

    @classmethod
    def from_config(cls, config: PretrainedConfig, backend: Any = None, **options: Any) -> Self:
        """Builds a model whose weights are still to be loaded, or set by `initialize_weights`."""
        return cls(config, backend, **options)

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> Self:
        """Loads a checkpoint of any layout, and returns the model in evaluation mode.

        Args:
            path: a folder, or a name on the Hub.
            dtype: by default the config's. The router's bias and Mamba's `A_log`, `D` and `dt_bias` stay float32.
            options: the constructor's, and the Hub's `revision`, `cache_dir`, `token` and `local_files_only`.

        Raises:
            CheckpointError: it cannot be found, or a tensor is missing, unexpected or misshapen.
            TypeError: an option is unknown.
        """
        hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        if unknown := options.keys() - _LOAD_OPTIONS:  # the backbone would ignore a misspelt one
            raise TypeError(f"from_pretrained() got unknown arguments: {', '.join(sorted(unknown))}")
        folder = pretrained.folder_of(path, **hub)
        config = pretrained.load_config(folder)
        if (dtype := options.pop("torch_dtype", dtype)) not in (None, "auto"):
            config.dtype = dtype_from_str(dtype)
        if torch.device(device).type == "cpu":  # AutoModel's defaults would pick the machine's GPU kernels
            options.setdefault("backend", PLAIN_BACKEND)
        with init_empty_weights(include_buffers=False):
            model = cls(config, **options)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                exact = stays_float32(name.replace("._fp32_params", ""))
                tensor.data = tensor.data.to(torch.float32 if exact else config.dtype)
        load_into(model, folder, device=device, unused=(pretrained.MTP,) if model.mtp is None else ())
        return model.to(device).eval()

    def save_pretrained(self, save_directory: str | os.PathLike[str], checkpointer: Any = None, **options: Any) -> None:
        """Writes a folder that transformers and vLLM load, or hands over to AutoModel's `checkpointer` if given one.

        Every rank of a sharded model must call it. Without a checkpointer, `options` are `tokenizer`, to save one too,
        and `overwrite`, without which a folder that holds files raises `CheckpointError`.
        """
        if checkpointer is not None:
            super().save_pretrained(save_directory, checkpointer, **options)
        else:
            pretrained.save(self, save_directory, **options)

    def forward(
        self,
        pixel_values: Tensor | list[Tensor] | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        image_flags: Tensor | None = None,
        imgs_sizes: Tensor | None = None,
        *,
        pixel_values_videos: Tensor | list[Tensor] | None = None,
        sound_features: Tensor | None = None,
        sound_attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        return_logprobs: bool = False,
        temperature: float | Tensor = 1.0,
        sampling_mask: Tensor | None = None,
        routed_experts: Tensor | None = None,
        **arguments: Any,
    ) -> Any:
        """Encodes the media, puts their features at the placeholders in `input_ids`, and runs the language model.

        Args:
            pixel_values: normalised images: [images, 3, height, width], padded to one size, or a list.
            input_ids, attention_mask, position_ids: [batch, length]. Positions that restart mark packed documents.
            imgs_sizes: [images, 2], each image's height and width before padding.
            pixel_values_videos: [frames, 3, height, width], or a list with one such tensor for each video.
            sound_features, sound_attention_mask: [clips, frames, mel bins] and [clips, frames].
            inputs_embeds: [batch, length, width], with the media already in place.
            labels: [batch, length], not shifted; -100 is skipped.
            return_logprobs: returns `.logprobs` of the labels (by default, of `input_ids`) in place of `.logits`.
            temperature: a number, [batch, 1] or [batch, length].
            sampling_mask: [batch, length, k], the ids that each token was sampled from, padded with -1.
            routed_experts: [batch, length, layers, top-k], the generator's choice; -1 leaves it to the router.
            image_flags, logits_to_keep, arguments: as for AutoModel's Omni class.

        Returns:
            An output with `.logits` [batch, length, vocabulary] or `.logprobs` [batch, length], and `.loss` of labels.

        Raises:
            AlignmentError: the media do not fit the placeholders.
            ValueError: an argument has the wrong shape, or does not go with another.
        """
        arguments |= {
            "pixel_values": pixel_values,
            "image_flags": image_flags,
            "imgs_sizes": imgs_sizes,
            "pixel_values_videos": pixel_values_videos,
            "sound_features": sound_features,
            "sound_attention_mask": sound_attention_mask,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "logits_to_keep": logits_to_keep,
        }
        if arguments.pop("past_key_values", None) is not None:
            raise ValueError("This model is for training, and takes no `past_key_values`.")
        if not return_logprobs and (sampling_mask is not None or isinstance(temperature, Tensor) or temperature != 1):
            raise ValueError("`temperature` and `sampling_mask` apply to log-probs only: pass `return_logprobs=True`.")

        if input_ids is None and inputs_embeds is None:
            raise ValueError("The model needs `input_ids` or `inputs_embeds`.")
        reading = Reading()
        if arguments.pop("_pre_embed_only", False):  # AutoModel 0.5 shards the embeddings itself
            return {"inputs_embeds": self._embed(input_ids, inputs_embeds, arguments, reading)}
        if backbone.is_context_parallel(self, arguments):
            if return_logprobs or routed_experts is not None or labels is not None:
                raise ValueError(
                    "`labels`, `return_logprobs` and `routed_experts` do not work with context parallelism."
                )
            whole = inputs_embeds is None and int(arguments.get("cp_size") or 1) == 1  # if so, `run_shard` shards it
            embeds = self._embed(input_ids, inputs_embeds, arguments, reading)
            return backbone.run_shard(self.language_model, embeds, arguments, self.cp_mesh if whole else None)

        if return_logprobs:
            logprobs.refuse_rounding(self, self.language_model, self.language_model.lm_head)
        given_labels = labels
        if return_logprobs and labels is None:
            if input_ids is None:
                raise ValueError("`return_logprobs` needs `input_ids` or `labels`.")
            labels = input_ids
            if attention_mask is not None and attention_mask.numel() == labels.numel():
                labels = labels.where(attention_mask.reshape(labels.shape) != 0, IGNORE)
        extras = backbone.Extras(labels, (temperature, sampling_mask) if return_logprobs else None, routed_experts)
        *rows, length = cast(Tensor, input_ids).shape if inputs_embeds is None else inputs_embeds.shape[:-1]
        host = reading.ask(extras.wanted(arguments, (math.prod(rows), length)))
        arguments["labels"] = given_labels  # they tell the check which placeholders are only text
        embeds = self._embed(input_ids, inputs_embeds, arguments, reading)
        del arguments["labels"]
        return backbone.run_rows(self.language_model, embeds.reshape(-1, *embeds.shape[-2:]), arguments, extras, host())

    def _embed(self, ids: Tensor | None, embeds: Tensor | None, arguments: dict[str, Any], reading: Reading) -> Tensor:
        """Checks the media against the ids, and returns the embeddings with the media's features in place."""
        pixels = arguments["pixel_values"] if embeds is None else None
        lookup = Lookup(self.vision_model, pixels, arguments["imgs_sizes"], reading)
        placements = check(NemotronOmni.of_model(self), ids, arguments, reading, embedded=embeds is not None)
        if embeds is not None:
            return embeds
        return insert(self, self.get_input_embeddings()(ids), placements, partial(self._encode, lookup=lookup))

    def _encode(self, media: Media, lookup: Lookup | None = None) -> list[Tensor]:
        # Every context-parallel rank encodes everything, so ring attention must not intercept the encoders.
        suspend = getattr(omni, "cp_dispatcher_suspended", None)  # 0.5 encodes before it starts the ring
        with suspend(self.cp_mesh) if suspend else nullcontext():
            return encode(self, media, lookup)

    def prepare_model_inputs_for_cp(self, batch: dict[str, Any] | None = None, **options: Any) -> dict[str, Any]:
        """Tells AutoModel how to shard `batch` for context parallelism. 0.5 gives no batch, and gets embeddings."""
        if batch is None:
            return self(_pre_embed_only=True, **options)
        prepared = _Omni.prepare_model_inputs_for_cp(self, batch, **options)
        if not prepared or "cp_sharder" in prepared:
            return prepared
        return {GLOBAL_IDS: batch["input_ids"].reshape(-1)}  # packed ids are sharded before `forward` sees them

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, but keeps the sound encoder in evaluation mode, which is how the generator runs it."""
        super().train(mode)
        if self.sound_encoder is not None:
            self.sound_encoder.eval()
        return self

    @torch.no_grad()
    def initialize_weights(self, buffer_device: torch.device | None = None, dtype: torch.dtype | None = None) -> None:
        """Gives every module random weights. AutoModel also calls this before it loads a checkpoint."""
        self.language_model.initialize_weights(buffer_device or self.device, dtype or self.config.dtype)
        for part in self.children():
            for module in () if part is self.language_model else part.modules():
                if reset := getattr(module, "reset_parameters", None):
                    reset()
                elif isinstance(module, omni.RMSNorm):
                    nn.init.ones_(module.weight)
        if self.sound_encoder is not None:
            self.sound_encoder.initialize_weights()

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.language_model.set_input_embeddings(embeddings)

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.get_output_embeddings()

    def set_output_embeddings(self, head: nn.Module) -> None:
        self.language_model.set_output_embeddings(head)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: dict[str, Any] | None = None) -> None:
        self.language_model.gradient_checkpointing_enable(gradient_checkpointing_kwargs)

    def gradient_checkpointing_disable(self) -> None:
        self.language_model.gradient_checkpointing_disable()

    def prepare_mtp_inputs_for_cp(self, batch: dict[str, Any], **options: Any) -> Any:
        return self.language_model.prepare_mtp_inputs_for_cp(batch, **options)

    @property
    def device(self) -> torch.device:
        return self.language_model.device

    @property
    def lm_head(self) -> nn.Module:
        return self.language_model.lm_head

    @property
    def mtp(self) -> nn.Module | None:
        return self.language_model.mtp

    @property
    def mtp_config(self) -> Any:
        return self.language_model.mtp_config
