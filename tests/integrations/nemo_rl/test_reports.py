"""What went wrong on Gym in public reports, from a real engine to `model_forward`: wrong on stock, right with us."""

import random
from types import SimpleNamespace

import pytest
import torch

from nemo_automodel_patch import settings
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from nemo_automodel_patch.integrations.nemo_rl import liveness
from nemo_automodel_patch.media.image.geometry import candidates
from nemo_automodel_patch.rollout import ImageSettings
from tests.support import nemo_rl_job as job
from tests.support import vllm_checkpoints, vllm_engine
from tests.support.nemo_rl_job import IMAGE
from tests.support.omni import stock
from tests.support.vllm_images import data_url, logo, phone_photo, photo, url

pytestmark = pytest.mark.vllm
BOTH_WAYS = pytest.mark.parametrize("deduplicated", [False, True], ids=["in the actor", "deduplicated"])


class Engine:
    """vLLM, with what its tower would be given."""

    def __init__(self, folder, asynchronous=False, **options):
        self.llm, self.core = vllm_engine.start(folder, asynchronous=asynchronous, **options)
        self.one_token = vllm_engine.one_token()
        self.generation = job.generation(self.llm, self.one_token, asynchronous)

    def start(self, config=None, processor=job.NANO, *, gym=False):
        """A job on this engine, up to its first rollout. Returns its policy."""
        settings.set_job("")
        self.policy = (job.gym_policy if gym else job.plain_policy)(config, processor)
        with job.local_ray():
            job.vllm_generation([self.llm]).prepare_for_generation()
        return self.policy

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
    return Engine(folder, max_model_len=1024)


@pytest.fixture
def engine(shared):
    shared.start(gym=True)
    return shared


def same(found, expected):
    """In bfloat16, as the learner gets them: a float32 rounding may move a value by one step."""
    return len(found) == len(expected) and all(
        one.shape == other.shape and torch.allclose(one.float(), other.float(), rtol=2**-7, atol=1e-4)
        for one, other in zip(found, expected, strict=True)
    )


def gym(model, engine, turns, deduplicated=False, requested=None):
    """The images that the learner's tower gets, and the step's metrics."""
    prompt = job.gym_prompts(requested or turns[0][0], 1)[0] if deduplicated else None
    data = job.train_data([job.gym_rollout(turns, prompt=prompt, requested=requested)])
    assert data["input_ids"][0].tolist() == [token for _, ids, response in turns for token in ids + response]
    metrics = job.step(engine.policy, data)
    with torch.no_grad():
        return job.forward(model, engine.policy.worker_group.received[-1]).images, metrics


def wrong_then_right(model, engine, turns, expected, **options):
    with stock():
        assert not same(gym(model, engine, turns, **options)[0], expected)
    images, metrics = gym(model, engine, turns, **options)
    assert same(images, expected)
    return metrics


def test_three_large_images_shrink_and_the_cache_keeps_that_size(model, folder):
    engine, urls = Engine(folder, max_model_len=8192), [url(1536, 2048, seed) for seed in range(3)]
    engine.start(gym=True)
    for request in (urls, urls[:1]):
        turn = engine.chat(request)
        assert turn[1].count(IMAGE) == 2700 * len(request)
        metrics = wrong_then_right(model, engine, [turn], engine.saw())
        assert metrics == {"geometry_reproduced": len(request), "repaired": len(request)}


def test_a_second_image_after_a_shifted_prefix(model, engine):
    first, second = engine.chat([url(480, 640, 3)]), engine.chat([url(768, 1024, 4), url(768, 1024, 5)])
    turns = [first, (second[0], [7, 8, 9, *second[1]], second[2])]
    assert wrong_then_right(model, engine, turns, engine.saw(-2) + engine.saw())["geometry_reproduced"] == 3


@BOTH_WAYS
def test_two_sizes_in_one_turn(model, engine, deduplicated):
    turn = engine.chat([url(480, 640, 6), url(640, 480, 7)])
    with stock(), pytest.raises(ValueError, match="Unable to convert"):
        gym(model, engine, [turn], deduplicated)
    assert same(gym(model, engine, [turn], deduplicated)[0], engine.saw())


def test_an_agent_swaps_in_an_image_of_the_same_size(model, engine):
    turn = engine.chat([url(480, 640, 8)])
    wrong_then_right(model, engine, [turn], engine.saw(), deduplicated=True, requested=[url(480, 640, 9)])


@BOTH_WAYS
@pytest.mark.parametrize("source", [data_url(phone_photo(), "jpeg"), data_url(logo())], ids=["phone photo", "logo"])
def test_equal_counts_hide_other_pixels(model, engine, source, deduplicated):
    turn = engine.chat([source])
    assert wrong_then_right(model, engine, [turn], engine.saw(), deduplicated=deduplicated)["repaired"] == 1


def test_a_worker_with_an_engine_must_capture(engine):
    def ask():
        with job.local_ray():
            liveness.require_in("generation", [job.LocalWorker(llm=engine.llm)], [], in_vllm=True)

    ask()
    with stock(), pytest.raises(UnsupportedUpstreamError, match="vllm-capture is off"):
        ask()


def test_deduplicated_rollouts_are_repaired(model, engine):
    turn = engine.chat([url(768, 1024, 1), url(768, 1024, 2)])
    wrong_then_right(model, engine, [turn], engine.saw(), deduplicated=True)


@BOTH_WAYS
def test_a_grid_that_has_a_twin_is_known_from_the_ids(model, engine, deduplicated):
    draw = random.Random(0)
    for seed in range(3):
        sizes = [(side, side) for side in draw.choices([640, 800, 1024], k=2)]
        turn = engine.chat([url(*size, 20 + 2 * seed + index + 10 * deduplicated) for index, size in enumerate(sizes)])
        first = turn[1].index(job.CLOSE) - turn[1].index(job.OPEN) - 1
        assert len(candidates(sizes[0], first, ImageSettings())) == 2
        images, metrics = gym(model, engine, [turn], deduplicated)
        assert same(images, engine.saw()) and metrics == {"geometry_reproduced": 2, "repaired": 2}


def test_a_local_file_is_as_nemo_rl_sent_it(model, engine, tmp_path):
    (path := tmp_path / "phone.jpg").write_bytes(phone_photo())
    utils = job.rl("data.multimodal_utils")
    turn = engine.chat([utils.image_to_data_url(utils.resolve_to_image(str(path)))])
    data = job.train_data([job.gym_rollout([turn], prompt=job.gym_prompts([str(path)], 1)[0])])
    images = job.forward(model, job.sent(engine.policy, data)).images
    assert engine.saw()[0].shape == (3, 480, 640) and same(images, engine.saw())


def test_static_tiles_are_cut_as_vllm_cut_them(model, tmp_path):
    tiling, processor = Engine(vllm_checkpoints.write_checkpoint(tmp_path, dynamic=False)), type(job.NANO)()
    processor.image_processor = SimpleNamespace(model_input_names=["pixel_values"], use_thumbnail=True)
    policy = tiling.start(processor=processor, gym=True)
    urls, ids, response = tiling.chat([url(400, 900), url(300, 300)])
    expected = [tile for each in tiling.core.requests[-1].mm_features for tile in vllm_engine.tower_input(each.data)]
    data = job.train_data([[job.message(ids, images=urls, processor=processor), job.message(response, "assistant")]])
    assert len(expected) > 2 and same(job.forward(model, job.sent(policy, data)).images, expected)
    stock_is_right = same(job.NANO([photo(300, 300)], "<image>")["pixel_values"], expected[-1:])  # it is one tile
    assert job.step(policy, data) == {"geometry_reproduced": 2, "repaired": 1 if stock_is_right else 2}
