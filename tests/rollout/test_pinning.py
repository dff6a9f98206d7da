import io

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from nemo_automodel_patch.media.image.geometry import candidates, plan_unshared
from nemo_automodel_patch.rollout import ImageSettings, pin, plan, reproduce
from nemo_automodel_patch.rollout.pinning import stable_grids
from tests.support.vllm_images import COMMON_SIZES, encoded, logo, phone_photo, photo

sizes = st.sampled_from(COMMON_SIZES) | st.tuples(st.integers(1, 6000), st.integers(1, 6000))


@given(st.lists(sizes, min_size=1, max_size=8), st.integers(300, 20_000), st.sampled_from([0, 500]))
def test_pinned_sizes_are_left_alone_together_apart_and_by_the_learner(sizes, context, text_tokens):
    assume(context - text_tokens > 320 * len(sizes))
    settings = ImageSettings(max_model_len=context)
    grids = stable_grids(sizes, settings, text_tokens)
    pinned = [grid.entry_size(settings) for grid in grids]
    assert sum(grid.tokens for grid in grids) + text_tokens <= context
    assert plan(pinned, settings) == plan_unshared(pinned, ImageSettings()) == grids
    for size, grid in zip(pinned, grids, strict=True):
        assert plan([size], settings) == candidates(size, grid.tokens, settings) == [grid]


def test_the_learners_processor_agrees_on_pinned_files():
    module = pytest.importorskip("transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni")
    settings = ImageSettings(max_model_len=2048)
    pinned = pin([phone_photo(), logo(), photo(1536, 2048)], settings)
    assert pinned[0].height > pinned[0].width and pinned[1].getpixel((0, 0)) == (255, 255, 255)
    for image in pinned:
        file = encoded(image)
        learner = module.NemotronH_Omni_Reasoning_V3ImageProcessor()([Image.open(io.BytesIO(file))])["pixel_values"]
        generator = reproduce([file], [image.width * image.height // 1024], settings).pixel_values
        torch.testing.assert_close(learner, torch.nn.functional.unfold(generator, 16, stride=16)[0].T)


def test_too_small_a_context_is_refused_with_the_length_that_works():
    images = [photo(64, 64)] * 4
    with pytest.raises(ValueError, match="raise max_model_len to 1028"):
        pin(images, ImageSettings(max_model_len=1000))
    assert [image.size for image in pin(images, ImageSettings(max_model_len=1028))] == [(512, 512)] * 4


def test_tiles_cannot_be_pinned():
    with pytest.raises(ValueError, match="only dynamic resolution"):
        pin([photo(64, 64)], ImageSettings(dynamic=False))
