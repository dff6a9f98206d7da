"""The feature cache: its core alone, and then inside AutoModel's class."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch.insertion.cache import FeatureCache, cache_for
from tests.support.omni import assert_same_bits, framed, logits_and_gradients, noise, padded, rows, stock, tiles

SETTING = "NEMO_AUTOMODEL_PATCH_FEATURE_CACHE_MB"
TOWER = torch.nn.Linear(2, 2)


@given(st.integers(0, 3 * 96 * 96 * 4 - 1), st.integers(0, 7))
def test_any_flipped_bit_changes_the_key(byte, bit):
    image = noise(3, 96, 96).float()
    other = image.clone()
    other.view(-1).view(torch.uint8)[byte] ^= 1 << bit
    first, same, second = FeatureCache().keys(TOWER, [image, image.clone(), other])
    assert first == same != second


def test_geometry_and_order_are_part_of_the_key():
    image = noise(3, 128, 256)
    variants = [image, image.view(3, 256, 128), image.flip(0), image.flip(2), image.view(torch.float16)]
    assert len(set(FeatureCache().keys(TOWER, variants))) == len(variants)


@given(st.lists(st.lists(st.integers(1, 9), max_size=4), max_size=12), st.integers(0, 60))
def test_it_stays_within_its_bytes_and_returns_each_keys_own_features(calls, capacity):
    cache = FeatureCache()
    cache.capacity = capacity
    for keys in calls:
        found = cache.fetch(keys, lambda missing, keys=keys: [torch.full([keys[i]], keys[i] + 0.0) for i in missing])
        assert [features.tolist() for features in found] == [[key] * key for key in keys]
        assert sum(entry.untyped_storage().nbytes() for entry in cache._entries.values()) == cache.size <= capacity


def test_a_setting_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv(SETTING, "2GB")
    with pytest.raises(ValueError, match=f"{SETTING} must be a whole number of megabytes, not '2gb'"):
        cache_for(TOWER, [])


@pytest.mark.automodel
class TestInAutoModel:
    INPUTS = {"input_ids": rows(framed(4, 3)), **padded((64, 64), (32, 96))}  # noqa: RUF012

    @pytest.fixture
    def model(self, monkeypatch):
        from nemo_automodel_patch.cli import toy

        monkeypatch.setenv(SETTING, "1")
        model = toy.build()
        model.vision_model.requires_grad_(False)
        model.encoded = []
        model.vision_model.register_forward_pre_hook(lambda _, args: model.encoded.extend(args[0]))
        return model

    @pytest.mark.parametrize("inputs", [INPUTS, {"input_ids": rows(framed(8)), **tiles(1, 1)}], ids=["sizes", "tiles"])
    def test_each_image_is_encoded_once_and_the_bits_are_stocks(self, model, inputs):
        with torch.inference_mode():
            model(**inputs)
        found = logits_and_gradients(model, **inputs)
        assert len(model.encoded) == 2
        with stock():
            assert_same_bits(found, logits_and_gradients(model, **inputs))

    def test_other_padding_and_repeats_within_a_batch_are_hits(self, model):
        model(**self.INPUTS)
        first = self.INPUTS["pixel_values"][:1, :, :, :64]
        model(torch.cat([first, -first, -first]), rows(framed(4, 4, 4)), imgs_sizes=[(64, 64)] * 3)
        assert len(model.encoded) == 3

    def test_a_swap_to_the_same_weights_costs_no_encoding(self, model):
        model(**self.INPUTS)
        model.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()})
        model(**self.INPUTS)
        assert len(model.encoded) == 2

    @pytest.mark.parametrize(
        "change",
        [
            lambda weight: weight[1, 1].add_(1),
            lambda weight: weight.data.mul_(2),
            lambda weight: setattr(weight, "data", weight.data * 2),
        ],
        ids=["one value", "through .data", "new .data"],
    )
    def test_changed_weights_drop_the_entries(self, model, change):
        before = model(**self.INPUTS).logits
        change(model.vision_model.radio_model.model.patch_generator.embedder.weight)
        found = model(**self.INPUTS).logits
        with stock():
            assert torch.equal(found, model(**self.INPUTS).logits) and not torch.equal(found, before)

    @pytest.mark.parametrize("why", ["not asked for", "trainable"])
    def test_it_stays_off(self, model, monkeypatch, why):
        if why == "trainable":
            model.vision_model.radio_model.model.blocks[0].requires_grad_(True)
        else:
            monkeypatch.delenv(SETTING)
        with torch.no_grad():
            model(**self.INPUTS), model(**self.INPUTS)
        assert len(model.encoded) == 4
