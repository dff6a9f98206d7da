"""NeMo-RL's own recipes, run for one step by its own loops. Needs its checkout, and vLLM."""

import pytest
import torch

from nemo_automodel_patch import settings
from tests.support import recipe_run
from tests.support.omni import stock
from tests.support.vllm_checkpoints import write_checkpoint
from tests.support.vllm_engine import start, tower_input
from tests.support.vllm_images import data_url, logo, phone_photo, url

FOLDER = recipe_run.recipes()
RECIPES = sorted(path for path in FOLDER.glob("*nemotron*omni*.yaml") if "video" not in path.name) if FOLDER else []
pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not RECIPES, reason="needs NeMo-RL's checkout")]

PROMPTS = {
    "healthy": [url(480, 640)],
    "shrunk": [url(1024, 1280, 1), url(1024, 1280, 2)],
    "rotated": [data_url(phone_photo(), "jpeg")],
    "transparent": [data_url(logo())],
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("checkpoint"))
    return start(folder, max_model_len=recipe_run.LENGTH, mm_processor_cache_gb=0)


def images_of(shard, row):
    """As a worker takes them."""
    media = shard.select_indices([row]).get_multimodal_dict(as_tensors=True)
    if media["pixel_values"] is None:
        return []
    return [
        each[:, :high, :wide] for each, (high, wide) in zip(media["pixel_values"], media["imgs_sizes"], strict=True)
    ]


def is_as_generated(run, shard, row):
    ours, ids = images_of(shard, row), shard["input_ids"][row].tolist()
    for request in (each for each in run.core.requests if each.mm_features):
        theirs = [tower_input(feature.data)[0] for feature in request.mm_features]
        if ids[: len(request.prompt_token_ids)] == request.prompt_token_ids and len(ours) == len(theirs):
            pairs = zip(ours, theirs, strict=True)
            if all(a.shape == b.shape and torch.allclose(a.float(), b, rtol=2**-7, atol=1e-4) for a, b in pairs):
                return True
    return False


def rows(run, only=None):
    """For each row that was sent to the policy or a teacher, whether it has the generator's ids and pixels."""
    shards = [shard for method, shard in run.received if only in (None, method)]
    return [is_as_generated(run, shard, row) for shard in shards for row in range(shard.size)]


@pytest.mark.parametrize("recipe", RECIPES or [None], ids=lambda path: path and path.stem)
def test_the_learner_gets_what_vllm_used_or_in_report_mode_what_stock_gives(recipe, engine, model, tmp_path, request):
    def run():
        settings.set_job("")
        return recipe_run.Run(recipe, PROMPTS.values(), engine, tmp_path, model)

    with stock():
        before = run()
    assert sum(rows(before, "train")) == recipe_run.COPIES  # the healthy prompt's

    after = run()
    assert len(rows(after)) >= 16 and all(rows(after))
    assert [after.metrics[f"images/{name}"] for name in ("repaired", "count_matched", "protected")] == [8, 0, 1]
    assert sum(shard["sample_mask"].sum() for method, shard in after.received if method == "train") == 8
    if "automodel" not in recipe.name:
        fields = [{(method, *sorted(shard)) for method, shard in each.received} for each in (before, after)]
        assert fields[0] == fields[1]

    counted = request.getfixturevalue("report_mode")
    reported = run()
    torch.testing.assert_close(reported.trained_rows(), before.trained_rows(), rtol=0, atol=0)
    torch.testing.assert_close(reported.logits, before.logits, rtol=0, atol=0)
    assert bool(reported.logits) == ("automodel" in recipe.name)
    assert [reported.metrics[f"images/{name}"] for name in ("would_repair", "would_refuse", "protected")] == [8, 0, 0]
    shrunk = "resized" if reported.config.env.get("should_use_nemo_gym") else "too-long"
    found = {cause: number for (_, kind, cause), number in counted.items() if kind == "image"}
    assert found == {shrunk: 4, "transposed": 2, "processed-differently": 2}
