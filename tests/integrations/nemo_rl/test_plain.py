"""The plain path, on which the learner tokenises the prompt, with a real vLLM engine."""

import asyncio
import functools
import io

import numpy as np
import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.integrations.nemo_rl.generator import ANSWER, ASK, Recorder
from tests.integrations.nemo_rl.test_reports import Engine, same
from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints, vllm_engine
from tests.support.nemo_rl_job import IMAGE
from tests.support.omni import stock
from tests.support.vllm_images import encoded, logo, phone_photo, photo, screen

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vllm_checkpoints.write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def shared(folder):
    return Engine(folder, max_model_len=4096)


@pytest.fixture
def engine(shared):
    shared.llm.renderer.clear_mm_cache()  # what stock has left there has no record
    shared.start()
    return shared


def images_in(data):
    pixels, sizes = (data[name].as_tensor() for name in ("pixel_values", "imgs_sizes"))
    return [each[:, :high, :wide] for each, (high, wide) in zip(pixels, sizes, strict=True)]


def ids_of(log):
    return torch.cat([message["token_ids"] for message in log]).tolist()


def plain(engine, prompts, copies=1):
    batch = job.plain_prompts(prompts, copies)
    job.respond(engine.generation, batch)
    return batch


def opened(file):
    return Image.open(io.BytesIO(file))


def turned_square():
    """Of another count of tokens once it is rotated, since the height is made even first."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return opened(encoded(photo(1750, 1990), "JPEG", exif=exif))


@pytest.mark.parametrize(
    "image", [lambda: opened(phone_photo()), lambda: opened(logo()), turned_square], ids=["turned", "logo", "large"]
)
def test_the_learner_gets_vllms_ids_and_pixels(model, engine, image):
    def run():
        logs = plain(engine, [([image()], "w3 w4"), ([], "w4")], copies=2)["message_log"]
        metrics = job.step(engine.policy, job.train_data(logs))
        return logs, images_in(engine.policy.worker_group.received[-1]), metrics

    with stock():
        assert not same(run()[1], engine.saw(-4) * 2)
    engine.llm.renderer.clear_mm_cache()  # in a job, no image gets there unobserved
    logs, images, metrics = run()
    assert ids_of(logs[0]) == ids_of(logs[1]) == [*engine.core.requests[-4].prompt_token_ids, 5]
    assert same(images, engine.saw(-4) * 2) and metrics == {"pixels_verified": 2, "repaired": 2}
    assert same(job.forward(model, engine.policy.worker_group.received[-1]).images, images)


def test_the_asynchronous_worker_reports_too(folder):
    async def rollouts():
        engine = Engine(folder, asynchronous=True)
        engine.start()
        batches = [job.plain_prompts([([opened(logo()), photo(480, 640, seed)], "w3")]) for seed in (0, 1)]
        try:
            await asyncio.gather(*(job.respond(engine.generation, batch) for batch in batches))
        finally:
            engine.llm.shutdown()
        return engine, [batch["message_log"][0] for batch in batches]

    engine, logs = asyncio.run(rollouts())
    assert [ids_of(log[:1]) for log in logs] == [request.prompt_token_ids for request in engine.core.requests]
    metrics = job.step(engine.policy, data := job.train_data(logs))
    assert same(images_in(data), engine.saw(0) + engine.saw(1))
    assert metrics["pixels_verified"] == 4 and metrics["repaired"] >= 2


def test_text_that_vllm_would_tokenise_otherwise_gets_the_learners_ids(engine):
    def run():
        batch = job.plain_prompts([([photo(480, 640)], "w3")])
        batch["vllm_content"][0] += " w4"
        job.respond(engine.generation, batch)
        return ids_of(batch["message_log"][0][:1]) == engine.core.requests[-1].prompt_token_ids

    with stock():
        assert not run()
    assert run()


def test_a_processor_with_other_limits_than_the_engine_gets_the_engines_ids_and_pixels(engine, monkeypatch):
    monkeypatch.setattr(job.Processor.image_processor, "min_num_patches", 16)
    with stock():
        assert ids_of(plain(engine, [([photo(96, 128, 1)], "w3")])["message_log"][0]).count(IMAGE) == 12
    data = job.train_data(plain(engine, [([photo(96, 128)], "w3")])["message_log"])
    assert data["input_ids"][0, :-1].tolist() == engine.core.requests[-1].prompt_token_ids
    assert same(images_in(data), engine.saw())
    assert job.step(engine.policy, data) == {"pixels_verified": 1, "repaired": 1}


def test_a_prompt_that_fits_only_once_shrunk_is_masked_as_on_stock(folder):
    engine, pages = Engine(folder, max_model_len=8192), [photo(1536, 2048, seed) for seed in range(3)]
    (output,) = engine.llm.generate(vllm_engine.prompt(pages), engine.one_token)
    assert 8192 - 100 < len(output.prompt_token_ids) < 8192  # it would leave no room for an answer
    engine.start()
    with stock():
        expected = job.plain_prompts([(pages, "w3")], max_length=8192)
    found = job.plain_prompts([(pages, "w3")], max_length=8192)
    assert ids_of(found["message_log"][0]) == ids_of(expected["message_log"][0]) and found["vllm_images"] == [[]]
    job.respond(engine.generation, found)
    assert job.step(engine.policy, job.train_data(found["message_log"], masked=[0])) == {}


def test_an_image_that_vllm_has_cached_at_a_smaller_size_is_refused(folder):
    """Only a request from outside of the job can have left it there."""
    engine, image = Engine(folder, max_model_len=1024), photo(768, 1024, 22)
    policy, batch = engine.start(), plain(engine, [([image], "w3")])
    batch["message_log"][0].append(job.message([7]))
    engine.llm.reset_mm_cache()
    engine.llm.generate(vllm_engine.prompt([image, photo(768, 1024, 23)]), engine.one_token)
    batch["vllm_content"] = [None]
    job.respond(engine.generation, batch)
    with pytest.raises(AlignmentError, match="sample 0, turn 1, image 0: 494 placeholders, but 768") as caught:
        job.step(policy, job.train_data(batch["message_log"]))
    assert caught.value.code == "resized-between-turns"


def test_mixed_sizes_in_one_prompt_train(engine, model):
    prompts = [([photo(480, 640), photo(640, 480)], "w3")]
    with stock(), pytest.raises(ValueError, match="Unable to convert"):
        job.plain_prompts(prompts)
    data = job.train_data(plain(engine, prompts)["message_log"])
    assert same(job.forward(model, job.sent(engine.policy, data)).images, engine.saw())
    assert job.step(engine.policy, data)["pixels_verified"] == 2


def test_a_worker_may_get_no_rows(engine):
    """There can be more engines than prompts."""
    assert Recorder(engine.llm, {ASK: []}).around(dict) == {ANSWER: []}


def test_a_prompt_that_stock_takes_does_not_change_by_a_bit(engine):
    prompts = [([photo(400, 900, 1), photo(400, 900, 2)], "w3")]
    with stock():
        expected = job.plain_prompts(prompts)["message_log"][0][0]
    found = job.plain_prompts(prompts)["message_log"][0][0]
    assert torch.equal(found["token_ids"], expected["token_ids"])
    for name in ("pixel_values", "imgs_sizes", "num_frames"):
        torch.testing.assert_close(found[name].as_tensor(), expected[name].as_tensor(), rtol=0, atol=0)


def test_screens_that_differ_in_one_digit_cannot_trade_places(engine):
    batch = plain(engine, [([screen(f"Total: {digit}")], "w3") for digit in "17"])
    (first, _), (second, _) = batch["message_log"]
    first["pixel_values"], second["pixel_values"] = second["pixel_values"], first["pixel_values"]
    data = job.train_data(batch["message_log"])
    assert same(images_in(data), engine.saw(-2) + engine.saw(-1))
    assert job.step(engine.policy, data) == {"pixels_verified": 2, "repaired": 2}


def two_turns(engine, seed):
    batch = plain(engine, [([photo(480, 640, seed)], "w3")])
    batch["message_log"][0].append(job.message([7, 8]))
    batch["vllm_content"] = [None]  # later turns are sent as ids
    job.respond(engine.generation, batch)
    return batch["message_log"]


def test_expanded_ids_are_not_expanded_again(engine):
    with stock():
        (log,) = two_turns(engine, 20)
    assert (ids_of(log).count(IMAGE), engine.core.requests[-1].prompt_token_ids.count(IMAGE)) == (300, 599)
    logs = two_turns(engine, 24)
    assert ids_of(logs[0][:-1]) == engine.core.requests[-1].prompt_token_ids
    assert job.step(engine.policy, job.train_data(logs))["pixels_verified"] == 1


def test_a_second_expansion_that_happens_anyway_is_caught(engine, monkeypatch):
    monkeypatch.setattr("nemo_automodel_patch.integrations.nemo_rl.generator.collapsed", lambda prompt, *_: prompt)
    with pytest.raises(AlignmentError, match="sample 0, turn 1") as caught:
        job.step(engine.policy, job.train_data(two_turns(engine, 21)))
    assert caught.value.code == "expanded-twice"


def test_each_token_keeps_its_experts_and_a_refused_row_can_be_masked(engine, monkeypatch):
    """The engine routes each token to the expert that has its id for a number, and misreads the second prompt."""
    generate = functools.partial(type(engine.llm).generate, engine.llm)

    def routing(*args, **kwargs):
        outputs = generate(*args, **kwargs)
        outputs[1].prompt_token_ids[-1] = 9
        for output in outputs:
            output.outputs[0].routed_experts = np.array(output.prompt_token_ids).reshape(-1, 1, 1)
        return outputs

    monkeypatch.setattr(engine.llm, "generate", routing)
    monkeypatch.setattr(engine.llm, "_nemo_automodel_patch_intercepted", False, raising=False)
    monkeypatch.setenv(settings.MAX_MASKED, "0.5")
    logs = plain(engine, [([turned_square()], "w3"), ([photo(480, 640)], "w3")])["message_log"]
    assert logs[0][0]["routed_experts"].flatten().tolist() == logs[0][0]["token_ids"].tolist()
    assert job.step(engine.start(), job.train_data(logs))["masked_samples"] == 1
