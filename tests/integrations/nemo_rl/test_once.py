"""A message carries its sources, and each distinct item is made once, where the learner's batch is put together."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from nemo_automodel_patch.integrations.nemo_rl import gate, rows
from nemo_automodel_patch.integrations.nemo_rl.policy import gate_of
from nemo_automodel_patch.media.image import modality
from tests.integrations.nemo_rl.test_policy import healthy
from tests.support import file_server
from tests.support import nemo_rl_job as job
from tests.support.omni import SOUND, framed, stock
from tests.support.vllm_images import data_url, encoded, logo, photo, url

BOTH_WAYS = pytest.mark.parametrize("deduplicated", [False, True], ids=["in the actor", "deduplicated"])


@pytest.fixture
def policy():
    """A job on Gym, whose processor has been tried on its test picture."""
    made = job.gym_policy(job.MEGATRON)
    job.train_data([healthy()])
    return made


def group(source, deduplicated=False, slots=300, rollouts=4):
    prompts = job.gym_prompts([source], rollouts) if deduplicated else [None] * rollouts
    return [job.gym_rollout([([source], framed(slots), [6])], prompt=prompt) for prompt in prompts]


@BOTH_WAYS
def test_a_groups_picture_is_decoded_and_resized_once_and_keeps_stocks_bits(policy, deduplicated):
    source = url(470, 630)
    with stock():
        expected = job.as_tensors(job.sent(policy, job.train_data(group(source, deduplicated))))
    with (
        mock.patch.object(Image, "open", wraps=Image.open) as decode,
        mock.patch.object(modality, "bicubic", wraps=modality.bicubic) as resize,
        mock.patch.object(job.Processor, "_pixels", side_effect=AssertionError),
    ):
        sent = job.sent(policy, job.train_data(group(source, deduplicated)))
    assert decode.call_count == resize.call_count == 1
    torch.testing.assert_close(job.as_tensors(sent), expected, rtol=0, atol=0)
    if job.REAL:  # Ray then sends it once
        assert len({segment.data_ptr() for segment in sent["pixel_values"].iter_logical_segments()}) == 1


def test_gym_sends_the_file_and_a_replay_buffer_never_gets_pixels(policy):
    source = url(480, 640)
    with stock():
        on_stock = len(pickle.dumps(group(source, rollouts=1)))
    logs = group(source, rollouts=1)
    job.step(policy, job.train_data(logs))
    assert len(pickle.dumps(logs)) < len(source) + 20_000 < on_stock / 2


def test_pictures_that_differ_in_one_pixel_or_in_transparency_stay_apart(policy):
    pictures = [photo(480, 640).convert("RGBA") for _ in range(3)]
    pictures[1].putpixel((5, 5), (1, 2, 3, 255))
    pictures[2].putpixel((5, 5), (*pictures[0].getpixel((5, 5))[:3], 0))
    logs = [group(data_url(encoded(picture)), rollouts=1)[0] for picture in pictures]
    together = job.train_data(logs * 2)["pixel_values"].as_tensor()
    alone = [job.train_data([log])["pixel_values"].as_tensor() for log in logs]
    assert torch.equal(together, torch.cat(alone * 2)) and len(together.unique(dim=0)) == 3


def test_a_prompt_that_has_no_answer_yet_gets_no_pixels(policy):
    with mock.patch.object(Image, "open", side_effect=AssertionError):
        flat, _ = job.flatten([log[:1] for log in group(url(480, 640))])
    assert "pixel_values" not in flat


def test_a_url_is_fetched_as_often_as_on_stock_and_may_change(policy, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with file_server.serving(tmp_path) as server:
        for content in (logo(), encoded(photo(512, 512))):
            (tmp_path / "a.png").write_bytes(content)
            logs = [group(source, slots=256, rollouts=1)[0] for source in (f"{server.url}/a.png", data_url(content))]
            assert torch.equal(*job.train_data(logs)["pixel_values"].as_tensor())
        assert len(server.asked) == 2
        with pytest.raises(AlignmentError, match=r"b\.png\?\*\*\* cannot be downloaded") as caught:
            group(f"{server.url}/b.png?signature=secret")
    assert caught.value.code == "not-downloaded" and "secret" not in str(caught.value)


@pytest.mark.parametrize("learner", job.LEARNERS.values(), ids=job.LEARNERS)
def test_the_driver_checks_a_row_once_a_step_unless_it_is_written_to(learner):
    policy, data = job.gym_policy(learner), job.train_data([healthy()])
    with mock.patch.object(gate, "check_rows", wraps=gate.check_rows) as check, job.local_ray():
        job.step(policy, data)
        assert check.call_count == 1
        policy.get_logprobs(type(data)(data))
        data["input_ids"][0, 9] = 5
        with pytest.raises(AlignmentError):
            policy.train(data, None, gbs=1)


@pytest.mark.parametrize("learner", job.LEARNERS.values(), ids=job.LEARNERS)
def test_a_rollout_gets_the_result_of_the_one_before_only_if_its_own_check_would_give_that(learner):
    policy, random = job.gym_policy(learner), np.random.default_rng(0)
    known = gate_of(policy)
    logs = [*group(url(480, 640), True, rollouts=6), *group(url(512, 512), True, slots=256, rollouts=6)]
    logs += [[job.message([5] * 4), job.message([6], "assistant")] for _ in range(6)]
    for log in logs:  # a later turn, which has only text
        log += [job.message([5] * 4), job.message([6] * 4, "assistant")]
    data = job.train_data(logs, pixel_dtype=torch.float32)  # the stand-in's cast would copy each row's pixels

    def results(batch):
        found, slots = rows.check_rows(batch, known.family, known.route)
        return [vars(row) | {"problem": str(row.problem)} for row in found], slots.tolist()

    with mock.patch.object(rows, "pair_all", wraps=rows.pair_all) as pair:
        results(data)
    assert pair.call_count == 3

    for _ in range(100):
        batch = data.select_indices(list(range(18)))
        for row in random.choice(18, 5, replace=False):
            ids, end = batch["input_ids"][row], data["input_lengths"][row]
            at = random.choice([random.integers(end), random.integers(end - 12, end)])
            match random.integers(6):
                case 0:
                    ids[at] = int(random.choice([job.IMAGE, job.OPEN, job.CLOSE, SOUND, 5]))
                case 1:
                    ids[end - 8 : end - 5] = torch.tensor([job.OPEN, job.IMAGE, job.CLOSE])
                case 2:
                    batch["token_mask"][row, at] = not batch["token_mask"][row, at]
                case 3:
                    batch["token_mask"][row] = 0
                case _:  # another prompt's ids with this one's picture
                    for name in ("input_ids", "token_mask"):
                        batch[name][row] = data[name][(row + 6) % 18]
        with mock.patch.object(rows._Check, "repeats", return_value=False):
            expected = results(batch)
        assert results(batch) == expected
