"""Logits and gradients against transformers' own model, on checkpoints that it wrote."""

import functools
import json

import pytest
import torch
from einops import rearrange

from tests.support import reference
from tests.support.composite import assert_same_gradients, gradients, load, padded, pictures, prompt, slots
from tests.support.reference import FIRST_WORD, SOUND, SOUND_END, SOUND_START

pytestmark = pytest.mark.each_release


def image_case():
    # Tall, wide, equal neighbours, the position table's own size, and beyond it.
    rows = [pictures((96, 32), (64, 160), (64, 160)), pictures((128, 128), (32, 192))]
    images = [image for row in rows for image in row]
    ids = torch.stack([prompt(slots(row), 75) for row in rows])
    patches = torch.cat([rearrange(image, "c (h y) (w x) -> (h w) (c y x)", y=16, x=16) for image in images])
    return ids, padded(images), {"pixel_values": patches, "image_grid_hw": padded(images)["imgs_sizes"] // 16}


def video_case():
    video = {"pixel_values_videos": torch.randn(5, 3, 64, 96)}  # the last tubelet is half filled
    return prompt([6, 6, 6], 40)[None], video, video


def sound_case():
    mel, mask = torch.randn(2, 61, 16), torch.arange(61) < torch.tensor([[60], [33]])
    ids = prompt([8, 5], 30, (SOUND_START, SOUND, SOUND_END))[None]
    ours = {"sound_features": mel, "sound_attention_mask": mask}
    return ids, ours, {"input_features": mel, "input_features_mask": mask}


def text_case():
    return torch.stack([prompt([], 131), prompt([], 131)]), {}, {}


CASES = {
    "super": {"images": image_case, "video": video_case, "text": text_case},
    "nano": {"images": image_case, "video": video_case, "sound": sound_case},
}


@functools.cache
def expectations(kind):
    """Our arguments for each case, and transformers' results."""
    torch.manual_seed(0)
    ours, theirs = {}, {}
    for name, make in CASES[kind].items():
        ids, our_media, their_media = make()
        text = {"input_ids": ids, "labels": ids.where(ids >= FIRST_WORD, -100)}
        ours[name], theirs[name] = text | our_media, text | their_media
    return ours, reference.reference_results(reference.toy_checkpoint(kind), theirs)


def with_saved_names(tensors):
    from nemo_automodel_patch.checkpoint import refit_stream

    return dict(refit_stream(tensors, like=["vision_final_layernorm.weight", "vision_final_layernorm.bias"]))


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind in CASES for case in CASES[kind]])
def test_logits_loss_and_gradients(kind, case):
    arguments, expected = (each[case] for each in expectations(kind))
    model = load(kind).train()  # the reference is in evaluation mode, as a generator is
    output = model(**arguments)
    torch.testing.assert_close(output.logits, expected["logits"], atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, expected["loss"], atol=1e-5, rtol=0)

    zeros = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    ours = with_saved_names(zeros | gradients(model, output.loss))
    theirs = {key[5:]: value for key, value in expected.items() if key.startswith("grad.") and "layer_scale" not in key}
    assert_same_gradients(ours, theirs)
    reached = {name.split(".")[0] for name, gradient in ours.items() if gradient.any()}
    assert reached >= {"text": set(), "sound": {"sound_encoder", "sound_projection"}}.get(
        case, {"vision_model", "mlp1"}
    )


def test_sound_runs_with_bfloat16_weights_and_float32_buffers_as_under_fsdp():
    ids, sound, _ = sound_case()
    model = load("nano")
    expected = model(input_ids=ids, **sound).logits
    for parameter in (*model.sound_encoder.parameters(), *model.sound_projection.parameters()):
        parameter.data = parameter.data.bfloat16()
    assert (model(input_ids=ids, **sound).logits - expected).abs().median() < 0.03


@pytest.mark.parametrize("kind", CASES)
def test_transformers_loads_what_we_save(kind, tmp_path):
    model = load(kind)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "saved")

    ids, ours, theirs = (sound_case if kind == "nano" else image_case)()
    expected = reference.reference_results(tmp_path / "saved", {"case": {"input_ids": ids} | theirs})["case"]
    logits = model(input_ids=ids, **ours).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-4, rtol=0)
    assert torch.equal(type(model).from_pretrained(tmp_path / "saved")(input_ids=ids, **ours).logits, logits)
    saved, original = (folder / "config.json" for folder in (tmp_path / "saved", reference.toy_checkpoint(kind)))
    assert json.loads(saved.read_text()).keys() == json.loads(original.read_text()).keys()


@pytest.mark.parametrize("kind", CASES)
def test_released_dimensions_give_the_names_and_shapes_that_transformers_saves(kind):
    from accelerate import init_empty_weights

    from nemo_automodel_patch import NemotronHOmniForCausalLM
    from nemo_automodel_patch.model.config import NemotronHOmniConfig

    with init_empty_weights():
        model = NemotronHOmniForCausalLM(NemotronHOmniConfig(**reference.RELEASED[kind]))
    assert all(parameter.is_meta for parameter in model.parameters())
    ours = {name: list(tensor.shape) for name, tensor in with_saved_names(model.state_dict()).items()}
    assert any(".mtp." in name for name in ours) == (kind == "super")

    # transformers has no MTP head. It adds layer scales of 1, and the indices of a summary that nothing uses.
    theirs = reference.released_shapes()[kind]
    theirs = {name: shape for name, shape in theirs.items() if "layer_scale" not in name and "summary_idxs" not in name}
    assert {name: shape for name, shape in ours.items() if ".mtp." not in name} == theirs
