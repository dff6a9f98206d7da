"""The pixels and pictures that Prime-RL's trainer gets, and the guard in front of its model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nemo_automodel_patch import AlignmentError, rollout, status
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.prime_rl import NemotronHOmniAdapter, stamps
from tests.support import prime_stand_in
from tests.support.omni import framed, stock
from tests.support.prime_stand_in import AUGUST, OBSERVED, PROCESSOR, OwnAdapter, QwenAdapter, refs
from tests.support.vllm_images import data_url, encoded, logo, phone_photo, photo, url

ROTATED, LOGO = data_url(phone_photo(), "jpeg"), data_url(logo())
KEYED = data_url(encoded(Image.new("RGB", (64, 64)), transparency=(0, 0, 0)))
OMNI = SimpleNamespace(config=SimpleNamespace(model_type="nemotron_h_omni"), model=torch.nn.Module())
QWEN = SimpleNamespace(config=SimpleNamespace(model_type="qwen3_5"))


@pytest.fixture
def materialize(august):
    def run(urls, lengths, adapter=None, settings=OBSERVED):
        adapter = adapter or august("multimodal").get_multimodal_adapter("nemotron_h_omni")
        return august("trainer.multimodal").materialize_mm_refs(refs(urls, lengths, settings), PROCESSOR, adapter)

    return run


@given(st.binary(max_size=40), st.sampled_from(["png", "jpeg;name=a.jpg"]), st.booleans(), st.integers(1, 2**20))
def test_a_stamp_gives_back_the_last_settings_and_leaves_the_file(content, kind, color_key, context):
    plain, settings = data_url(content, kind), replace(OBSERVED, color_key=color_key, max_model_len=context)
    stamped = stamps.stamped(stamps.stamped(plain, OBSERVED), settings)
    assert stamps.settings_of(stamped) == settings and stamps.settings_of(plain) is None
    assert stamped.partition(",")[2] == plain.partition(",")[2] and stamps.stamped(stamped, None) == plain


def test_the_registry_gets_an_adapter(august, materialize):
    made = materialize([url(480, 640), url(480, 640, 1)], [300, 300])
    assert made.kwargs["pixel_values"].shape == (2, 3, 480, 640)
    described = [made.kwargs[name].tolist() for name in ("imgs_sizes", "num_tokens", "num_patches")]
    assert described == [[[480, 640]] * 2, [300, 300], [1, 1]]
    assert made.forward_policy.requires_mm_token_type_ids and made.forward_policy.defer_context_parallelism
    with stock(), pytest.raises(KeyError):
        august("multimodal").get_multimodal_adapter("nemotron_h_omni")


def test_prime_rls_own_adapter_stays(tmp_path):
    own = {"multimodal/registry.py": "_BY_MODEL_TYPE = {'nemotron_h_omni': 'own'}\nget_multimodal_adapter = None"}
    with prime_stand_in.installed(tmp_path, AUGUST | own) as module:
        assert module("multimodal.registry")._BY_MODEL_TYPE == {"nemotron_h_omni": "own"}
        assert status()["prime-rl-adapter"].state == "not needed"


def test_what_its_own_adapter_gets_right_stays_bit_for_bit(materialize):
    request = [url(400, 900, 1), url(400, 900, 2)], [377, 377], OwnAdapter()
    with stock():
        expected = materialize(*request).kwargs
    found = materialize(*request)
    torch.testing.assert_close({name: found.kwargs[name] for name in expected}, expected, rtol=0, atol=0)
    assert found.forward_policy == "its own"
    with pytest.raises(AlignmentError, match="image 1: 378 placeholders"):
        materialize(request[0], [377, 378], OwnAdapter())


@pytest.mark.parametrize("adapter", [None, OwnAdapter()], ids=["ours", "its own"])
def test_two_photos_of_which_one_is_rotated_share_a_micro_batch(materialize, adapter):
    urls = [url(480, 640), ROTATED]
    made = materialize(urls, [300, 300], adapter).kwargs
    assert made["imgs_sizes"].tolist() == [[480, 640], [640, 480]]
    alone = [materialize([each], [300], adapter).kwargs["pixel_values"].flatten() for each in urls]
    assert torch.equal(made["pixel_values"], torch.cat(alone))


def test_mixed_sizes_are_padded_for_a_model_that_crops(materialize):
    urls = [url(480, 640), url(640, 480)]
    padded = materialize(urls, [300, 300], NemotronHOmniAdapter(pad=True)).kwargs["pixel_values"]
    assert padded.shape == (2, 3, 640, 640)
    assert torch.equal(padded[1, :, :, :480], rollout.reproduce(urls[1:], [300], OBSERVED).pixel_values[0])


def test_the_adapter_can_be_called_without_a_job(august):
    made = NemotronHOmniAdapter(resize="uint8").materialize(PROCESSOR.image_processor, [photo(400, 900)], [377])
    expected = rollout.reproduce([photo(400, 900)], [377], rollout.ImageSettings(resize="uint8"))
    assert torch.equal(made.kwargs["pixel_values"], expected.pixel_values)
    with pytest.raises(AlignmentError, match="2 images for 1 run"):
        NemotronHOmniAdapter().materialize(PROCESSOR.image_processor, [photo(480, 640)] * 2, [600])


def test_a_rollout_cannot_name_a_file(materialize, tmp_path):
    photo(480, 640).save(path := tmp_path / "image.png")
    with pytest.raises(ValueError, match="inline images only"):
        materialize([str(path)], [300])


def test_report_mode_leaves_prime_rls_pixels_and_counts_the_wrong_ones(materialize, report_mode):
    for source, length in ((url(480, 640), 300), (ROTATED, 300), (LOGO, 256)):
        with stock():
            expected = materialize([source], [length], OwnAdapter()).kwargs
        torch.testing.assert_close(materialize([source], [length], OwnAdapter()).kwargs, expected, rtol=0, atol=0)
    assert report_mode == {("repair", "image", "transposed"): 1, ("repair", "image", "processed-differently"): 1}
    with pytest.raises(ValueError, match="its adapter refuses"):  # as on stock
        materialize([url(768, 1024)], [494], OwnAdapter())
    assert report_mode["repair", "image", "resized"] == 1


@pytest.mark.parametrize("change", ["its function", "an argument", "its module"])
def test_the_adapter_stops_if_the_trainer_would_drop_transparency_first(tmp_path, change):
    files = dict(AUGUST)
    source = files.pop("trainer/multimodal.py")
    name, source = {
        "its function": ("multimodal", source.replace("materialize_mm_refs", "materialize")),
        "an argument": ("multimodal", source.replace("refs,", "references,")),
        "its module": ("media", source),
    }[change]
    with prime_stand_in.installed(tmp_path, files | {f"trainer/{name}.py": source}) as module:
        module(f"trainer.{name}")
        adapter = module("multimodal").get_multimodal_adapter("nemotron_h_omni")
        with pytest.raises(UnsupportedUpstreamError, match="prime-rl-sources"):
            adapter.materialize(PROCESSOR.image_processor, [photo(480, 640)], [300])


class TestOtherFamilies:
    @pytest.fixture(params=["august", "later"])
    def load(self, request):
        module = request.getfixturevalue(request.param)

        def run(source, settings=OBSERVED):
            if request.param == "later":
                return np.asarray(module("trainer.vlm").load_image(stamps.stamped(source, settings)))
            materialize = module("trainer.multimodal").materialize_mm_refs
            return np.asarray(materialize(refs([source], [1], settings), PROCESSOR, QwenAdapter())[0])

        return run

    def test_a_picture_is_upright_and_over_white(self, load):
        rotated, clear, plain = load(ROTATED), load(LOGO), load(url(48, 64))
        with stock():
            assert np.array_equal(rotated, np.rot90(load(ROTATED), -1)) and np.array_equal(plain, load(url(48, 64)))
            assert (clear[0, 0].tolist(), load(LOGO)[0, 0].tolist()) == ([255] * 3, [0] * 3)

    def test_the_color_key_counts_as_it_does_in_vllm(self, load):
        assert load(KEYED).max() == 0 and load(KEYED, replace(OBSERVED, color_key=True)).min() == 255

    def test_without_an_observation_only_transparent_pixels_stop_the_job(self, load):
        assert load(ROTATED, None).shape == (640, 480, 3)
        for source in (LOGO, KEYED):
            with pytest.raises(AlignmentError, match="vLLM was not observed"):
                load(source, None)

    def test_report_mode_only_counts(self, load, report_mode):
        assert load(ROTATED).shape == (480, 640, 3)
        assert report_mode == {("repair", "image", "processed-differently"): 1}


class TestTheWayIntoTheModel:
    @pytest.mark.parametrize("layout", ["august", "later"])
    def test_omni_takes_no_pixels_that_have_not_passed_us(self, layout, request):
        forward, ids = request.getfixturevalue(layout)("trainer.model").forward, torch.tensor([framed(4)])
        media = {"pixel_values": torch.zeros(1, 3, 64, 64), "num_tokens": torch.tensor([4])}
        with pytest.raises(UnsupportedUpstreamError, match="not made by this package"):
            forward(OMNI, ids, mm_kwargs=media, mm_token_type_ids=(ids == 18).long())
        assert forward(OMNI, ids) is None and forward(QWEN, ids, mm_kwargs=media) is media

    def test_each_image_is_held_to_its_own_run_and_the_record_stays_behind(self, august, materialize):
        forward, media = august("trainer.model").forward, materialize([url(480, 640), LOGO], [300, 256]).kwargs
        ids, swapped = torch.tensor([framed(300, 256)]), torch.tensor([framed(256, 300)])
        passed = forward(OMNI, ids, mm_kwargs=media, mm_token_type_ids=(ids == 18).long())
        assert passed.keys() == {"pixel_values", "imgs_sizes", "num_tokens", "num_patches"}
        with pytest.raises(AlignmentError, match="2 of 2 images do not fit"):
            forward(OMNI, swapped, mm_kwargs=media, mm_token_type_ids=(swapped == 18).long())

    def test_report_mode_only_counts(self, august, report_mode):
        ids, media = torch.tensor([framed(4, 6)]), {"num_tokens": torch.tensor([6, 4])}
        assert august("trainer.model").forward(OMNI, ids, mm_kwargs=media, mm_token_type_ids=ids == 18) is media
        assert report_mode == {("refuse", "image", "reordered"): 2}
