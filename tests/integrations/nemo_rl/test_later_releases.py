"""Shapes that NeMo-RL has after August 2026, as stand-ins."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import nemo_automodel_patch
from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.activation.edits import Edits
from nemo_automodel_patch.activation.wrapping import wrap
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl import driver, generator
from nemo_automodel_patch.integrations.nemo_rl import policy_worker as learner
from nemo_automodel_patch.integrations.nemo_rl.job import Vision, family_of
from nemo_automodel_patch.integrations.nemo_rl.rollouts import gym, prompts
from nemo_automodel_patch.integrations.nemo_rl.route import AUTOMODEL, Route
from nemo_automodel_patch.integrations.nemo_rl.transport import record_of
from nemo_automodel_patch.rollout import Level
from tests.support import nemo_rl_job as job
from tests.support.nemo_rl_job import IMAGE, OPEN
from tests.support.omni import framed, stock
from tests.support.vllm_images import photo


class Packed:
    """Keeps images apart, and names its padding in `preprocess_mode`."""

    deduplication_enabled = False

    def __init__(self, tensors, dim_to_pack, *, preprocess_mode=None, preprocess_kwargs=None):
        self.tensors = tensors if isinstance(tensors, list) else [tensors]
        self.preprocess_mode, self.preprocess_kwargs = preprocess_mode, preprocess_kwargs

    def iter_logical_segments(self):
        return iter(self.tensors)


def later_utils():
    def attach(message, *, images, processor, pad_dynamic_image_shapes=False, expected_num_tokens_per_image=None):
        made = processor(images, "<image>" * len(images))
        message["pixel_values"] = Packed([each[None] for each in made["pixel_values"]], 0, preprocess_mode="patchify")
        message["imgs_sizes"] = Packed(torch.tensor(made["imgs_sizes"]).int(), 0)
        message["media_token_validity_mask"] = message["token_ids"] == IMAGE
        module.attached = message["pixel_values"]

    module = ModuleType("multimodal_utils")
    vars(module).update(
        PackedTensor=Packed,
        PACKED_MULTIMODAL_FIELDS=frozenset({"pixel_values"}),
        attach_image_model_inputs_to_message=attach,
        resolve_to_image=lambda image_path_or_image: image_path_or_image,
        extract_multimodal_model_inputs=lambda processor, processed: {},
        uses_image_placeholder=lambda processor: True,
    )
    return module


def installed(module, install, monkeypatch):
    monkeypatch.setitem(sys.modules, "later_release", module)
    install(module, Edits())
    return module


def attached(utils, ids, images, **options):
    message = {"role": "user", "token_ids": torch.tensor(ids)}
    images = list(map(utils.resolve_to_image, images))
    utils.attach_image_model_inputs_to_message(message, images=images, processor=job.NANO, **options)
    return message


def test_a_repair_keeps_the_releases_own_packing_and_our_field_may_travel(monkeypatch):
    utils = installed(later_utils(), gym.install_attach, monkeypatch)
    pixels = attached(utils, framed(494, 300), [photo(768, 1024), photo(640, 480)])["pixel_values"]
    assert [each.shape[2] * each.shape[3] // 1024 for each in pixels.tensors] == [494, 300]
    assert pixels.preprocess_mode == "patchify" and {"image_record", "image_notes"} <= utils.PACKED_MULTIMODAL_FIELDS


def test_repaired_images_of_one_size_are_one_segment_and_others_go_segment_for_segment(monkeypatch):
    """With deduplication, NeMo-RL demands as many segments of `imgs_sizes` as of `pixel_values`."""
    utils = installed(later_utils(), gym.install_attach, monkeypatch)
    for ids, segments in ((framed(494, 494), 1), (framed(494, 768), 2)):
        message = attached(utils, ids, [photo(768, 1024, 1), photo(768, 1024, 2)])
        assert len(message["pixel_values"].tensors) == len(message["imgs_sizes"].tensors) == segments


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
        return job.train_data([[*log, job.message([6], "assistant")]])

    policy = job.policy(config=job.MEGATRON)
    gate, batch = driver.gate_of(policy), as_patches(data(494, 300), flat)
    (row,) = gate.admit(batch)
    assert row.problem is None and row.levels == [("image", Level.GEOMETRY)] * 2
    next(batch["pixel_values"].iter_logical_segments())[..., -1, -1] += 1
    with pytest.raises(AlignmentError, match=r"image 1: .*changed since they were sealed"):
        gate.admit(batch)
    with stock():
        batch = as_patches(data(300, 768), flat)
    with pytest.raises(AlignmentError, match=r"image 0: 300 placeholders .* 768x1024 pixels give 768"):
        gate.admit(batch)


def test_a_worker_that_demands_the_learners_ids_is_given_the_engines():
    """`validate_rollout_prompt` raises before the driver could follow the engine."""
    output = SimpleNamespace(request_id="none", prompt_token_ids=framed(494))
    calls = []

    def generate(worker, data):
        (answer,) = worker.llm.generate([{"prompt": "text"}])
        if data["input_ids"][0, : data["input_lengths"][0]].tolist() != answer.prompt_token_ids:
            raise ValueError("vLLM processed prompt differs from the learner prompt")
        return {}

    llm = SimpleNamespace(generate=lambda prompts: calls.append(prompts) or [output])
    worker = SimpleNamespace(llm=llm, cfg=job.worker_state(False)["cfg"])
    data = {"input_ids": torch.tensor([framed(768)]), "input_lengths": torch.tensor([len(framed(768))])}
    data["vllm_multi_modal_data"] = [{"image": photo(768, 1024)}]
    with pytest.raises(ValueError, match="prompt differs"):
        generator._reporting(generate)(worker, data)
    job.policy()
    data[generator.ASK] = [settings.job()]
    assert generator._reporting(generate)(worker, data)[generator.ANSWER] == [(framed(494), None)] and len(calls) == 2


def test_each_actor_of_a_sharded_gym_is_asked(monkeypatch):
    actors = [job.LocalWorker(_processor=job.NANO) for _ in range(2)]
    module = ModuleType("nemo_gym")
    module.setup_nemo_gym_config = lambda config, tokenizer: None
    module.build_nemo_gym_actors = lambda: SimpleNamespace(all_handles=actors)
    installed(module, gym.install_actor, monkeypatch)
    job.policy()
    monkeypatch.setattr(nemo_automodel_patch, "__version__", "0.0.1")
    with job.local_ray(), pytest.raises(UnsupportedUpstreamError, match="not live in 2 of 2 Gym workers"):
        module.build_nemo_gym_actors()


def test_the_renamed_config_chooses_the_learner():
    def learner(**section):
        return Route.of({"automodel_cfg": {"enabled": True, **section}}, has_first_dtensor=False).learner

    assert learner() == "AutoModel" and learner(automodel_kwargs={"force_hf": True}) == "the checkpoint's own code"


def test_upstreams_own_repair_is_verified_and_left_alone(monkeypatch):
    """Of the two grids that fit this count, upstream chose one."""
    image = photo(1024, 1024)
    utils = later_utils()
    original = utils.attach_image_model_inputs_to_message

    def repairing(message, *, images, processor, pad_dynamic_image_shapes=False, expected_num_tokens_per_image=None):
        original(message, images=images, processor=processor)
        pixels = torch.nn.functional.interpolate(utils.attached.tensors[0], (992, 1024), mode="bicubic", antialias=True)
        utils.attached.tensors, message["imgs_sizes"] = [pixels], Packed(torch.tensor([[992, 1024]]), 0)

    utils.attach_image_model_inputs_to_message = repairing
    installed(utils, gym.install_attach, monkeypatch)
    message = attached(utils, framed(992), [image], expected_num_tokens_per_image=[992])
    assert message["pixel_values"] is utils.attached
    assert [(each.level, each.repaired) for each in record_of(message)] == [(Level.COUNT, False)]


def test_a_turn_that_upstream_stripped_and_marked_gets_nothing_back(monkeypatch):
    def reattach(target_message_log, source_message_log, processed_target_ids=None):
        assert target_message_log[0].pop("_rollout_matched_media")

    rollouts = ModuleType("rollouts")
    rollouts.reattach = reattach
    installed(rollouts, lambda module, edits: wrap(edits, module, "reattach", gym.reattach), monkeypatch)
    source = attached(installed(later_utils(), gym.install_attach, monkeypatch), [], [photo(480, 640)])
    target = {"role": "user", "token_ids": torch.tensor(framed(300)), "_rollout_matched_media": True}
    rollouts.reattach([target], [source], processed_target_ids=set())
    assert target.keys() == {"role", "token_ids"}


def test_per_token_fields_follow_the_engines_ids():
    image = photo(768, 1024)
    message = attached(later_utils(), framed(768), [image])
    assert generator.media_of({"input_lengths": [1, 1], "vllm_multi_modal_data": [{"image": image}, None]}) == [
        ([image], [], []),
        ([], [], []),
    ]
    given = generator.Sources([image], [], [])
    vision = Vision.of(family_of(job.NANO), job.NANO)
    prompts.follow_engine([message], given, np.array(framed(494)), None, vision, AUTOMODEL)
    assert message["token_ids"].tolist() == framed(494)
    assert torch.equal(message["media_token_validity_mask"], message["token_ids"] == IMAGE)


def test_arguments_that_are_built_before_the_call_get_the_mask(model, monkeypatch):
    train = ModuleType("train")
    train._build_model_batch = lambda model, processed_inputs: {
        "input_ids": processed_inputs.input_ids,
        "media_token_validity_mask": processed_inputs.input_ids == IMAGE,
    }
    installed(train, learner.install_forward, monkeypatch)
    batch = {"input_ids": torch.tensor([[5, OPEN, IMAGE]]), "token_mask": torch.tensor([[0, 1, 1]])}
    inputs = SimpleNamespace(input_ids=batch["input_ids"], **{learner._BATCH: batch})
    assert not train._build_model_batch(model, inputs)["media_token_validity_mask"].any()
