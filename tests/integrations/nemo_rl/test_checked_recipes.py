"""NeMo-RL's own Qwen and Gemma recipes for images, run for one step by its own loop. Needs its checkout, and vLLM."""

import pytest
import torch

from tests.support import nemo_rl_job as job
from tests.support import recipe_run, vllm_engine
from tests.support.nemo_rl_checked import KINDS, Checkpoint
from tests.support.omni import stock
from tests.support.vllm_images import data_url, logo, phone_photo, url

FOLDER = recipe_run.recipes()
RECIPES = [(kind, path) for kind in KINDS for path in sorted(FOLDER.glob(f"*-{kind}-*.yaml"))] if FOLDER else []
pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not RECIPES, reason="needs NeMo-RL's checkout")]

PROMPTS = [[url(48, 64)], [url(100, 60, 1), url(60, 100, 2)], [data_url(phone_photo(), "jpeg")], [data_url(logo())]]


def as_generated(run):
    """For each row that was trained on, whether it has the ids and the pixels of a request to vLLM's model."""
    found = []
    for shard in (shard for method, shard in run.received if method == "train"):
        for row, ids in enumerate(shard["input_ids"].tolist()):
            ours = shard["pixel_values"].slice([row]).as_tensor().flatten()
            found.append(any(agree(request, ids, ours) for request in run.core.requests))
    return found


def agree(request, ids, pixels):
    theirs = torch.cat([feature.data.get_data()["pixel_values"] for feature in request.mm_features]).flatten()
    return ids[: len(request.prompt_token_ids)] == request.prompt_token_ids and torch.equal(theirs.to(pixels), pixels)


@pytest.mark.parametrize(("kind", "recipe"), RECIPES or [(None, None)], ids=lambda each: getattr(each, "stem", ""))
def test_the_learner_gets_what_vllm_used(kind, recipe, tmp_path, monkeypatch, warnings):
    checkpoint = Checkpoint(kind, tmp_path / "checkpoint")
    options = {"mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"image": 2, "video": 0}}
    engine = vllm_engine.start(checkpoint.folder, max_model_len=recipe_run.LENGTH, **options)
    monkeypatch.setattr(job, "NANO", checkpoint.processor)
    monkeypatch.setattr(recipe_run, "SMALL", [*recipe_run.SMALL, f"policy.model_name={checkpoint.folder}"])
    with stock():
        before = recipe_run.Run(recipe, PROMPTS, engine, tmp_path)
    assert sorted(as_generated(before)) == [False] * 4 + [True] * 4

    after = recipe_run.Run(recipe, PROMPTS, engine, tmp_path)
    assert as_generated(after) == [True] * 8 and not warnings()
    assert (after.metrics["images/repaired"], after.metrics["images/count_matched"]) == (4, 10)
    fields = [{(method, *sorted(shard)) for method, shard in run.received} for run in (before, after)]
    assert fields[0] == fields[1]
