"""A step of Prime-RL's trainer: what is stopped, masked and counted."""

import math
from types import SimpleNamespace

import pytest
import torch

from nemo_automodel_patch import AlignmentError, status
from nemo_automodel_patch.errors import UnsupportedUpstreamError
from tests.support.prime_stand_in import PROCESSOR, OwnAdapter, QwenAdapter, micro_batch
from tests.support.vllm_images import data_url, logo, phone_photo, url

HEALTHY, ROTATED = (url(480, 640), 300), (data_url(phone_photo(), "jpeg"), 300)
MISCOUNTED, DAMAGED = (url(480, 640), 301), (data_url(logo()[:300]), 256)
NOTHING = dict.fromkeys(["pixels_verified", "geometry_reproduced", "count_matched", "repaired", "masked"], 0)
NOTHING |= {"masked_samples": 0, "protected": 0}


@pytest.fixture
def step(august, one_rank):
    """Runs Prime-RL's part of a step on these micro-batches, and returns our metrics with this prefix."""

    def run(*micro_batches, model_type="nemotron_h_omni", vlm=True, prefix="images/"):
        model = SimpleNamespace(config=SimpleNamespace(model_type=model_type), model=torch.nn.Module())
        august("trainer.model").get_model(SimpleNamespace(built=model, vlm=vlm))
        loader = august("trainer.rl.data").DataLoader()
        loader.micro_batches, loader.receiver = list(micro_batches), SimpleNamespace(data_rank=0)
        adapter = OwnAdapter() if "omni" in model_type else QwenAdapter()
        for batch in loader.get_batch():
            if batch["mm_refs"]:
                august("trainer.multimodal").materialize_mm_refs(batch["mm_refs"], PROCESSOR, adapter)
            scores = batch.get("learner", batch["inference_logprobs"]), batch["inference_logprobs"]
            august("trainer.rl.loss").compute_loss(*(each[0].split(batch["sequence_lengths"]) for each in scores))
        metrics = august("trainer.utils").Tensors().compute_stats()
        assert metrics.pop("loss/mean") == 0.5
        return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}

    return run


def test_the_metrics_count_the_images_that_train(step, warnings, caplog):
    caplog.set_level("INFO")
    filler = micro_batch([ROTATED])
    filler["loss_mask"][:] = False
    assert step(micro_batch([])) == NOTHING and "PROTECTED" not in warnings()
    found = step(micro_batch([HEALTHY, ROTATED], [], [ROTATED]), filler)
    assert found == NOTHING | {"geometry_reproduced": 3, "repaired": 2, "protected": 1} and "PROTECTED" in warnings()


def test_the_log_prob_error_is_logged_for_media_repaired_media_and_text(step, warnings):
    batch = micro_batch([HEALTHY], [ROTATED], [], [])
    batch["learner"] = batch["inference_logprobs"].masked_scatter(
        batch["loss_mask"], torch.tensor([-1.1, -1.3, -0.5, -9])
    )
    batch["rl_weights"] = (batch["learner"] != -9).float()  # another model wrote the last sample
    expected = {"media": (math.exp(0.1) + math.exp(0.3)) / 2, "repaired": math.exp(0.3), "text": math.exp(0.5)}
    assert step(batch, prefix="logprob_error/") == pytest.approx(expected | {"stands_out": 0})
    assert "log-prob" not in warnings()


def test_log_probs_of_an_unknown_form_stop_nothing(step, warnings):
    batch = micro_batch([HEALTHY])
    batch["learner"] = batch["inference_logprobs"].to("meta")
    assert step(batch, prefix="")["images/protected"] == 1 and "log-probs are NOT watched" in warnings()


def test_another_family_is_counted_too(step):
    found = step(micro_batch([HEALTHY, ROTATED]), model_type="qwen3_5")
    assert found == NOTHING | {"count_matched": 2, "repaired": 1, "protected": 1}


def test_a_job_without_images_gets_no_metrics(step):
    assert step(micro_batch([]), model_type="qwen3", vlm=None, prefix="") == {}


@pytest.mark.parametrize(("image", "code"), [(MISCOUNTED, "impossible-count"), (DAMAGED, "unreadable")])
def test_a_sample_that_cannot_be_repaired_stops_the_job(step, image, code):
    where = "1 of 3 samples .* sample 1 of micro-batch 1 on data rank 0, from 'maths'"
    with pytest.raises(AlignmentError, match=where) as caught:
        step(micro_batch([HEALTHY]), micro_batch([], [HEALTHY, image]))
    assert caught.value.code == code and caught.value.misfits[0].item == 1


def test_or_is_masked_within_the_limit(step, monkeypatch, warnings):
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_MAX_MASKED", "0.5")
    shared, alone = micro_batch([HEALTHY], [ROTATED, MISCOUNTED], [ROTATED]), micro_batch([DAMAGED])
    shared["ce_weights"] = torch.ones(shared["input_ids"].shape)
    first, second, _ = shared["sequence_lengths"]
    found = step(shared, alone)
    counted = {"geometry_reproduced": 2, "repaired": 1, "masked": 3, "masked_samples": 2, "protected": 1}
    assert found == NOTHING | counted and warnings().count("Masked out of the loss") == 2

    assert shared["loss_mask"].nonzero()[:, 1].tolist() == [first - 1, shared["input_ids"].shape[1] - 1]
    assert (shared["ce_weights"] == 0).nonzero()[:, 1].tolist() == list(range(first, first + second))
    assert torch.equal(shared["mm_token_type_ids"] == 1, shared["input_ids"] == 18)
    assert shared["mm_token_type_ids"].sum() == 600 and len(shared["mm_refs"].images) == 2
    assert alone["mm_refs"] is None and not alone["loss_mask"].any()
    with pytest.raises(AlignmentError, match=r"2 of 3 samples .* more than NEMO_AUTOMODEL_PATCH_MAX_MASKED=0.5"):
        step(micro_batch([DAMAGED], [MISCOUNTED], []))


def test_an_orchestrator_without_the_package_stops_the_job(step, monkeypatch):
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_MAX_MASKED", "1")
    with pytest.raises(UnsupportedUpstreamError, match="orchestrator's environment"):
        step(micro_batch([HEALTHY], settings=None))


def test_report_mode_masks_nothing(step, report_mode):
    unknown = micro_batch([(data_url(logo()), 256)], [ROTATED], settings=None)
    found = step(unknown, model_type="qwen3_5")
    assert found["would_refuse"] == 1 and unknown["loss_mask"].sum() == 2
    assert report_mode["refuse", "image", "unobserved"] >= 1
    assert step(micro_batch([ROTATED])) == NOTHING | {"geometry_reproduced": 1, "would_repair": 1, "would_refuse": 0}


def test_the_later_layouts_loader_is_left_alone(later):
    later("trainer.rl.data")
    assert status()["prime-rl-steps"].state == "not needed"
