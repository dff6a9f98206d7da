"""Each later change of NeMo-RL's, edited into its real August tree, with a real vLLM engine."""

import asyncio
import io

import pytest
from PIL import Image

from tests.integrations.nemo_rl import test_video_and_sound as video
from tests.integrations.nemo_rl.test_plain import images_in
from tests.integrations.nemo_rl.test_reports import Engine, same
from tests.support import later_trees, nemo_rl_media, vllm_checkpoints
from tests.support import nemo_rl_job as job
from tests.support.later_trees import edited, needs_the_real_tree
from tests.support.media_files import frames
from tests.support.omni import framed, stock
from tests.support.vllm_images import logo, photo, url

pytestmark = [pytest.mark.vllm, needs_the_real_tree]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vllm_checkpoints.write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


def test_a_worker_that_reaches_its_engine_through_a_helper_trains(folder):
    async def rollout():
        engine = Engine(folder, asynchronous=True, max_model_len=1024)
        engine.start()
        batch = job.plain_prompts([([Image.open(io.BytesIO(logo())) for _ in range(2)], "w3")])
        await job.respond(engine.generation, batch)
        return engine, job.train_data(batch["message_log"])

    with edited(later_trees.engine_behind_a_helper):
        engine, data = asyncio.run(rollout())
        assert same(images_in(data), engine.saw())
        assert job.step(engine.policy, data) == {"pixels_verified": 2, "repaired": 2}


def test_our_repair_runs_where_upstreams_gives_up(folder):
    engine = Engine(folder, max_model_len=8192)
    turn = engine.chat([url(2160, 3840, 1), url(1754, 1240, 2), url(2160, 3840, 3)])
    with edited(later_trees.repair_that_gives_up):
        engine.start(gym=True)
        with stock():
            assert job.gym_rollout([turn])[0]["mask_sample"]
        log = job.gym_rollout([turn])
        assert "mask_sample" not in log[0]
        assert same(images_in(job.train_data([log])), engine.saw())


def test_what_neither_can_repair_is_masked_as_on_stock():
    with edited(later_trees.repair_that_gives_up):
        policy = job.gym_policy()
        data = job.train_data([job.gym_rollout([([url(480, 640)], framed(7), [6])])])
        assert job.step(policy, data) == {"masked": 1, "masked_samples": 1} and not data["sample_mask"].any()


@pytest.mark.usefixtures("local_actors")
def test_video_is_sealed_whatever_its_module_is_called(tmp_path):
    ids, expected = video.generated(frames(4))
    with edited(later_trees.video_module_renamed):
        policy = video.begin(job.MEGATRON | video.VIDEO)
        log = nemo_rl_media.video_rollout(nemo_rl_media.video_prompt(frames(4), tmp_path, 96), ids)
        metrics, sent = video.step(policy, job.train_data([log]))
    assert metrics == {"videos/geometry_reproduced": 1, "videos/repaired": 1}
    assert same(list(sent["pixel_values"].as_tensor()), list(expected))


def test_mixed_sizes_pass_upstreams_count_of_patches(folder):
    engine = Engine(folder)
    with edited(later_trees.mixed_sizes_kept_apart):
        policy, batch = engine.start(), job.plain_prompts([([photo(768, 1024), photo(640, 480)], "w3")])
        job.respond(engine.generation, batch)
        data = job.train_data(batch["message_log"])
        assert same(images_in(data), engine.saw()) and job.step(policy, data) == {"pixels_verified": 2}
