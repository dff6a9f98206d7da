"""Nemotron Omni as a Prime-RL model: its Nemotron-H backbone, with the composite's tower, projector and insertion."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch
from prime_rl.trainer.models import conversion_ops as ops
from prime_rl.trainer.models.nemotron_h import NemotronHConfig
from prime_rl.trainer.models.nemotron_h.converting_nemotron_h import conversion_chain
from prime_rl.trainer.models.nemotron_h.modeling_nemotron_h import NemotronHModel, NemotronHPreTrainedModel
from prime_rl.utils import cp
from torch import Tensor, nn

from ...checkpoint import layouts
from ...checkpoint.catalogue import SPELLINGS
from ...families.nemotron_omni import NemotronOmni
from ...fsdp import forward as fsdp
from ...fsdp.opt_in import register
from ...insertion.cache import Lookup
from ...insertion.check import MASK, check
from ...insertion.scatter import insert
from ...model import pretrained
from ...model.config import NemotronHOmniConfig
from ...model.encoder import VisionProjector, encode
from ...model.tower import CHANNELS, RadioTower
from ...readback import Reading
from .models import IMAGE, TYPES


class OmniBackbone(nn.Module):
    """All but the head. Prime-RL calls it with a micro-batch, and applies a head of its own to the result."""

    context_parallel: tuple[Any, int, int] | None = None  # the group, this rank, and the group's size

    def __init__(self, config: NemotronHOmniConfig) -> None:
        super().__init__()
        self.patch_size, self.downsample_ratio = config.patch_size, config.downsample_ratio
        self.img_context_token_id = config.img_context_token_id
        self.language_model = NemotronHModel(_language_config(config))
        self.vision_model = RadioTower(config.vision_config)
        self.vision_projector = VisionProjector(config)
        # Prime-RL cannot resume with a trainable weight that never had a gradient. It sends no video, and its experts
        # have an empty weight that only fills a place in a signature.
        for name, weight in self.named_parameters():
            if ".video_embedder." in name or not weight.numel():
                weight.requires_grad_(False)
        register(self, opted_in=True)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        *,
        seq_lens: Tensor,
        seq_lens_are_pre_shard: bool = False,
        routed_experts: Tensor | None = None,
        **media: Any,
    ) -> Any:
        """Takes one packed row. With images it is the whole row, also under context parallelism."""
        embeds = self.language_model.embed_tokens(input_ids)
        if media.get("pixel_values") is None:
            embeds = self._without_images(embeds)
        else:
            embeds = self._with_images(embeds, input_ids, media)
            if self.context_parallel is not None:
                group, rank, size = self.context_parallel
                embeds, position_ids = cp.setup_cp_params(
                    embeds, position_ids, rank, size, group, seq_lens=seq_lens, cp_style="ulysses"
                )
                if routed_experts is not None:
                    routed_experts = cp.shard_for_cp(routed_experts, rank, size)
        return self.language_model(
            inputs_embeds=embeds,
            position_ids=position_ids,
            routed_experts=routed_experts,
            seq_lens=seq_lens,
            seq_lens_are_pre_shard=seq_lens_are_pre_shard,
        )

    def _with_images(self, embeds: Tensor, ids: Tensor, media: dict[str, Any]) -> Tensor:
        if media["pixel_values"].dim() == 1:  # images of mixed sizes
            shapes = [(CHANNELS, height, width) for height, width in media["imgs_sizes"].tolist()]
            parts = media["pixel_values"].split([torch.Size(shape).numel() for shape in shapes])
            media["pixel_values"] = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        media[MASK] = media.pop(TYPES) == IMAGE  # a packed sample without images may spell out a placeholder
        reading = Reading()
        lookup = Lookup(self.vision_model, media["pixel_values"], media["imgs_sizes"], reading)
        placements = check(NemotronOmni.of_model(self), ids, media, reading)
        if media:
            raise TypeError(f"Nemotron Omni got arguments that it does not know: {', '.join(media)}")
        return insert(self, embeds, placements, partial(encode, self, lookup=lookup))

    def _without_images(self, embeds: Tensor) -> Tensor:
        """Gives the encoders zero gradients, as Prime-RL's classes do. Its optimisers expect one for every weight."""
        root = fsdp.root_of(self)
        return embeds if root is None else fsdp.share_gradients(self, root, embeds, {"image"})


class NemotronHOmniForPrimeRL(NemotronHPreTrainedModel):
    """Nemotron 3.5 Super or Nano Omni, without sound and MTP. Prime-RL supplies `forward` and loads the weights."""

    config_class = NemotronHOmniConfig
    supports_packed_multimodal_training = True

    def __init__(self, config: NemotronHOmniConfig) -> None:
        pretrained.follow_tensors(config, {"num_nextn_predict_layers": 0})
        pretrained.check_values(config, layouts.PRIME_OURS)
        super().__init__(config)
        self.model = OmniBackbone(config)
        self.lm_head = nn.Linear(config.llm_config.hidden_size, config.llm_config.vocab_size, bias=False)
        self.generation_config = None

    @classmethod
    def from_config(cls, config: NemotronHOmniConfig, trust_remote_code: bool = False, **options: Any) -> Self:
        return cls._from_config(config, **options)

    @classmethod
    def is_hf_state_dict(cls, names: Iterable[str]) -> bool:
        return any(name.startswith("language_model.") for name in names)

    @classmethod
    def is_prime_state_dict(cls, names: Iterable[str]) -> bool:
        return any(name.startswith("model.") for name in names)

    @classmethod
    def conversion_chain(cls, config: NemotronHOmniConfig) -> list[Any]:
        """From the released names to ours. Prime-RL plays it backwards for a broadcast or a save."""
        return [
            *(ops.Conditional(ops.key_present(old), [ops.Rename(old, new)]) for old, new in SPELLINGS.items()),
            ops.Drop(pretrained.MTP, is_prefix=True),
            ops.Drop("sound_", is_prefix=True),
            ops.Rename("language_model.lm_head.weight", "lm_head.weight"),
            # Prime-RL's own chain knows only a backbone that stands alone.
            ops.PrefixRename("language_model.backbone.", "backbone."),
            *conversion_chain(config.llm_config),
            ops.PrefixRename("model.", "model.language_model."),
            ops.PrefixRename("vision_model.", "model.vision_model."),
            ops.PrefixRename("vision_projector.", "model.vision_projector."),
            *(ops.PrefixRename(f"mlp1.{n}.", f"model.vision_projector.{name}.") for n, name in layouts.MLP1.items()),
        ]

    @classmethod
    def convert_adapter_to_hf(cls, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gives a LoRA's tensors the released names, which are the ones that vLLM looks for."""
        return {layouts.PRIME_OURS.released_name(name): tensor for name, tensor in state_dict.items()}

    def init_buffers_post_meta(self) -> None:
        """Every buffer that matters is in the checkpoint."""

    def set_context_parallel_attributes(self, cp_group: Any, cp_rank: int, cp_world_size: int) -> None:
        self.model.context_parallel = cp_group, cp_rank, cp_world_size
        self.model.language_model.set_context_parallel_attributes(cp_group, cp_rank, cp_world_size)


def _language_config(config: NemotronHOmniConfig) -> NemotronHConfig:
    """The backbone's config, with what Prime-RL has set on the outer one."""
    fields = config.to_dict()["llm_config"]
    fields |= {name: getattr(config, name) for name in ("use_grouped_mm", "fp8") if hasattr(config, name)}
    fields |= {"use_mamba_kernels": False, "mamba_n_groups": config.llm_config.n_groups}
    return NemotronHConfig(**fields, attn_implementation=config._attn_implementation)
