"""docs/cluster.md from its second step on, as it is written. The fixture `container` has run the first."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs import shipped
from tests.jobs.judging import STEPS, assert_protected, assert_wrong, encoder_gaps
from tests.support import manual
from tests.support.processes import ROOT

pytestmark = [pytest.mark.jobs, pytest.mark.timeout(0)]

LEARNERS = {"AutoModel": shipped.AUTOMODEL_CLEVR, "Megatron": shipped.MEGATRON_CLEVR}
FAULTY_IN_A_STEP = 8  # four rollouts each of a turned and of a transparent picture


def test_the_environments_are_apart_and_lack_what_the_container_lacks(new_job):
    job, packages = new_job(shipped.AUTOMODEL_CLEVR), "nemo_automodel vllm nemo_gym megatron.bridge cv2 av"
    code = "import importlib.util as u, sys; print(*(name for name in sys.argv[1:] if u.find_spec(name)), end=';')"
    pythons = ["uv run", "python-DTensorPolicyWorkerV2", "python-VllmGenerationWorker", "python-MegatronPolicyWorker"]
    job.run("\n".join(f'{python} -c "{code}" {packages} nemo_automodel_patch' for python in pythons))
    assert job.log == ";nemo_automodel;vllm;megatron.bridge;"


@pytest.mark.parametrize(
    ("recipe", "not_run"),
    [(shipped.AUTOMODEL_MMPR, "torch_mm"), (shipped.VIDEO, "Megatron as the learner")],
    ids=["pictures", "video"],
)
def test_doctor_and_parity_prove_the_stack_before_any_job_has_run(container, new_job, recipe, not_run):
    container.restore_vllm()
    job = new_job(recipe)
    (job.folder / "prove.sh").write_text(manual.blocks("cluster", "bash")[1])
    job.run(f"{ROOT}/scripts/isolated bash -e prove.sh")
    assert job.status == 3 and "PREDICTED: full protection" in job.log, job.log[-4000:]
    verdict = " ".join(job.log.partition("Verdict: no difference in what could be compared.")[2].split())
    assert "Not compared: The recipe asks for" in verdict and not_run in verdict


@pytest.mark.parametrize("learner", LEARNERS)
def test_report_mode_gives_stocks_dumps_and_enforcing_gives_the_healthy_error(learner, new_job, train):
    _, _, reports, enforces = manual.blocks("cluster", "bash")
    preamble = "".join(reports.splitlines(keepends=True)[:-1])
    reported, enforced = new_job(LEARNERS[learner], "report"), new_job(LEARNERS[learner], "enforce")
    with ThreadPoolExecutor() as pool:
        pool.submit(reported.run, reports)
        pool.submit(enforced.run, preamble + enforces)
        (stock,) = train(LEARNERS[learner], "stock")
    reported.assert_ended_well()
    enforced.assert_ended_well()

    assert_wrong(stock, "turned", "transparent")
    assert "nemo-automodel-patch" not in stock.log

    assert reported.dumps() == stock.dumps()
    assert reported.metric("grad_norm") == stock.metric("grad_norm")
    assert reported.metric("images/would_repair") == [FAULTY_IN_A_STEP] * STEPS
    assert reported.metric("images/would_refuse") == reported.metric("images/protected") == [0] * STEPS
    assert "this package failed" not in reported.log and "Even when enforced" not in reported.log

    assert_protected(enforced)
    assert enforced.metric("images/repaired") == [FAULTY_IN_A_STEP] * STEPS
    # The AutoModel recipe freezes its tower, and the Megatron recipe trains it.
    assert len(encoder_gaps(enforced)) == {"AutoModel": 1, "Megatron": STEPS}[learner]
    live = {"AutoModel": "live in the driver and in 1 policy worker", "Megatron": "live in the driver; "}[learner]
    for job in (reported, enforced):
        assert f"nemo-automodel-patch is {live}" in job.log
        assert 0 < min(job.metric("images/encoder_gap")) <= max(job.metric("images/encoder_gap")) < 0.02
