"""On healthy input nothing changes, bit for bit."""

import inspect
import threading

import pytest
import torch

from nemo_automodel_patch.tools.doctor import toy
from tests.support.device_reads import DeviceReads
from tests.support.omni import (
    IMAGE,
    OPEN,
    SOUND,
    WORD,
    assert_same_bits,
    embeddings,
    framed,
    logits_and_gradients,
    noise,
    padded,
    rows,
    sound_as_in_vllm,
    stock,
    tiles,
)

pytestmark = pytest.mark.each_release

NONE = dict.fromkeys(["pixel_values", "imgs_sizes", "image_flags", "pixel_values_videos", "sound_features"])
HEALTHY = {
    "100 slots, 100 features": {"input_ids": rows(framed(100)), **padded((320, 320))},
    "mixed sizes over rows": {
        "input_ids": rows(framed(4, 6), [WORD], framed(16)),
        **padded((64, 64), (96, 64), (64, 256)),
    },
    "sizes as a list": {"input_ids": rows(framed(2)), **padded((32, 64)), "imgs_sizes": [(32, 64)]},
    "sizes override flags": {"input_ids": rows(framed(2)), **padded((32, 64)), "image_flags": torch.zeros(1, 1)},
    "no frames at all": {"input_ids": rows([WORD, *[IMAGE] * 4, WORD, IMAGE]), **padded((64, 64), (32, 32))},
    "only the closing token cut": {"input_ids": rows(framed(4)[:-2]), **padded((64, 64))},
    "tiles": {"input_ids": rows(framed(12, 4)), **tiles(1, 1, 1, 1)},
    "counted tiles": {"input_ids": rows(framed(12, 4)), **tiles(1, 1, 1, 1), "num_tokens": [12, 4]},
    "tiles with padding": {"input_ids": rows(framed(8), framed(4)), **tiles(1, 0, 1, 1, 0)},
    "only a padding tile": {"input_ids": rows([WORD] * 4), **tiles(0)},
    "every media argument None": {"input_ids": rows([WORD] * 4), **NONE},
    "a literal <image> in text": {"input_ids": rows([WORD, IMAGE, WORD, SOUND]), **NONE},
    "video": {"input_ids": rows(framed(6, 6)), "pixel_values_videos": noise(4, 3, 64, 96)},
    "video of odd length": {"input_ids": rows(framed(2, 2)), "pixel_values_videos": noise(3, 3, 32, 64)},
    "sound": {"input_ids": rows(framed(6, 6, token=SOUND)), "sound_features": noise(2, 41, 16).float()},
    "an image and sound": {
        "input_ids": rows(framed(4) + framed(5, token=SOUND)),
        **padded((64, 64)),
        "sound_features": noise(1, 40, 16),
        "sound_attention_mask": torch.ones(1, 40, dtype=torch.long),
    },
}


@pytest.mark.parametrize("case", HEALTHY)
def test_logits_and_gradients_are_stocks(omni, case):
    with stock(), sound_as_in_vllm(omni):
        expected = logits_and_gradients(omni, **HEALTHY[case])
    assert_same_bits(logits_and_gradients(omni, **HEALTHY[case]), expected)


@pytest.mark.cuda
def test_on_a_gpu_the_logits_are_stocks():
    model = toy.build().cuda()
    inputs = {name: value.cuda() for name, value in HEALTHY["mixed sizes over rows"].items()}
    with stock():
        expected = model(**inputs).logits
    assert torch.equal(model(**inputs).logits, expected)


def forms_of_two_images():
    ids, batch = rows(framed(4, 4)), padded((64, 64), (64, 64))
    pixels = batch["pixel_values"]
    return {
        "pixels alone": {"input_ids": ids, "pixel_values": pixels},
        "a list": {"input_ids": ids, "pixel_values": list(pixels)},
        "a list of batches": {"input_ids": ids, "pixel_values": [pixels], "image_flags": torch.ones(1, 1)},
        "a list with sizes": {"input_ids": ids, **batch, "pixel_values": list(pixels)},
        "flat ids": {"input_ids": ids[0], **batch, "qkv_format": "thd", "cu_seqlens": torch.tensor([0, 8, 15])},
        "a processor's extras": {"input_ids": ids, **batch, "num_patches": [1, 1], "num_tokens": torch.tensor([4, 4])},
    }


@pytest.mark.parametrize("form", forms_of_two_images())
def test_every_input_form_gives_what_stock_gives_for_padded_pixels(omni, form):
    with stock():
        expected, _ = embeddings(omni, input_ids=rows(framed(4, 4)), **padded((64, 64), (64, 64)))
    found, passed_on = embeddings(omni, **forms_of_two_images()[form])
    assert torch.equal(found.view_as(expected), expected)
    assert not passed_on.keys() & {"num_patches", "num_tokens", "pixel_values"}


def test_a_list_of_mixed_sizes_skips_its_padding_entry(omni):
    batch = padded((64, 64), (32, 96))
    first, second = batch["pixel_values"][0, :, :, :64], batch["pixel_values"][1, :, :32]
    with stock():
        expected, _ = embeddings(omni, input_ids=rows(framed(4, 3)), **batch)
    found, _ = embeddings(omni, [first, noise(3, 32, 32), second], rows(framed(4, 3)), image_flags=[1, 0, 1])
    assert torch.equal(found, expected)


def test_two_videos_in_a_list_do_not_share_a_tubelet(omni):
    videos = [noise(3, 3, 32, 64), noise(1, 3, 64, 64, seed=1)]
    found, _ = embeddings(omni, input_ids=rows(framed(2, 2), framed(4)), pixel_values_videos=videos)
    for row, (video, ids) in enumerate(zip(videos, [framed(2, 2), framed(4)], strict=True)):
        with stock():
            expected, _ = embeddings(omni, input_ids=rows(ids), pixel_values_videos=video)
        assert torch.equal(found[row, : len(ids)], expected[0])


@pytest.mark.parametrize(("text", "masked"), [([IMAGE], False), ([OPEN, IMAGE], True), ([OPEN, IMAGE, IMAGE], True)])
def test_a_placeholder_that_is_no_slot_is_embedded_as_text(omni, text, masked):
    prompt, batch = framed(4), padded((64, 64))
    ids = rows(prompt + text)
    mask = {"media_token_validity_mask": torch.arange(ids.shape[1])[None] < len(prompt)} if masked else {}
    found, passed_on = embeddings(omni, input_ids=ids, **batch, **mask)
    with stock():
        expected = [embeddings(omni, input_ids=rows(prompt), **batch)[0], embeddings(omni, input_ids=rows(text))[0]]
        with pytest.raises(RuntimeError):
            omni(input_ids=ids, **batch)
    assert torch.equal(found, torch.cat(expected, dim=1))
    assert "media_token_validity_mask" not in passed_on


@pytest.mark.parametrize("first_run", [2, 3], ids=["vLLM's count", "HF's count"])
def test_padding_frames_stay_out_of_the_next_clips_slots(omni, first_run):
    pytest.importorskip("librosa", reason="the feature extractor needs librosa")
    from transformers import ParakeetFeatureExtractor

    waves = [noise(samples, seed=samples).float().numpy() for samples in (16 * 160, 45 * 160)]
    mel = ParakeetFeatureExtractor(feature_size=16)(waves, sampling_rate=16000, return_tensors="pt")
    ids = rows(framed(first_run, 6, token=SOUND))
    inputs = {"input_ids": ids, "sound_features": mel.input_features, "sound_attention_mask": mel.attention_mask}
    omni.eval()
    try:
        clips = omni.extract_sound_feature(mel.input_features.bfloat16(), mel.attention_mask)
        found, _ = embeddings(omni, **inputs)
        with stock():
            wrong, _ = embeddings(omni, **inputs)
    finally:
        omni.train()
    expected = torch.cat([clips[0, :first_run], clips[1]])
    assert torch.equal(found[ids == SOUND], expected)
    assert not torch.equal(wrong[ids == SOUND], expected)


def test_ready_embeddings_pass_through(omni):
    ready = noise(1, 3, toy.WIDTH)
    found, passed_on = embeddings(omni, inputs_embeds=ready, media_token_validity_mask=torch.ones(1, 3))
    assert found is ready
    assert "media_token_validity_mask" not in passed_on


def test_ready_embeddings_hold_their_media_already(omni, warnings):
    ids = rows(framed(4) + framed(5, token=SOUND))
    ready = noise(*ids.shape, toy.WIDTH)
    for media in ({}, padded((64, 64))):
        assert embeddings(omni, input_ids=ids, inputs_embeds=ready, **media)[0] is ready
    assert not warnings()
    assert embeddings(omni, inputs_embeds=ready, **padded((64, 64)))[0] is ready
    assert "cannot be checked" in warnings()


def test_the_signature_and_the_state_dict_are_stocks(omni):
    with stock():
        signature, keys = inspect.signature(type(omni).forward), list(toy.build(layers="*-E", sound=True).state_dict())
    assert inspect.signature(type(omni).forward) == signature
    assert list(omni.state_dict()) == keys


def test_the_language_model_alone_is_untouched(omni):
    ids = rows(framed(4))
    with stock():
        expected = omni.language_model(ids).logits
    assert torch.equal(omni.language_model(ids).logits, expected)


def test_the_device_is_read_once(omni):
    inputs = {"input_ids": rows(framed(4, 4, 4)), **padded(*[(64, 64)] * 3)}
    with stock(), DeviceReads() as theirs:
        embeddings(omni, **inputs)
    inputs |= {"media_token_validity_mask": inputs["input_ids"] > 0, "cu_seqlens": torch.tensor([0, 8, 22])}
    with DeviceReads() as ours:
        embeddings(omni, **inputs)
    assert len(theirs.calls) == 2 * 3 + 2
    assert len(ours.calls) == 1


def test_no_hook_outlives_a_forward_that_fails(omni):
    with pytest.raises(IndexError):
        omni(input_ids=rows([*framed(4), 10**6]), **padded((64, 64)))
    assert not omni.get_input_embeddings()._forward_hooks


def test_threads_that_share_a_model_keep_their_own_images(omni):
    batches = [{"input_ids": rows(framed(4)), "pixel_values": noise(1, 3, 64, 64, seed=seed)} for seed in (1, 2)]
    expected = [omni(**batch).logits for batch in batches]
    found, both_inside = {}, threading.Barrier(2, timeout=60)

    def meet(module, args):
        both_inside.wait()

    threads = [threading.Thread(target=lambda i=i: found.update({i: omni(**batches[i]).logits})) for i in (0, 1)]
    with omni.get_input_embeddings().register_forward_pre_hook(meet):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert all(torch.equal(found[i], expected[i]) for i in (0, 1))
