"""The plain path with one length for vLLM and the learner, as every recipe has it."""

import asyncio

import numpy as np
import pytest
import torch

from nemo_automodel_patch import settings
from nemo_automodel_patch.integrations.nemo_rl.generator import ANSWER, ASK, report
from tests.integrations.nemo_rl.test_reports import Engine, ids_of, same
from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints, vllm_engine
from tests.support.omni import stock
from tests.support.vllm_images import photo

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vllm_checkpoints.write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


def start(context, **config):
    return job.policy(config={"generation": {"backend": "vllm", "vllm_cfg": {"max_model_len": context}}} | config)


def images_in(data):
    pixels, sizes = (data[name].as_tensor() for name in ("pixel_values", "imgs_sizes"))
    return [each[:, :high, :wide] for each, (high, wide) in zip(pixels, sizes, strict=True)]


def test_three_pages_that_fit_only_once_shrunk_train_on_what_vllm_saw(folder):
    engine, policy = Engine(folder, max_model_len=8192), start(8192)
    prompts = [([photo(1536, 2048, seed) for seed in range(3)], "w3")]
    with stock():
        assert len(ids_of(job.plain_prompts(prompts, max_length=8192)["message_log"][0])) == 4  # masked
    job.respond(engine.generation, batch := job.plain_prompts(prompts, max_length=8192))
    data = job.train_data(batch["message_log"])
    assert ids_of(batch["message_log"][0]) == [*engine.core.requests[-1].prompt_token_ids, 5]
    assert same(images_in(data), engine.saw())
    assert job.step(policy, data) == {"pixels_verified": 3, "repaired": 3}


@pytest.mark.parametrize(("words", "max_length"), [(40, 1024), (1, 900)], ids=["its text", "the dataset's limit"])
def test_a_prompt_that_is_too_long_even_then_is_masked_as_on_stock(words, max_length):
    start(1024)
    batch = job.plain_prompts([([photo(768, 1024)] * 2, " ".join(["w3"] * words))], max_length=max_length)
    assert len(ids_of(batch["message_log"][0])) == 4 and batch["vllm_images"] == [[]]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_worker_takes_a_prompt_that_another_data_processor_left_too_long(folder, asynchronous):
    with stock():
        first, second = (job.plain_prompts([([photo(768, 1024, 1), photo(768, 1024, 2)], "w3")]) for _ in range(2))

    async def respond(engine, batch):
        responding = job.respond(engine.generation, batch)
        if asynchronous:
            await responding
        return batch["message_log"][0]

    async def main():
        engine = Engine(folder, asynchronous, max_model_len=1024)
        with stock():
            if asynchronous:
                assert not len((await respond(engine, first))[-1]["token_ids"])
            else:
                with pytest.raises(AssertionError, match="> max_model_len"):
                    await respond(engine, first)
        return engine, await respond(engine, second)

    policy = start(1024)
    engine, log = asyncio.run(main())
    assert ids_of(log) == [*engine.core.requests[-1].prompt_token_ids, 5]
    assert job.step(policy, job.train_data([log])) == {"pixels_verified": 2, "repaired": 2}


def test_an_image_that_vllm_has_cached_at_full_size_does_not_overflow_the_context(folder):
    engine, policy, images = Engine(folder, max_model_len=1024), start(1024), [photo(768, 1024, n) for n in (3, 4)]
    engine.llm.generate(vllm_engine.prompt(images[:1]), engine.one_token)
    job.respond(engine.generation, batch := job.plain_prompts([(images, "w3")], max_length=1024))
    assert job.step(policy, job.train_data(batch["message_log"]))["pixels_verified"] == 2
    with pytest.raises(Exception, match="maximum model length"):
        engine.llm.generate(vllm_engine.prompt([images[0], photo(768, 1024, 5)]), engine.one_token)


def test_mixed_sizes_in_one_prompt_train(folder, model):
    engine, policy, prompts = Engine(folder), start(8192), [([photo(480, 640), photo(640, 480)], "w3")]
    with stock(), pytest.raises(ValueError, match="Unable to convert"):
        job.plain_prompts(prompts)
    job.respond(engine.generation, batch := job.plain_prompts(prompts))
    data = job.train_data(batch["message_log"])
    assert same(job.forward(model, data).images, engine.saw())
    assert job.step(policy, data) == {"pixels_verified": 2}


def test_a_worker_may_get_no_rows(folder):
    """There can be more engines than prompts."""
    data = {"input_ids": torch.zeros(0, 9, dtype=torch.int64), "input_lengths": torch.zeros(0, dtype=torch.int64)}
    worker = job.vllm_worker(Engine(folder).llm, None)
    assert report(worker, data | {ASK: []}, lambda batch: {}) == {ANSWER: []}


def test_a_prompt_that_stock_takes_does_not_change_by_a_bit():
    start(8192)
    prompts = [([photo(400, 900, 1), photo(400, 900, 2)], "w3")]
    with stock():
        expected = job.plain_prompts(prompts)["message_log"][0][0]
    found = job.plain_prompts(prompts)["message_log"][0][0]
    assert found.keys() == expected.keys() and torch.equal(found["token_ids"], expected["token_ids"])
    for name in ("pixel_values", "imgs_sizes", "num_frames"):
        torch.testing.assert_close(found[name].as_tensor(), expected[name].as_tensor(), rtol=0, atol=0)


class TestRouterReplay:
    """The engine routes each token to the expert that has its id for a number."""

    @pytest.fixture
    def rollout(self, folder):
        engine, image = Engine(folder, max_model_len=1024), photo(768, 1024, 6)
        engine.llm.generate(vllm_engine.prompt([image, photo(768, 1024, 7)]), engine.one_token)  # cached small
        generate = engine.llm.generate

        def routing(*args, **kwargs):
            outputs = generate(*args, **kwargs)
            for output in outputs:
                output.outputs[0].routed_experts = np.array(output.prompt_token_ids).reshape(-1, 1, 1)
            return outputs

        engine.llm.generate = routing

        def run(ending):
            batch = job.plain_prompts([([image], "w3 w4"), ([], "w6")])
            batch["message_log"][0].append(job.message([7, 8]))
            batch["vllm_content"][0] += f" {ending}"
            job.respond(engine.generation, batch)
            return batch["message_log"]

        return run

    @staticmethod
    def aligned(log):
        return all(each["routed_experts"].flatten().tolist() == each["token_ids"].tolist() for each in log[:-1])

    def test_each_token_keeps_its_experts_through_a_repair(self, rollout):
        policy = start(1024)
        with stock():
            assert not self.aligned(rollout("w7 w8")[0])
        logs = rollout("w7 w8")
        assert all(map(self.aligned, logs)) and len(logs[0]) == 3
        assert job.step(policy, job.train_data(logs))["repaired"] == 1

    def test_a_refused_row_can_still_be_joined_and_masked(self, rollout, monkeypatch):
        monkeypatch.setenv(settings.MAX_MASKED, "0.5")
        policy, logs = start(1024), rollout("w7 w9")
        assert all(len(each["routed_experts"]) == len(each["token_ids"]) for each in logs[0])
        assert job.step(policy, job.train_data(logs))["masked_samples"] == 1
