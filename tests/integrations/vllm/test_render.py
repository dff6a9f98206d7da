import base64
import copy

import pytest
import requests
import torch

from nemo_automodel_patch import rollout
from nemo_automodel_patch.integrations.vllm import read_render_reply
from nemo_automodel_patch.rollout import ImageSettings, Level
from tests.support.vllm_checkpoints import write_checkpoint
from tests.support.vllm_engine import server
from tests.support.vllm_images import data_url, logo, phone_photo

FILES = [phone_photo(), logo()]


def replies(folder, times=1):
    """What a real server answers, as JSON."""
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in FILES]
    request = {"model": "toy", "messages": [{"role": "user", "content": content}]}
    with server(folder) as address:
        return [requests.post(f"{address}/v1/chat/completions/render", json=request).json() for _ in range(times)]


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    return replies(write_checkpoint(tmp_path_factory.mktemp("model")), times=2)


@pytest.mark.vllm
def test_a_reply_gives_the_pixels_and_their_record_cached_or_not(dynamic):
    for reply in dynamic:
        batch = read_render_reply(reply, ImageSettings())
        assert (batch.imgs_sizes.tolist(), batch.levels) == ([[640, 480], [512, 512]], [Level.PIXELS] * 2)
        assert [image.source for image in batch.record] == [None, None]
        ours = rollout.reproduce(FILES, batch.num_tokens, ImageSettings(), batch.record)
        assert torch.equal(ours.pixel_values, batch.pixel_values)


@pytest.mark.vllm
def test_tiles_need_their_sources(tmp_path):
    (reply,) = replies(write_checkpoint(tmp_path, dynamic=False))
    settings = ImageSettings.from_checkpoint(tmp_path)
    batch = read_render_reply(reply, settings, FILES)
    assert torch.equal(
        rollout.reproduce(FILES, batch.num_tokens, settings, batch.record).pixel_values, batch.pixel_values
    )
    with pytest.raises(ValueError, match="only be told from its source"):
        read_render_reply(reply, settings)
    with pytest.raises(ValueError, match="pass dynamic=False"):
        read_render_reply(reply, ImageSettings())


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("item", "words"), [(None, "no pixels for image 1"), (base64.b64encode(b"\x93\x01").decode(), "is damaged")]
)
def test_a_reply_without_usable_pixels_is_refused(dynamic, item, words):
    reply = copy.deepcopy(dynamic[0])
    reply["features"]["kwargs_data"]["image"][1] = item
    with pytest.raises(ValueError, match=words):
        read_render_reply(reply, ImageSettings())


def test_a_text_reply_has_no_images_and_an_error_reply_is_shown():
    assert len(read_render_reply('{"token_ids": [1], "features": null}', ImageSettings()).record) == 0
    with pytest.raises(ValueError, match="no such model"):
        read_render_reply({"error": {"message": "no such model"}}, ImageSettings())
