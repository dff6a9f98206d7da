"""What went wrong in public reports, from a real vLLM engine to `model_forward`: wrong on stock, right with us."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError, settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl import liveness
from nemo_automodel_patch.integrations.vllm import captured_record
from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints, vllm_engine
from tests.support.nemo_rl_job import IMAGE
from tests.support.omni import stock
from tests.support.vllm_images import data_url, logo, phone_photo, photo, screen, url

pytestmark = pytest.mark.vllm
BOTH_WAYS = pytest.mark.parametrize("deduplicated", [False, True], ids=["in the actor", "deduplicated"])


class Engine:
    """vLLM, with what its tower would be given."""

    def __init__(self, folder, asynchronous=False, **options):
        self.llm, self.core = vllm_engine.start(folder, asynchronous=asynchronous, **options)
        self.one_token = vllm_engine.one_token()
        self.generation = job.generation(self.llm, self.one_token, asynchronous)

    def chat(self, urls):
        """Gym's request. Returns the turn for `gym_rollout`."""
        content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "w3"}]
        (output,) = self.llm.chat([{"role": "user", "content": content}], self.one_token, use_tqdm=False)
        return urls, list(output.prompt_token_ids), [5, 6]

    def saw(self, request=-1):
        """A request's images. A cache hit comes without pixels."""
        features = (feature for each in self.core.requests for feature in each.mm_features or ())
        sent = {each.mm_hash: each.data for each in features if each.data and "pixel_values_flat" in each.data}
        return [vllm_engine.tower_input(sent[each.mm_hash])[0] for each in self.core.requests[request].mm_features]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vllm_checkpoints.write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def shared(folder):
    """At 1,024 tokens of context, two images of 768 tokens must shrink."""
    engine = Engine(folder, max_model_len=1024)
    (output,) = engine.llm.generate(vllm_engine.prompt([photo(64, 96)]), engine.one_token)
    engine.resize = captured_record(output)[0].settings.resize
    return engine


@pytest.fixture
def engine(shared, monkeypatch):
    monkeypatch.setenv(settings.RESIZE, shared.resize)
    return shared


def same(found, expected):
    """In bfloat16, as the learner gets them: a float32 rounding may move a value by one step."""
    return len(found) == len(expected) and all(
        one.shape == other.shape and torch.allclose(one.float(), other, rtol=2**-7, atol=1e-4)
        for one, other in zip(found, expected, strict=True)
    )


def gym(model, turns, deduplicated=False, requested=None):
    prompt = job.gym_prompts(requested or turns[0][0], 1)[0] if deduplicated else None
    data = job.train_data([job.gym_rollout(turns, prompt=prompt, requested=requested)])
    assert data["input_ids"][0].tolist() == [token for _, ids, response in turns for token in ids + response]
    with torch.no_grad():
        return job.forward(model, data).images, data


def wrong_then_right(model, turns, expected, **options):
    with stock():
        assert not same(gym(model, turns, **options)[0], expected)
    images, data = gym(model, turns, **options)
    assert same(images, expected)
    return job.step(job.policy(), data)


def test_three_large_images_shrink_and_the_cache_keeps_that_size(model, folder, engine):
    engine, urls = Engine(folder, max_model_len=8192), [url(1536, 2048, seed) for seed in range(3)]
    for request in (urls, urls[:1]):
        turn = engine.chat(request)
        assert turn[1].count(IMAGE) == 2700 * len(request)
        metrics = wrong_then_right(model, [turn], engine.saw())
        assert metrics == {"geometry_reproduced": len(request), "repaired": len(request)}


def test_deduplicated_rollouts_share_one_repair(model, engine):
    urls = [url(768, 1024, 1), url(768, 1024, 2)]
    turn = engine.chat(urls)
    wrong_then_right(model, [turn], engine.saw(), deduplicated=True)

    prompts = job.gym_prompts(urls, 4)
    before = prompts[0][0]["pixel_values"].as_tensor()
    flat, _ = job.flatten([job.gym_rollout([turn], prompt=prompt) for prompt in prompts])
    for key in ("pixel_values", "imgs_sizes"):
        assert len({segment.data_ptr() for segment in flat[key].iter_logical_segments()}) == 1
    assert same(list(flat["pixel_values"].as_tensor()), engine.saw() * 4)
    assert all(torch.equal(prompt[0]["pixel_values"].as_tensor(), before) for prompt in prompts)


def test_a_second_image_after_a_shifted_prefix(model, engine):
    first, second = engine.chat([url(480, 640, 3)]), engine.chat([url(768, 1024, 4), url(768, 1024, 5)])
    turns = [first, (second[0], [7, 8, 9, *second[1]], second[2])]
    assert wrong_then_right(model, turns, engine.saw(-2) + engine.saw())["geometry_reproduced"] == 3


@BOTH_WAYS
def test_two_sizes_in_one_turn(model, engine, deduplicated):
    turn = engine.chat([url(480, 640, 6), url(640, 480, 7)])
    with stock(), pytest.raises(ValueError, match="Unable to convert"):
        gym(model, [turn], deduplicated)
    assert same(gym(model, [turn], deduplicated)[0], engine.saw())


def test_an_agent_swaps_in_an_image_of_the_same_size(model, engine):
    turn = engine.chat([url(480, 640, 8)])
    wrong_then_right(model, [turn], engine.saw(), deduplicated=True, requested=[url(480, 640, 9)])


@BOTH_WAYS
@pytest.mark.parametrize("source", [data_url(phone_photo(), "jpeg"), data_url(logo())], ids=["phone photo", "logo"])
def test_equal_counts_hide_other_pixels(model, engine, source, deduplicated):
    turn = engine.chat([source])
    assert wrong_then_right(model, [turn], engine.saw(), deduplicated=deduplicated)["repaired"] == 1


def test_a_local_file_is_as_nemo_rl_sent_it(model, engine, tmp_path):
    (path := tmp_path / "phone.jpg").write_bytes(phone_photo())
    utils = job.rl("data.multimodal_utils")
    turn = engine.chat([utils.image_to_data_url(utils.resolve_to_image(str(path)))])
    data = job.train_data([job.gym_rollout([turn], prompt=job.gym_prompts([str(path)], 1)[0])])
    assert engine.saw()[0].shape == (3, 480, 640) and same(job.forward(model, data).images, engine.saw())


def test_static_tiles_are_cut_as_vllm_cut_them(model, tmp_path, engine):
    tiling = Engine(vllm_checkpoints.write_checkpoint(tmp_path, dynamic=False))
    urls, ids, response = tiling.chat([url(400, 900), url(300, 300)])
    expected = [tile for each in tiling.core.requests[-1].mm_features for tile in vllm_engine.tower_input(each.data)]
    processor = type(job.NANO)()
    processor.image_processor = SimpleNamespace(model_input_names=["pixel_values"], use_thumbnail=True)
    data = job.train_data([[job.message(ids, images=urls, processor=processor), job.message(response, "assistant")]])
    assert len(expected) > 2 and same(job.forward(model, data).images, expected)
    assert job.step(job.policy(processor), data) == {"geometry_reproduced": 2, "repaired": 2}


def plain(engine, prompts, copies=1):
    batch = job.plain_prompts(prompts, copies)
    job.respond(engine.generation, batch)
    return batch


def ids_of(log):
    return torch.cat([message["token_ids"] for message in log]).tolist()


def test_the_plain_path_takes_the_engines_ids_and_pixels(model, engine):
    image, policy = photo(768, 1024, 10), job.policy()
    engine.llm.generate(vllm_engine.prompt([image, photo(768, 1024, 11)]), engine.one_token)  # the cache keeps it small
    prompts = [([image], "w3 w4"), ([], "w4")]
    batch = plain(engine, prompts, copies=2)
    sent, expected = engine.core.requests[-4].prompt_token_ids, engine.saw(-4)
    with stock():
        assert ids_of(plain(engine, prompts)["message_log"][0][:1]) != sent

    logs = batch["message_log"]
    assert ids_of(logs[0]) == ids_of(logs[1]) == [*sent, 5] and ids_of(logs[2]) == [4, 5]
    first, second = (next(log[0]["pixel_values"].iter_logical_segments()) for log in logs[:2])
    assert first is second
    data = job.train_data(logs)
    assert same(job.forward(model, data).images, expected * 2)
    assert job.step(policy, data) == {"pixels_verified": 2, "repaired": 2}

    groups = job.rl("algorithms.grpo").extract_initial_prompt_messages(logs, torch.tensor(batch["length"]))
    assert [len(ids_of(prompt)) for prompt in groups] == batch["length"]


def test_the_asynchronous_worker_reports_too(model, folder):
    async def rollouts():
        engine = Engine(folder, asynchronous=True, max_model_len=1024)
        batches = [
            job.plain_prompts([([photo(768, 1024, 12 + seed), photo(768, 1024, seed)], "w3")]) for seed in (0, 1)
        ]
        try:
            await asyncio.gather(*(job.respond(engine.generation, batch) for batch in batches))
        finally:
            engine.llm.shutdown()
        return engine, [batch["message_log"][0] for batch in batches]

    policy = job.policy()
    engine, logs = asyncio.run(rollouts())
    assert [ids_of(log[:1]) for log in logs] == [request.prompt_token_ids for request in engine.core.requests]
    data = job.train_data(logs)
    assert same(job.forward(model, data).images, engine.saw(0) + engine.saw(1))
    assert job.step(policy, data) == {"pixels_verified": 4, "repaired": 4}


def test_the_plain_path_lays_a_logo_over_white(model, engine, tmp_path):
    (path := tmp_path / "logo.png").write_bytes(logo())
    job.policy()
    with stock():
        wrong = job.forward(model, job.train_data(plain(engine, [([Image.open(path)], "w3")])["message_log"])).images
    right = job.forward(model, job.train_data(plain(engine, [([Image.open(path)], "w3")])["message_log"])).images
    assert same(right, engine.saw()) and not same(wrong, engine.saw())


def test_screens_that_differ_in_one_digit_cannot_trade_places(model, folder):
    engine, policy = Engine(folder), job.policy()
    data = job.train_data(plain(engine, [([screen(f"Total: {digit}")], "w3") for digit in "17"])["message_log"])
    assert job.step(policy, data)["pixels_verified"] == 2
    data["pixel_values"] = data["pixel_values"].slice([1, 0])
    with pytest.raises(AlignmentError, match="row 0, image 0: these are the pixels of the generator's image 1"):
        job.forward(model, data)


def two_turns(engine, seed):
    batch = plain(engine, [([photo(480, 640, seed)], "w3")])
    batch["message_log"][0].append(job.message([7, 8]))
    batch["vllm_content"] = [None]  # later turns are sent as ids
    job.respond(engine.generation, batch)
    return batch["message_log"]


def test_expanded_ids_are_not_expanded_again(engine):
    policy = job.policy()
    with stock():
        (log,) = two_turns(engine, 20)
    assert (ids_of(log).count(IMAGE), engine.core.requests[-1].prompt_token_ids.count(IMAGE)) == (300, 599)
    logs = two_turns(engine, 24)
    assert ids_of(logs[0][:-1]) == engine.core.requests[-1].prompt_token_ids
    assert job.step(policy, job.train_data(logs))["pixels_verified"] == 1


def test_a_second_expansion_that_happens_anyway_is_caught(engine, monkeypatch):
    policy = job.policy()
    monkeypatch.setattr("nemo_automodel_patch.integrations.nemo_rl.generator.unexpanded", lambda prompt, *_: prompt)
    with pytest.raises(
        AlignmentError, match="sample 0, turn 1, image 0: the engine framed its placeholders twice"
    ) as caught:
        job.step(policy, job.train_data(two_turns(engine, 21)))
    assert caught.value.code == "expanded-twice"


def test_an_image_that_changes_size_between_turns_is_refused(folder):
    engine, policy, image = Engine(folder, max_model_len=1024), job.policy(), photo(768, 1024, 22)
    batch = plain(engine, [([image], "w3")])
    batch["message_log"][0].append(job.message([7]))
    engine.llm.reset_mm_cache()
    engine.llm.generate(vllm_engine.prompt([image, photo(768, 1024, 23)]), engine.one_token)
    batch["vllm_content"] = [None]
    job.respond(engine.generation, batch)
    with pytest.raises(AlignmentError, match="sample 0, turn 1, image 0: 494 placeholders, but 768x1024") as caught:
        job.step(policy, job.train_data(batch["message_log"]))
    assert caught.value.code == "resized-between-turns"


def test_a_worker_with_an_engine_must_capture(engine):
    def ask():
        with job.local_ray():
            liveness.require_in("generation", [job.LocalWorker(llm=engine.llm)], [])

    ask()
    with stock(), pytest.raises(UnsupportedUpstreamError, match="vllm-capture is off"):
        ask()
