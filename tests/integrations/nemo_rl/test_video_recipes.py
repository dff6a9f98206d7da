"""NeMo-RL's two video recipes, run for one step on real files, with its own loader in vLLM's front end."""

import importlib.util
import json
import os
from unittest import mock

import pytest
import torch

from tests.support import nemo_rl_job as job
from tests.support import nemo_rl_media, recipe_run, vllm_engine, vllm_media
from tests.support.media_files import VIDEOS
from tests.support.omni import stock

FOLDER = recipe_run.recipes()
RECIPES = sorted(FOLDER.glob("*omni*video*.yaml")) if FOLDER and importlib.util.find_spec("torchcodec") else []
pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not RECIPES, reason="needs NeMo-RL's checkout, and torchcodec")]

FILES = ["mp4", "mp4 at 29.97 a second, of odd length", "mp4 with a variable frame rate", "webm"]


class VideoRun(recipe_run.Run):
    def _gym_dataset(self):
        job.rl("models.generation.vllm.config").materialize_vllm_video_config(self.config.policy, self.config.data)
        self.config.data["default"]["video_target_num_patches"] = 4 * vllm_media.TARGET_PATCHES
        agent, rows = {"agent_ref": {"type": "responses_api_agents", "name": "mcqa_simple_agent"}}, []
        for number, name in enumerate(self.prompts):
            (path := self.folder / f"{number}.{name.split()[0]}").write_bytes(VIDEOS[name]())
            content = [{"type": "input_video", "video_url": {"url": str(path)}}]
            rows.append({"responses_create_params": {"input": [{"role": "user", "content": content}]}} | agent)
        (self.folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows * 4)))
        self.config.data["train"] = {"data_path": str(self.folder / "train.jsonl")}
        return job.rl("data.utils").setup_response_data(job.NANO, self.config.data, env_configs=None)[0]

    async def _agent(self, row):
        (part,) = row["responses_create_params"]["input"][0]["content"]
        with open(part["video_url"]["url"].removeprefix("file://"), "rb") as file, recipe_run.ENGINE:
            output, _ = vllm_media.chat(self.llm, self.core, "video", file.read())
        tokens = {"prompt_token_ids": list(output.prompt_token_ids), "generation_token_ids": [5]}
        response = {"output": [{"role": "assistant", "generation_log_probs": [0.0], **tokens}]}
        return row, {"responses_create_params": row["responses_create_params"], "response": response, "reward": 1.0}


def rows(run):
    """For each row that was trained on, whether it has the ids and the frames of one of vLLM's requests."""
    made = [(each.prompt_token_ids, vllm_media.tower_frames(each.mm_features[0].data)) for each in run.core.requests]
    found = []
    for shard in (shard for method, shard in run.received if method == "train"):
        for row in range(shard.size):
            ours = shard.select_indices([row]).get_multimodal_dict(as_tensors=True)["pixel_values"]
            same = (frames for ids, frames in made if shard["input_ids"][row, : len(ids)].tolist() == ids)
            found.append(ours is not None and any(torch.equal(ours, frames.to(ours)) for frames in same))
    return found


@pytest.mark.parametrize("recipe", RECIPES or [None], ids=lambda path: path and path.stem)
def test_the_learner_gets_vllms_frames_whatever_the_recipes_target(recipe, tmp_path, request):
    # NeMo-RL names its loader in the environment, which vLLM no longer reads once an engine has started.
    options = {"mm_processor_cache_gb": 0, "media_io_kwargs": {"video": {"video_backend": "nemotron_vl"}}}
    engine = vllm_engine.start(vllm_media.checkpoint(), max_model_len=recipe_run.LENGTH, **options)
    with mock.patch.dict(os.environ), mock.patch.object(job, "NANO", nemo_rl_media.processor()):
        loader = job.rl("models.generation.vllm.video_utils").register_torchcodec_vllm_video_loader
        loader(sampling_style="nemotron_vl", temporal_patch_size=2)
        with stock():
            before = VideoRun(recipe, FILES, engine, tmp_path)
            assert not any(rows(before))
        run = VideoRun(recipe, FILES, engine, tmp_path)
        assert rows(run) == [True] * 8 and run.metrics["images/protected"] == 1
        assert (run.metrics["videos/geometry_reproduced"], run.metrics["videos/count_matched"]) == (8, 0)

        request.getfixturevalue("report_mode")
        reported = VideoRun(recipe, FILES, engine, tmp_path)
    torch.testing.assert_close(reported.trained_rows(), before.trained_rows(), rtol=0, atol=0)
    assert (reported.metrics["videos/would_repair"], reported.metrics["videos/would_refuse"]) == (8, 0)
