"""Video among images, and sounds of several clips, in `forward`. Each item must get the bits that it gets alone."""

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.media.pixels import padded as on_canvas
from nemo_automodel_patch.rollout import Record, SoundSettings, VideoSettings, reproduce
from tests.support.device_reads import DeviceReads
from tests.support.media_files import decoded, waveform
from tests.support.omni import IMAGE, SOUND, embeddings, framed, noise, padded, rows, sound_as_in_vllm, stock

pytestmark = pytest.mark.automodel

# Each item's frames. The first image has as many features as the first video's tubelets, and that video is odd.
ITEMS = [
    noise(1, 3, 64, 64),
    noise(3, 3, 64, 64, seed=1),
    noise(1, 3, 96, 32),
    noise(4, 3, 32, 64),
    noise(5, 3, 64, 64),
]


def runs_of(item):
    return [item[0, 0].numel() // 32**2] * -(-len(item) // 2)


def alone_on_stock(omni, item):
    ids = rows(framed(*runs_of(item)))
    media = {"pixel_values_videos": item}
    if len(item) == 1:
        media = {"pixel_values": item, "imgs_sizes": torch.tensor([item.shape[2:]])}
    with stock():
        return embeddings(omni, input_ids=ids, **media)[0][ids == IMAGE]


def as_nemo_rl_sends(items):
    frames = [frame for item in items for frame in item]
    sizes = torch.tensor([frame.shape[1:] for frame in frames], dtype=torch.int32)
    lengths = torch.tensor(list(map(len, items)), dtype=torch.int32)
    return {"pixel_values": on_canvas(frames).bfloat16(), "imgs_sizes": sizes, "num_frames": lengths}


def as_lists(items):
    return {"pixel_values": list(items), "num_frames": list(map(len, items))}


def ids_of(*grouped):
    return rows(*(framed(*(run for item in row for run in runs_of(item))) for row in grouped))


@pytest.mark.each_release
@pytest.mark.parametrize("form", [as_nemo_rl_sends, as_lists])
@pytest.mark.parametrize("order", [[[0, 1, 2], [3, 4]], [[4, 1], [], [3, 0, 2]], [[1]]], ids=str)
def test_images_and_videos_share_a_batch_and_a_row_in_any_order(omni, form, order):
    grouped = [[ITEMS[index] for index in row] for row in order]
    items, ids = [item for row in grouped for item in row], ids_of(*grouped)
    found, passed_on = embeddings(omni, input_ids=ids, **form(items))
    expected = torch.cat([alone_on_stock(omni, item) for item in items])
    assert torch.equal(found[ids == IMAGE], expected) and "num_frames" not in passed_on
    with stock():  # it takes each frame for an image, and cuts what is left over
        assert not torch.equal(embeddings(omni, input_ids=ids, **as_nemo_rl_sends(items))[0][ids == IMAGE], expected)


def test_the_two_arguments_are_interleaved_as_their_runs_allow(omni):
    image, video, other = ITEMS[2], ITEMS[1], ITEMS[3]
    ids = ids_of([video, image], [other])
    media = {"pixel_values": image, "imgs_sizes": [(96, 32)], "pixel_values_videos": [video, other]}
    expected = torch.cat([alone_on_stock(omni, item) for item in (video, image, other)])
    assert torch.equal(embeddings(omni, input_ids=ids, **media)[0][ids == IMAGE], expected)


def test_even_videos_in_one_tensor_keep_stocks_bits(omni):
    inputs = {
        "input_ids": ids_of([ITEMS[3]], [ITEMS[3][:2]]),
        "pixel_values_videos": torch.cat([ITEMS[3], ITEMS[3][:2]]),
    }
    with stock():
        expected, _ = embeddings(omni, **inputs)
    assert torch.equal(embeddings(omni, **inputs)[0], expected)


def test_the_feature_cache_knows_images_among_frames(omni, monkeypatch):
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB", "1")
    omni.vision_model.requires_grad_(False)
    try:
        for image in (noise(1, 3, 64, 64, seed=5), noise(1, 3, 64, 64, seed=6)):  # the first frame stays the same
            ids = ids_of([ITEMS[1], image])
            found, _ = embeddings(omni, input_ids=ids, **as_nemo_rl_sends([ITEMS[1], image]))
            assert torch.equal(found[ids == IMAGE][-4:], alone_on_stock(omni, image))
    finally:
        omni.vision_model.requires_grad_(True)


SOUND_SETTINGS, VIDEO_SETTINGS = SoundSettings(mel_bins=16), VideoSettings(target_patches=24)
LONG_AND_SHORT = [waveform(45 * 16000), waveform(30 * 16000, seed=1), waveform(8000, seed=2)]
LENGTHS = [375 + 188, 375, 7]  # a full clip, and then 1,500 mel frames, by 8


def test_a_sound_is_its_clips_in_one_run_without_their_padding(omni):
    made = reproduce(LONG_AND_SHORT, LENGTHS, SOUND_SETTINGS)
    media = {"sound_features": made.sound_features, "sound_attention_mask": made.sound_attention_mask}
    ids = rows(framed(*LENGTHS[:2], token=SOUND), framed(LENGTHS[2], token=SOUND))
    found, _ = embeddings(omni, input_ids=ids, **media, image_record=made.record.to_tensor())
    with stock(), sound_as_in_vllm(omni):
        clips = omni.extract_sound_feature(made.sound_features.bfloat16(), made.sound_attention_mask)
        wrong, _ = embeddings(omni, input_ids=ids, **media)
    expected = torch.cat([clip[:length] for clip, length in zip(clips, [375, 188, 375, 7], strict=True)])
    assert torch.equal(found[ids == SOUND], expected)
    assert not torch.equal(wrong[ids == SOUND], expected)


@pytest.fixture(scope="module")
def recorded():
    """An image, two videos of one size, of which one is a lone frame, and two sounds of one length."""
    from PIL import Image

    from nemo_automodel_patch.rollout import ImageSettings

    image = reproduce([Image.new("RGB", (64, 64), "red")], [4], ImageSettings(min_num_patches=16))
    videos = reproduce([decoded(1), decoded(2, seed=1)], [6, 6], VIDEO_SETTINGS)
    sounds = reproduce([waveform(8000), waveform(8000, seed=1)], [7, 7], SOUND_SETTINGS)
    first, second = videos.pixel_values_videos
    return {
        "input_ids": rows(framed(6, 4, 6) + framed(7, 7, token=SOUND)),
        **as_nemo_rl_sends([first, image.pixel_values, second]),
        "sound_features": sounds.sound_features,
        "sound_attention_mask": sounds.sound_attention_mask,
        "image_record": (image.record + videos.record + sounds.record).to_tensor(),
    }


def test_all_three_are_checked_and_held_to_their_seals_with_one_read(omni, recorded):
    with DeviceReads(only="nemo_automodel_patch") as reads:
        embeddings(omni, **recorded | {"sound_features": recorded["sound_features"].bfloat16()})
    assert len(reads.calls) == 1


def nudged(tensor, *place):
    tensor = tensor.clone()
    tensor[place] += 0.05
    return tensor


TAMPERED = {
    "one value of a frame": ("other-frames", "pixel_values", lambda pixels: nudged(pixels, 4, 0, 3, 3)),
    "a video's frames reversed": ("other-frames", "pixel_values", lambda pixels: pixels[[0, 1, 2, 4, 3]]),
    "the videos swapped": ("reordered", "pixel_values", lambda pixels: pixels[[3, 4, 2, 0, 1]]),
    "one mel value": ("other-sound", "sound_features", lambda features: nudged(features, 1, 9, 2)),
    "the sounds swapped": ("reordered", "sound_features", lambda features: features.flip(0)),
    "the record cut short": ("malformed", "image_record", lambda record: record[:2]),
}


@pytest.mark.parametrize("case", TAMPERED)
def test_what_breaks_a_seal_is_refused(omni, recorded, case):
    code, name, change = TAMPERED[case]
    with pytest.raises(AlignmentError) as raised:
        omni(**recorded | {name: change(recorded[name])})
    assert raised.value.code == code
    embeddings(omni, **recorded | {name: change(recorded[name]), "image_record": None})  # the counts alone pass


def test_a_record_of_images_alone_says_nothing_of_the_rest(omni, recorded):
    images = Record(Record.from_tensor(recorded["image_record"]).images)
    found, _ = embeddings(omni, **recorded | {"image_record": images.to_tensor()})
    assert torch.equal(found, embeddings(omni, **recorded)[0])


def test_a_recorded_sound_that_is_missing_is_refused(omni, recorded):
    with pytest.raises(AlignmentError, match="describes 2 sounds, but there are no `sound_features`"):
        omni(**recorded | {"input_ids": rows(framed(6, 4, 6)), "sound_features": None, "sound_attention_mask": None})


def test_a_record_says_what_was_forgotten(omni, recorded):
    with pytest.raises(AlignmentError, match="describes 2 videos, but neither `num_frames`"):
        omni(**recorded | {"num_frames": None})
    with pytest.raises(AlignmentError, match="The generator saw 0 images, but the learner has 1"):
        omni(**recorded | {"image_record": recorded["image_record"][1:]})


def test_images_with_num_frames_of_ones_keep_stocks_bits(omni):
    inputs = {
        "input_ids": rows(framed(4, 2)),
        **padded((64, 64), (32, 64)),
        "num_frames": torch.ones(2, dtype=torch.long),
    }
    with stock():
        expected, _ = embeddings(omni, **inputs)
    assert torch.equal(embeddings(omni, **inputs)[0], expected)


def test_a_parakeet_whose_scaling_is_out_of_reach_is_refused(omni, monkeypatch):
    monkeypatch.delattr(omni.sound_encoder, "input_scale")
    with pytest.raises(UnsupportedUpstreamError, match="no `input_scale`"):
        omni(input_ids=rows(framed(5, token=SOUND)), sound_features=noise(1, 40, 16))
