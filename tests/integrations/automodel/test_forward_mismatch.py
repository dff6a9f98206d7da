"""Every mismatch raises before an encoder runs. Each case also records what stock does with it."""

import pytest
import torch

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.errors import Misfit, UnsupportedUpstreamError
from nemo_automodel_patch.tools.doctor import toy
from tests.support.omni import CLOSE, IMAGE, OPEN, SOUND, WORD, framed, noise, padded, rows, stock, tiles

pytestmark = pytest.mark.each_release

SILENT, OBSCURE = "returns logits", "raises an error that names no cause"
SMALL, LARGE = (320, 320), (640, 640)
READY = {"inputs_embeds": noise(1, 6, toy.WIDTH)}
TWICE = [OPEN, OPEN, *[IMAGE] * 4, CLOSE, *[IMAGE] * 3, CLOSE]


def sized(*sizes):
    return {"pixel_values": noise(1, 3, 64, 64), "imgs_sizes": torch.tensor(sizes)}


def video(frames):
    return {"pixel_values_videos": noise(frames, 3, 64, 64)}


def frames(*lengths):
    return padded(*[(64, 64)] * sum(lengths)) | {"num_frames": torch.tensor(lengths)}


def clips(*frames):
    mask = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
    return {"sound_features": noise(*mask.shape, 16), "sound_attention_mask": mask.long()}


# name: (ids, media, what stock does, the cause's code). None: stock differs from release to release.
CASES = {
    "excess": ([framed(100)], padded(LARGE), SILENT, "resized"),
    "too few": ([framed(400)], padded(SMALL), OBSCURE, "resized"),
    "two images in excess": ([framed(100, 100)], padded(LARGE, LARGE), SILENT, "resized"),
    "swapped in a row": ([framed(4, 16)], padded((128, 128), (64, 64)), SILENT, "reordered"),
    "swapped across rows": ([framed(4), framed(16)], padded((128, 128), (64, 64)), SILENT, "reordered"),
    "broadcast": ([framed(5)], padded((32, 32)), SILENT, "resized"),
    "one image, two runs": ([framed(2, 2)], padded((64, 64)), SILENT, "media-missing"),
    "two unlike images, one run": ([framed(6)], padded((64, 64), (32, 64)), SILENT, "placeholders-missing"),
    "transposed twins, one run": ([framed(4)], padded((64, 32), (32, 64)), SILENT, "placeholders-missing"),
    "pixels and no slots": ([[WORD] * 4], padded((64, 64)), SILENT, "placeholders-missing"),
    "slots and no pixels": ([framed(4)], {}, SILENT, "media-missing"),
    "slots and empty pixels": ([framed(4)], {"pixel_values": noise(0, 3, 64, 64)}, None, "media-missing"),
    "more pixels than sizes": (
        [framed(4)],
        sized((64, 64)) | {"pixel_values": noise(2, 3, 64, 64)},
        SILENT,
        "malformed",
    ),
    "more sizes than pixels": ([framed(4, 4)], sized((64, 64), (64, 64)), OBSCURE, "malformed"),
    "size beyond the pixels": ([framed(8)], sized((64, 128)), OBSCURE, "malformed"),
    "size of zero": ([framed(4)], sized((0, 64)), OBSCURE, "malformed"),
    "negative size": ([framed(1)], sized((-32, -32)), OBSCURE, "malformed"),
    "size off the patch grid": ([framed(1)], sized((40, 32)), OBSCURE, "malformed"),
    "odd number of patches": ([framed(2)], sized((48, 64)), OBSCURE, "malformed"),
    "fractional size": ([framed(1)], sized((32.5, 32.0)), SILENT, "malformed"),
    "flat sizes": ([framed(4)], sized(64, 64), OBSCURE, "malformed"),
    "a tile in excess": ([framed(8)], tiles(1, 1, 1), SILENT, "placeholders-missing"),
    "a run ends inside a tile": ([framed(6)], tiles(1, 1), SILENT, "tiling"),
    "a tile too few": ([framed(12)], tiles(1, 1, 0), OBSCURE, "tiling"),
    "tiles grouped otherwise": ([framed(8, 4)], tiles(1, 1, 1) | {"num_patches": [1, 2]}, SILENT, "reordered"),
    "tile counts that do not add up": ([framed(8)], tiles(1, 1) | {"num_patches": [3]}, SILENT, "tiling"),
    "two counted images, one run": (
        [framed(8)],
        padded((64, 64), (64, 64)) | {"num_tokens": [4, 4]},
        SILENT,
        "miscounted",
    ),
    "a count of another image": (
        [framed(4)],
        padded((64, 64)) | {"num_tokens": torch.tensor([9])},
        SILENT,
        "miscounted",
    ),
    "unlike tiles, said to be one image": (
        [framed(6)],
        padded((64, 64), (32, 64)) | {"num_patches": [2]},
        SILENT,
        "tiling",
    ),
    "ready embeddings, and pixels in excess": ([framed(2)], padded((64, 64)) | READY, SILENT, "resized"),
    "ready embeddings, and a clip in excess": ([framed(2, token=SOUND)], clips(40) | READY, SILENT, "sound"),
    "fewer flags than tiles": ([framed(8)], tiles(1, 1) | {"image_flags": torch.ones(3, 1)}, OBSCURE, "malformed"),
    "pixels alone in excess": ([framed(2)], {"pixel_values": noise(1, 3, 64, 64)}, SILENT, "resized"),
    "a list in excess": ([framed(2)], {"pixel_values": [noise(3, 64, 64)]}, SILENT, "resized"),
    "cut on the right": ([framed(4, 16)[:-9]], padded((64, 64), (128, 128)), SILENT, "truncated"),
    "cut on the left": ([framed(16, 4)[9:]], padded((128, 128), (64, 64)), SILENT, "truncated"),
    "cut between tiles": ([framed(8)[:-6]], tiles(1, 1), SILENT, "truncated"),
    "cut on both sides": ([[IMAGE] * 9], padded((128, 128)), SILENT, "truncated"),
    "not expanded": ([[WORD, IMAGE, WORD]], padded((64, 64)), SILENT, "not-expanded"),
    "expanded twice": ([TWICE], padded((64, 64)), OBSCURE, "expanded-twice"),
    "a run across rows": ([[OPEN, IMAGE, IMAGE], [IMAGE, IMAGE, CLOSE]], padded((64, 64)), SILENT, "truncated"),
    "a run across documents": (
        [framed(4)],
        padded((64, 64)) | {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3]])},
        SILENT,
        "truncated",
    ),
    "a mask of another shape": (
        [framed(4)],
        padded((64, 64)) | {"media_token_validity_mask": torch.ones(1, 3, dtype=torch.bool)},
        SILENT,
        "malformed",
    ),
    "unequal tubelets": ([framed(3, 5)], video(4), SILENT, "video"),
    "two tubelets, one run": ([framed(8)], video(4), SILENT, "video"),
    "a tubelet too few": ([framed(4, 4)], video(2), OBSCURE, "video"),
    "an image like a tubelet": ([framed(4, 4)], video(2) | padded((64, 64)), OBSCURE, "ambiguous-order"),
    "an image and a video for other runs": ([framed(4, 3)], video(2) | padded((32, 64)), OBSCURE, "resized"),
    "an odd video joined to the next": ([framed(4, 4), framed(4, 4)], video(7), SILENT, "joined-videos"),
    "a video across rows": ([framed(4, 4), framed(4)], frames(2, 4), SILENT, "joined-videos"),
    "frames that do not add up": ([framed(4, 4)], frames(4) | {"num_frames": [3]}, SILENT, "malformed"),
    "a run for each frame": ([framed(4, 4)], frames(2), SILENT, "video"),
    "a video of two sizes": ([framed(4)], padded((64, 64), (32, 64)) | {"num_frames": [2]}, SILENT, "joined-videos"),
    "video twice": ([framed(4, 4)], frames(2) | video(2), OBSCURE, "malformed"),
    "a long sound, uncut": ([framed(376, token=SOUND)], clips(3008), SILENT, "uncut-sound"),
    "a clip too few": ([framed(380, token=SOUND)], clips(3000), OBSCURE, "sound"),
    "a clip in excess": ([framed(3, token=SOUND)], clips(40), SILENT, "sound"),
    "a run into the padding": ([framed(5, 5, token=SOUND)], clips(16, 40), SILENT, "sound"),
    "one over, where HF counts no more": ([framed(4, 5, token=SOUND)], clips(17, 40), SILENT, "sound"),
    "swapped clips": ([framed(5, 2, token=SOUND)], clips(16, 40), SILENT, "reordered"),
    "a clip and no slots": ([[WORD] * 4], clips(40), SILENT, "placeholders-missing"),
    "sound slots and no clip": ([framed(5, token=SOUND)], {}, SILENT, "media-missing"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_raises_before_any_encoder_runs(omni, case):
    ids, media, _, code = CASES[case]
    ran = []
    with (
        omni.vision_model.register_forward_pre_hook(lambda *_: ran.append("tower")),
        omni.sound_encoder.register_forward_pre_hook(lambda *_: ran.append("sound")),
        pytest.raises(AlignmentError) as raised,
    ):
        omni(input_ids=rows(*ids), **media)
    assert raised.value.code == code
    assert not ran


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case[2]])
def test_stock_gets_it_wrong(omni, case):
    ids, media, behaviour, _ = CASES[case]
    with stock():
        if behaviour == SILENT:
            assert omni(input_ids=rows(*ids), **media).logits.isfinite().all()
        else:
            with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)) as raised:
                omni(input_ids=rows(*ids), **media)
            assert "placeholder" not in str(raised.value)
    omni.train()  # stock leaves the tower in eval mode when it raises


def test_the_error_names_both_images(omni):
    with pytest.raises(AlignmentError) as raised:
        omni(input_ids=rows(framed(100, 100)), **padded(LARGE, LARGE))
    assert raised.value.misfits == (
        Misfit(item=0, row=0, positions=(2, 101), placeholders=100, features=400, size=LARGE),
        Misfit(item=1, row=0, positions=(105, 204), placeholders=100, features=400, size=LARGE),
    )
    assert str(raised.value).splitlines()[:3] == [
        "2 of 2 images do not fit their placeholders.",
        "  row 0, image 0: 100 placeholders at 2..101, but 640x640 pixels give 400 features",
        "  row 0, image 1: 100 placeholders at 105..204, but 640x640 pixels give 400 features",
    ]


def test_sound_for_a_model_without_an_encoder():
    with pytest.raises(AlignmentError) as raised:
        toy.build()(input_ids=rows(framed(5, token=SOUND)), **clips(40))
    assert raised.value.code == "no-sound-encoder"


def test_an_encoder_that_defies_the_prediction_is_refused(omni, monkeypatch):
    monkeypatch.setattr(omni, "extract_feature_dynamic", lambda *_: noise(1, 5, toy.WIDTH), raising=False)
    with pytest.raises(UnsupportedUpstreamError, match=r"returned \[1, 5, 32\].* gives 4 features"):
        omni(input_ids=rows(framed(4)), **padded((64, 64)))
