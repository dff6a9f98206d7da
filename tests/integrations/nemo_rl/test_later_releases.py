"""Shapes that NeMo-RL has after August 2026, as stand-ins."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.integrations.nemo_rl import gym, policy_worker
from nemo_automodel_patch.integrations.nemo_rl.job import route_of
from tests.integrations.nemo_rl.test_policy import shrunk
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_job import IMAGE, OPEN
from tests.support.omni import framed, stock
from tests.support.vllm_images import photo


def installed(module, install, monkeypatch):
    monkeypatch.setitem(sys.modules, "later_release", module)
    install(module, Edits())
    return module


def test_the_pixels_keep_the_releases_own_packing(monkeypatch):
    """There, `PackedTensor` has `preprocess_mode`, and the processor's pixels are cut into patches later."""
    utils = job.rl("data.multimodal_utils")
    attach = utils.attach_image_model_inputs_to_message.__wrapped__

    def attach_for_patches(message, **arguments):
        attach(message, **arguments)
        vars(message["pixel_values"]).update(preprocess_mode="patchify", preprocess_kwargs={"patch_dim": 16})

    def init(self, *args, preprocess_mode=None, preprocess_kwargs=None, **options):
        august_init(self, *args, **{"pad_to_max_shape": bool(preprocess_mode)} | options)
        self.preprocess_mode, self.preprocess_kwargs = preprocess_mode, preprocess_kwargs

    august_init = utils.PackedTensor.__init__
    monkeypatch.setattr(utils.PackedTensor, "__init__", init)
    monkeypatch.setattr(utils.attach_image_model_inputs_to_message, "__wrapped__", attach_for_patches)
    seen = []
    flatten = job.rl("data.llm_message_utils").message_log_to_flat_messages
    monkeypatch.setattr(
        job.rl("data.llm_message_utils"), "message_log_to_flat_messages", lambda log: seen.extend(log) or flatten(log)
    )
    job.gym_policy(processor=type(job.NANO)())
    job.train_data([shrunk()])
    pixels = seen[0]["pixel_values"]
    assert (pixels.preprocess_mode, pixels.preprocess_kwargs) == ("patchify", {"patch_dim": 16})


def test_our_fields_may_travel(monkeypatch):
    module = ModuleType("multimodal_utils")
    with stock():
        vars(module).update(vars(job.rl("data.multimodal_utils")), PACKED_MULTIMODAL_FIELDS=frozenset({"pixel_values"}))
        module.__name__, edits = "multimodal_utils", Edits()
        gym.install(module, edits)
        allowed = module.PACKED_MULTIMODAL_FIELDS
        edits.undo()
    assert {"image_record", "image_notes", "media_seals", "pixel_values"} <= allowed


def as_patches(data, flat=False):
    """As a row's pixels are flattened there: image by image, in PyTorch's own order for patches."""
    packed, rows = type(data["pixel_values"]), []
    for row in range(len(data["input_ids"])):
        pixels, sizes = (data[name].slice([row]).as_tensor() for name in ("pixel_values", "imgs_sizes"))
        crops = [each[:, :high, :wide].float() for each, (high, wide) in zip(pixels, sizes, strict=True)]
        patches = torch.cat([torch.nn.functional.unfold(crop, 16, stride=16).T for crop in crops]).bfloat16()
        rows.append(packed(patches if flat else patches[None], 0))
    data["pixel_values"] = packed.concat(rows)
    return data


@pytest.mark.parametrize("flat", [False, True], ids=["[1, n, 768]", "[n, 768]"])
def test_pixels_that_come_as_patches_are_checked_as_they_are(flat):
    def data(first, second):
        log = [
            job.message(framed(first), images=[photo(768, 1024)]),
            job.message(framed(second), images=[photo(640, 480)]),
        ]
        return as_patches(job.train_data([[*log, job.message([6], "assistant")]]), flat)

    policy = job.gym_policy(job.MEGATRON)
    assert job.step(policy, data(494, 300)) == {"geometry_reproduced": 2, "repaired": 1}
    with stock():
        batch = data(300, 768)
    with pytest.raises(AlignmentError, match=r"image 0: 300 placeholders .* 768x1024 pixels give 768"):
        job.step(policy, batch)


def test_the_media_for_generation_may_come_in_one_field():
    policy, batch = job.plain_policy(), job.plain_prompts([([photo(480, 640)], "w3")])
    generation = job.generation(job.scripted_engine([*framed(300)[1:-1], 3]), None)
    flat, lengths = job.flatten(batch["message_log"])
    data = type(batch)(input_ids=flat["token_ids"], input_lengths=lengths, vllm_content=[None], vllm_images=[[]])
    generation.generate(type(data)(data, vllm_multi_modal_data=[{"image": batch["vllm_images"][0][0]}]))
    log = [*batch["message_log"][0], job.message([5], "assistant")]
    assert job.step(policy, job.train_data([log])) == {"geometry_reproduced": 1}


def test_the_renamed_config_chooses_the_learner():
    def learner(**section):
        return route_of({"automodel_cfg": {"enabled": True, **section}}).learner

    assert learner() == "AutoModel" and learner(automodel_kwargs={"force_hf": True}) == "the checkpoint's own code"


def test_arguments_that_are_built_before_the_call_get_the_mask(model, monkeypatch):
    train = ModuleType("train")
    train._build_model_batch = lambda model, processed_inputs: {
        "input_ids": processed_inputs.input_ids,
        "media_token_validity_mask": processed_inputs.input_ids == IMAGE,
    }
    installed(train, policy_worker.install, monkeypatch)
    inputs = SimpleNamespace(input_ids=torch.tensor([[5, OPEN, IMAGE]]), vlm_kwargs={})
    assert not train._build_model_batch(model, inputs)["media_token_validity_mask"].any()
