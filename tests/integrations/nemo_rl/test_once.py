"""Each distinct item is processed once, and no rollout can tell."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.integrations.nemo_rl import gate, once
from nemo_automodel_patch.integrations.nemo_rl.rollouts import cache
from tests.integrations.nemo_rl.test_lengths import images_in, start
from tests.integrations.nemo_rl.test_policy import healthy
from tests.integrations.nemo_rl.test_reports import Engine, same
from tests.support import file_server, vllm_checkpoints
from tests.support import nemo_rl_job as job
from tests.support.omni import framed, stock
from tests.support.vllm_images import data_url, encoded, logo, photo, url

SIZE = "NEMO_AUTOMODEL_PATCH_HOST_CACHE_MB"


@pytest.fixture
def gym(monkeypatch):
    """Declares a job on Gym, and returns a list that gets the size of each image that the processor works on."""
    processed, own = [], job.Processor._pixels
    monkeypatch.setattr(job.Processor.image_processor, "min_num_patches", 4)
    monkeypatch.setattr(job.Processor, "_pixels", lambda self, image: processed.append(image.size) or own(self, image))
    job.declare_for_gym({"generation": {"backend": "vllm"}})
    job.policy()
    return processed


def turn(*sources, slots=12):
    return job.gym_rollout([(sources, framed(*[slots] * len(sources)), [6])])[0]


def tensors(message):
    return {name: value.as_tensor() for name, value in message.items() if hasattr(value, "as_tensor")}


def test_a_groups_picture_is_processed_once_and_keeps_stocks_bits(gym):
    with stock():
        expected = [tensors(turn(url(96, 128))) for _ in range(4)]
    assert len(gym) == 4
    for found, wanted in zip([tensors(turn(url(96, 128))) for _ in range(4)], expected, strict=True):
        torch.testing.assert_close({name: found[name] for name in wanted}, wanted, rtol=0, atol=0)
    assert len(gym) == 5


def test_a_hit_is_what_would_have_been_made_whatever_came_before(gym, monkeypatch):
    """The pictures have one size and differ in a pixel, in transparency, or only in their order and their runs."""
    pictures = [photo(96, 128).convert("RGBA") for _ in range(3)]
    pictures[1].putpixel((5, 5), (1, 2, 3, 255))
    pictures[2].putpixel((5, 5), (*pictures[0].getpixel((5, 5))[:3], 0))
    sources = [data_url(encoded(picture)) for picture in pictures]
    requests = st.tuples(st.lists(st.sampled_from(sources), min_size=1, max_size=2), st.sampled_from([12, 6, 5]))

    @settings(max_examples=15)
    @given(st.lists(requests, min_size=4, max_size=8))
    def check(history):
        for images, slots in history:
            monkeypatch.setenv(SIZE, "0")
            expected = tensors(turn(*images, slots=slots))
            monkeypatch.setenv(SIZE, "1")
            torch.testing.assert_close(tensors(turn(*images, slots=slots)), expected, rtol=0, atol=0)
            assert cache.held_bytes() <= 2**20

    check()
    assert cache.held_bytes() > 2**19


def test_a_write_to_one_rows_pixels_spoils_no_other(gym):
    expected = copy.deepcopy(tensors(first := turn(url(96, 128))))
    for message in (first, turn(url(96, 128))):
        next(message["pixel_values"].iter_logical_segments()).numpy()[...] = 0  # which torch does not even count
    torch.testing.assert_close(tensors(turn(url(96, 128))), expected, rtol=0, atol=0)
    assert len(gym) == 1


def test_a_later_turn_works_on_its_own_images_alone(gym):
    sizes = [(96, 128), (128, 96), (64, 192)]
    job.gym_rollout([([url(*size)], framed(12), [6]) for size in sizes])
    assert gym == [size[::-1] for size in sizes]


def test_a_url_is_fetched_as_often_as_on_stock_and_may_change(gym, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with file_server.serving(tmp_path) as server:
        for content in (logo(), encoded(photo(512, 512))):
            (tmp_path / "a.png").write_bytes(content)
            fetched, inline = (tensors(turn(each, slots=256)) for each in (f"{server.url}/a.png", data_url(content)))
            assert torch.equal(fetched["pixel_values"], inline["pixel_values"])
        assert len(server.asked) == 2


@pytest.mark.parametrize("learner", job.LEARNERS.values(), ids=job.LEARNERS)
def test_the_driver_checks_a_row_once_a_step_unless_it_is_written_to(learner):
    policy, data = job.policy(config=learner), job.train_data([healthy()])
    with mock.patch.object(gate, "check_rows", wraps=gate.check_rows) as check, job.local_ray():
        job.step(policy, data)
        assert check.call_count == 1
        policy.get_logprobs(type(data)(data))
        data["input_ids"][0, 9] = 5
        with pytest.raises(AlignmentError):
            policy.train(data, None, gbs=1)


def test_equal_rows_share_a_checksum_and_a_row_that_differs_in_one_value_is_still_caught():
    policy, data = job.policy(config=job.MEGATRON), job.train_data([healthy() for _ in range(3)])
    list(data["pixel_values"].iter_logical_segments())[2][0, 2, -1, -1] += 1
    counted = mock.patch.object(once.measured, "_summarise", wraps=once.measured._summarise)
    with counted as summarise, pytest.raises(AlignmentError, match="Sample 2"):
        job.step(policy, data)
    assert summarise.call_count < 3


@pytest.mark.vllm
def test_vllm_shrinks_a_groups_images_once(tmp_path):
    engine, policy = Engine(vllm_checkpoints.write_checkpoint(tmp_path), max_model_len=1024), start(1024)
    prompts = [([photo(768, 1024, 0), photo(768, 1024, seed)], "w3") for seed in (1, 2)]
    job.respond(engine.generation, batch := job.plain_prompts(prompts, copies=2, max_length=1024))
    resized = [sum(each.data is not None for each in request.mm_features) for request in engine.core.requests[-4:]]
    assert resized == [2, 0, 2, 0]
    for row, log in enumerate(batch["message_log"]):
        assert same(images_in(job.train_data([log])), engine.saw(row - 4))
    assert job.step(policy, job.train_data(batch["message_log"])) == {"pixels_verified": 8, "repaired": 8}
