"""Stands in for a Prime-RL that has its own Omni class and adapter, as at 4c4ccad, from what they were read to do.

That class calls its tower once for each image, or on a blank one, and compares only the totals. The adapter runs the
checkpoint's processor, and refuses mixed sizes and any length that is not the processor's.
Importing this registers both.
"""

import os
from types import SimpleNamespace

import torch
import transformers
from prime_rl.multimodal import base, registry
from prime_rl.trainer import models
from prime_rl.utils import vlm

from nemo_automodel_patch.fsdp import opt_in
from nemo_automodel_patch.integrations.prime_rl import models as hooks
from nemo_automodel_patch.integrations.prime_rl import omni
from nemo_automodel_patch.model.config import NemotronHOmniConfig
from nemo_automodel_patch.model.encoder import encode_images
from tests.jobs.checkpoint_code import processing
from tests.support import vllm_checkpoints as toys

TYPE = "nemotron_h_omni"


class Backbone(omni.OmniBackbone):
    def __init__(self, config):
        super().__init__(config)
        for module in self.modules():  # it has not opted in to anything
            for mark in (opt_in.MODEL_MARK, opt_in.PART_MARK):
                vars(module).pop(mark, None)

    def forward(self, input_ids, *, pixel_values=None, imgs_sizes=None, num_tokens=None, num_patches=None, **rest):
        rest.pop("mm_token_type_ids", None)
        embeds = self.language_model.embed_tokens(input_ids)
        if pixel_values is None:
            embeds = embeds + 0 * encode_images(self, [torch.zeros(3, 32, 32)]).sum()
        else:
            files = pixel_values.reshape(-1).split((3 * imgs_sizes.prod(1)).tolist())
            images = [each.view(3, *size) for each, size in zip(files, imgs_sizes.tolist(), strict=True)]
            slots = input_ids == self.img_context_token_id
            assert slots.sum() == num_tokens.sum() and len(num_patches) == len(images)
            embeds = embeds.index_put((slots,), torch.cat([encode_images(self, [image]) for image in images]))
        return self.language_model(inputs_embeds=embeds, **rest)


class NemotronHOmniForCausalLM(omni.NemotronHOmniForPrimeRL):
    def __init__(self, config):
        super().__init__(config)
        self.model = Backbone(config)


class Adapter:
    model_types = frozenset({TYPE})
    forward_policy = base.ForwardPolicy(requires_mm_token_type_ids=True, defer_context_parallelism=True)

    def materialize(self, image_processor, images, placeholder_lengths):
        made = image_processor(images=images, return_tensors="pt")
        if not torch.is_tensor(made["pixel_values"]) or made["num_tokens"].tolist() != placeholder_lengths:
            raise ValueError("the stand-in's adapter refuses these sizes")
        return base.MaterializedMM(dict(made), self.forward_policy)


def _checkpoints_processor(*_, **__):
    fields = toys.TOY_LIMITS | {"norm_mean": toys.MEAN, "norm_std": toys.STD}
    return SimpleNamespace(image_processor=processing.NemotronH_Nano_Omni_Reasoning_V3ImageProcessor(**fields))


transformers.AutoConfig.register(TYPE, NemotronHOmniConfig, exist_ok=True)
transformers.AutoProcessor.from_pretrained = _checkpoints_processor
models._CUSTOM_VLM_MAPPING[TYPE] = NemotronHOmniForCausalLM
vlm.VLM_REGISTRY[TYPE] = vlm.VLMModelInfo("model.vision_model", "model.language_model")
registry._BY_MODEL_TYPE[TYPE] = Adapter()
if os.environ.get("JOB_WITHOUT_OPT_IN"):
    hooks.register = lambda *_, **__: None
