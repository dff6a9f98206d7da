"""What Prime-RL's orchestrator learns from a real vLLM server."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.prime_rl import stamps
from nemo_automodel_patch.integrations.vllm import observe
from tests.jobs import models
from tests.support import vllm_checkpoints, vllm_engine
from tests.support.omni import stock
from tests.support.prime_stand_in import PROCESSOR, OwnAdapter, refs
from tests.support.vllm_images import awkward_files, data_url, logo, phone_photo, url

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return vllm_checkpoints.write_checkpoint(tmp_path_factory.mktemp("omni"), min_num_patches=16)


@pytest.fixture(scope="module")
def address(checkpoint):
    with vllm_engine.server(checkpoint, max_model_len=1024) as found:
        yield found


def packed(august, model, *addresses):
    """The settings that the packer stamps on an image."""
    client = SimpleNamespace(base_url=None, admin_base_url=list(addresses), api_key_var="NO_SUCH_KEY")
    packer = august("orchestrator.packing").BatchPacker(
        SimpleNamespace(model=SimpleNamespace(name=str(model), client=client))
    )
    text, image = SimpleNamespace(mm_refs=None), SimpleNamespace(mm_refs=refs([url(48, 64)], [1], None))
    assert packer.pack([text]) == [[text]] and packer.pack([image]) == [[image]]
    return stamps.settings_of(image.mm_refs.images[0].url)


def test_the_trainer_makes_vllms_pixels_from_what_was_observed(august, checkpoint, address):
    settings = packed(august, checkpoint, address, f"{address}/v1")
    llm, core = vllm_engine.start(checkpoint, max_model_len=1024)
    assert settings == observe(llm) and settings.one_grid

    files = awkward_files()
    shrunk = [url(512, 512, seed) for seed in range(4)], [url(768, 1024, 1), url(768, 1024, 2)]
    others = [[data_url(file)] for file in (phone_photo(), logo(), files["color-key.png"], files["page.png"])]
    for urls in (*shrunk, *others):
        vllm_engine.chat(llm, urls)
        features = core.requests[-1].mm_features
        lengths = [feature.mm_position.get_num_embeds() for feature in features]
        assert len(urls) < 4 or lengths == [240] * 4  # which stock vLLM makes in two ways
        images = refs(urls, lengths, settings)
        made = august("trainer.multimodal").materialize_mm_refs(images, PROCESSOR, OwnAdapter())
        expected = torch.cat([vllm_engine.tower_input(feature.data).flatten() for feature in features])
        torch.testing.assert_close(made.kwargs["pixel_values"].flatten(), expected)


def test_another_familys_color_key_is_observed(august, tmp_path):
    from vllm.multimodal.image import convert_image_mode

    keyed = Image.new("RGB", (1, 1))
    keyed.info["transparency"] = (0, 0, 0)
    models.write_qwen(qwen := tmp_path / "qwen")
    with vllm_engine.server(qwen, max_model_len=256) as address:
        assert packed(august, qwen, address).color_key == np.asarray(convert_image_mode(keyed, "RGB")).all()


@pytest.mark.one_vllm
def test_a_server_that_cannot_be_relied_on(august, checkpoint, tmp_path, warnings):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    black = {"image": {"rgba_background_color": [0, 0, 0]}}
    with contextlib.ExitStack() as running:
        with stock():
            address = running.enter_context(vllm_engine.server(checkpoint, max_model_len=1024, media_io_kwargs=black))
        with pytest.raises(UnsupportedUpstreamError, match="runs without nemo-automodel-patch"):
            packed(august, checkpoint, address)
        assert packed(august, tmp_path, address) is None and "over white" in warnings()
    with pytest.raises(UnsupportedUpstreamError, match=r"could not observe vLLM(.|\n)*admin_base_url"):
        packed(august, checkpoint, address)  # it has ended
