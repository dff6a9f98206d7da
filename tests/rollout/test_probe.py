"""The gap between two encoders and its limit, on made-up features and on trained towers from the hub."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.rollout import ImageSettings
from nemo_automodel_patch.rollout.probe import gap, limit, nudged, probe_pixels, require_same_encoder
from tests.support import trained_tower


def tokens(count=96, seed=0):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))


@given(count=st.integers(1, 300), error=st.floats(0, 2), scale=st.floats(1e-6, 1e6))
def test_an_even_error_is_the_gap_at_any_size_and_scale(count, error, scale):
    reference = scale * tokens(count).double()
    assert gap((1 + error) * reference.flatten(), reference) == pytest.approx(error, abs=1e-9)


@pytest.mark.parametrize(("count", "wrong", "factor"), [(96, 3, 0), (96, 1, 6), (96, 30, 1.1), (4000, 1, 200)])
def test_a_minority_of_wrong_tokens_counts(count, wrong, factor):
    features = tokens(count)
    features[:wrong] *= factor
    assert gap(features, tokens(count)) > limit(0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_value_that_is_no_number_counts_on_either_side(value):
    broken = tokens()
    broken[7, 3] = value
    assert gap(broken, tokens()) == gap(tokens(), broken) == gap(broken, broken) == math.inf
    assert limit(math.inf) == limit(0)


def test_sizes_must_match_and_zeros_are_compared():
    assert gap(tokens(95), tokens(96)) == math.inf
    assert gap(tokens(0), tokens(0)) == gap(0 * tokens(), 0 * tokens()) == 0
    assert gap(tokens(), 0 * tokens()) > 1


@pytest.fixture(scope="module", params=[trained_tower.SMALL, trained_tower.VIT, trained_tower.DINO])
def trained(request):
    try:
        trained_tower.download(request.param)
    except OSError as error:
        pytest.skip(f"the hub does not give {request.param}: {error}")
    encoder, pixels = trained_tower.Encoder(request.param), probe_pixels(ImageSettings())
    features = encoder(pixels)
    on_automodel, on_megatron = gap(features, encoder.in_float32(pixels)), gap(encoder(nudged(pixels)), features)
    yield SimpleNamespace(encoder=encoder, pixels=pixels, features=features, noises=(on_automodel, on_megatron))
    trained_tower.tensors.cache_clear()


@pytest.mark.parametrize("rounding", ["in_float32", "with_eager_attention", "on_four_ranks"])
def test_a_trained_tower_may_round_in_another_way(trained, rounding):
    found = gap(getattr(trained.encoder, rounding)(trained.pixels), trained.features)
    assert 0 < found < limit(min(trained.noises)) / 1.25


@pytest.mark.parametrize("fault", [trained_tower.in_fp8, trained_tower.without_last_bias])
def test_a_fault_in_a_trained_tower_stops_the_job(trained, fault):
    features = trained.encoder.features(trained.pixels, fault(trained.encoder.state_dict()))
    for noise in trained.noises:
        with pytest.raises(AlignmentError, match="vision encoder is not the learner's"):
            require_same_encoder([gap(features, trained.features)], noise)


def test_five_tokens_in_the_wrong_place_stop_the_job(trained):
    features = trained.features.clone()
    features[:5] = trained.features[40:45]
    assert gap(features, trained.features) > limit(max(trained.noises))
