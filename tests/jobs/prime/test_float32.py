"""Whole Prime-RL jobs on the toy Super 3.5, in float32, where any other picture shows."""

import json

import pytest
import torch
from safetensors.torch import load_file

from nemo_automodel_patch.checkpoint import convert_checkpoint
from nemo_automodel_patch.cli.main import main
from tests.jobs.prime import environments
from tests.jobs.prime.job import OWN_CLASS, REPORT, STOCK
from tests.jobs.prime.rollouts import KINDS, STEPS
from tests.support.processes import run

pytestmark = pytest.mark.jobs
SERVED = "super", "float32", {}
EXACT, WRONG = 1e-9, 1e-5
WRONG_ON_STOCK = ["rotated", "transparent", "color-key", "page"]
ONE_BY_ONE = [[kind] for kind in ("healthy", *WRONG_ON_STOCK, "shrunk")]
UNLIKE = ["mixed", "|", "healthy"]  # three images on one rank, and one on the other


def assert_exact(job):
    kinds = {kind for step in job.steps for kind in step} - {"|", job.spoiled}
    assert job.mismatch().keys() == kinds and max(job.mismatch().values()) < EXACT, job.mismatch()


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.fixture(scope="module")
def whole(new_job):
    return new_job("eight steps", STEPS, options={"ckpt": {"interval": 4}}).train()


@pytest.fixture(scope="module")
def on_stock(new_job):
    return new_job("its own class on stock", ONE_BY_ONE, ranks=1, variables=OWN_CLASS | STOCK).run()


def test_eight_steps_on_two_ranks_train_on_what_vllm_saw(whole):
    assert_exact(whole)
    assert len(whole.metric("optim/grad_norm")) == 8 and whole.mismatch().keys() == KINDS.keys()
    held = [[sum(rank) for rank in step] for step in whole.images_by_rank()]
    assert [0, 1] in held and [4, 0] in held and [0, 0] in held and any(0 < one != other > 0 for one, other in held)

    first, last = (weights(whole.folder / "broadcasts" / step) for step in ("step_0", "step_8"))
    assert not torch.equal(first["mlp1.1.weight"], last["mlp1.1.weight"])  # so vLLM's features went stale
    assert whole.metric("images/geometry_reproduced") == [13, 1, 5, 0, 7, 6, 4, 13]
    assert whole.metric("images/repaired") == [8, 1, 4, 0, 4, 2, 0, 8]
    assert set(whole.metric("images/protected")) == {1} and set(whole.metric("images/masked")) == {0}
    assert "prime-rl-model is live" in whole.log and "Prime-RL: PROTECTED" in whole.log
    assert whole.metric("logprob_error/stands_out") == [0] * 8 and "log-prob" not in whole.log
    for name, steps in (("media", 7), ("repaired", 6)):
        assert whole.metric(f"logprob_error/{name}") == pytest.approx([1] * steps, abs=1e-5)


def test_a_job_resumes(new_job, whole):
    resume = {"resume": {"dir": str(whole.folder / "checkpoints/step_4")}}
    job = new_job("resumed", [["mixed", "rotated"]], first_step=5, options=resume).train()
    assert_exact(job)
    saved, resumed = (weights(each.folder / "broadcasts/step_4") for each in (whole, job))
    torch.testing.assert_close(resumed, saved, rtol=0, atol=0)


def test_the_tools_read_what_the_job_wrote(whole, server, on_stock, tmp_path, capsys):
    trained = weights(whole.folder / "broadcasts/step_8")
    for source in ("checkpoints/step_8", "weights/step_8", "broadcasts/step_8"):
        convert_checkpoint(whole.folder / source, tmp_path / source, "hf", base=server.checkpoint)
        converted = weights(tmp_path / source)
        assert converted.keys() == weights(server.checkpoint).keys()
        for name, tensor in trained.items():  # Prime-RL saves its weights in bfloat16
            assert torch.equal(converted[name].bfloat16(), tensor.bfloat16()), name

    for job, steps in ((whole, 8), (on_stock, 5)):
        main(["diagnose", "--json", str(job.folder)])
        report = json.loads(capsys.readouterr().out)
        assert [step["step"] for step in report["steps"]] == list(range(1, steps + 1))
        assert report["rows"] == len(job.samples())
    found = {kind: figures["mismatch_kl"] for kind, figures in report["by"]["agent"].items()}
    assert found == pytest.approx(on_stock.mismatch(), rel=1e-3, abs=1e-12)


def test_doctor_protects_an_environment_without_automodel(venvs, tmp_path):
    doctor = [environments.python(venvs, "trainer"), "-m", "nemo_automodel_patch", "doctor", "--json"]
    report = json.loads(run(doctor, env={"PYTHONPATH": ""}, cwd=tmp_path).stdout)
    assert report["protected"] and report["versions"]["nemo-automodel"] is None
    assert report["location"].startswith(str(venvs))


def test_a_lora_is_broadcast_under_the_released_names_and_merges(new_job, server, tmp_path):
    lora = {"rank": 4, "alpha": 8, "target_modules": ["q_proj", "in_proj", "up_proj", "experts"]}
    job = new_job("LoRA", [["mixed", "text"]], ranks=1, model={"lora": lora}).train()
    assert_exact(job)
    convert_checkpoint(job.folder / "broadcasts/step_1", tmp_path / "merged", "hf", merge=True)
    adapter, base, merged = map(weights, (job.folder / "broadcasts/step_1", server.checkpoint, tmp_path / "merged"))
    modules = {name.partition(".lora_")[0] for name in adapter}
    assert len(modules) == 2 + 1 + 2 * (1 + 2 * 4)
    for module in modules:
        update = 2 * adapter[f"{module}.lora_B.weight"] @ adapter[f"{module}.lora_A.weight"]
        torch.testing.assert_close(merged[f"{module}.weight"], base[f"{module}.weight"] + update)


def test_context_parallelism_with_a_tower_that_trains(new_job):
    parts = {"vision_encoder_attr": "model.vision_model", "language_model_attr": "model.language_model"}
    model = {"cp": 2, "cp_style": "ulysses", "vlm": parts | {"freeze_vision_encoder": False}}
    job = new_job("context parallel", [["mixed", "rotated", "spelled"], ["text"], ["healthy"]], model=model).train()
    assert_exact(job)
    assert job.metric("images/geometry_reproduced") == [4, 0, 1]  # both ranks hold each image


def test_a_sample_that_cannot_be_repaired_is_masked_until_there_are_too_many(new_job):
    steps = [["text", "rotated", "|", "healthy", "shrunk"], ["text", "|", "shrunk"]]
    job = new_job("masking", steps, spoiled="shrunk", variables={"NEMO_AUTOMODEL_PATCH_MAX_MASKED": "0.25"}).run()
    assert_exact(job)
    assert (job.metric("images/masked_samples"), job.metric("images/masked")) == ([1], [4])
    assert job.status == 1 and "Masked out of the loss: sample 0 of micro-batch 0 on data rank 1" in job.log
    assert job.log.count("AlignmentError: 1 of 2 samples cannot be trained") == 2  # on both ranks


def test_prime_rls_own_class_is_corrected(new_job):
    kinds = [kind for kind in KINDS if kind != "spelled"]  # that class takes every <image> token for a placeholder
    assert_exact(new_job("its own class", [kinds, UNLIKE, ["text", "|", "page"]], variables=OWN_CLASS).train())


def test_report_mode_trains_as_stock_does_and_counts(new_job, on_stock):
    job = new_job("report mode", ONE_BY_ONE, ranks=1, variables=OWN_CLASS | REPORT).run()
    assert job.samples() == on_stock.samples() and "refuses these sizes" in job.log
    assert job.metric("images/would_repair") == [0, 1, 1, 1, 1] and set(job.metric("images/protected")) == {0}
    healthy, *wrong = job.metric("logprob_error/media")
    assert healthy < 1 + WRONG and min(wrong) > 1.005


def test_control_stock_has_no_model(new_job):
    job = new_job("stock", [["healthy"]], ranks=1, variables=STOCK).run()
    assert job.status == 1 and "contains custom code" in job.log and not job.samples()


def test_control_stock_trains_on_other_pictures_and_stops_at_a_shrunk_one(on_stock):
    found = on_stock.mismatch()
    assert found["healthy"] < EXACT and all(found[kind] > WRONG for kind in WRONG_ON_STOCK), found
    assert on_stock.status == 1 and "refuses these sizes" in on_stock.log


def test_control_ranks_with_unlike_images_need_the_fsdp_opt_in(new_job):
    variables = OWN_CLASS | {"JOB_WITHOUT_OPT_IN": "1"}
    job = new_job("no opt-in", [UNLIKE], variables=variables, options={"dist_timeout_seconds": 30})
    assert job.run().status != 0 and "IMAGES" in job.log and not job.metric("optim/grad_norm")
