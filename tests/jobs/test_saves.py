"""A job saves, resumes, and leaves a checkpoint that vLLM serves."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.jobs import shipped
from tests.jobs.judging import HEALTHY, assert_protected, encoder_gaps
from tests.support.processes import ROOT
from tests.support.reference import IMAGE, IMAGE_END, IMAGE_START

pytestmark = [pytest.mark.jobs, pytest.mark.timeout(0)]

SAVES = {"checkpointing.enabled": True, "checkpointing.metric_name": None}
TRAINS_THE_TOWER_ON_TWO_RANKS = {
    "policy.dtensor_cfg.expert_parallel_size": 2,
    "policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower": False,
}
CONVERT = "python-DTensorPolicyWorkerV2 -m nemo_automodel_patch convert checkpoints/step_2 served --to hf --verify"
NEMO_RLS_CONVERTER = (
    "python-MegatronPolicyWorker examples/converters/convert_megatron_to_hf.py --config checkpoints/step_2/config.yaml "
    "--megatron-ckpt-path checkpoints/step_2/policy/weights/iter_0000000 --hf-ckpt-path served "
    "--no-strict"  # Megatron-Bridge leaves out the toy's `summary_idxs`, a constant that vLLM does not load
)


def error_when_served(job, checkpoint, row):
    """The log-prob error between a checkpoint in vLLM, and what the job's vLLM gave one of its rows with a picture."""
    length, ids = row["input_lengths"], row["token_ids"]
    first, last = ids.index(IMAGE_START), ids.index(IMAGE_END)
    number = re.search(r"(\d+)\(", job.text_of(ids))[1]
    (picture,) = (job.dataset / "MMPR-Tiny/images").glob(f"{number}-*")
    words = [ROOT / "scripts/isolated", "python-VllmGenerationWorker", Path(__file__).with_name("served.py")]
    words += [checkpoint, picture, json.dumps([*ids[:first], IMAGE, *ids[last + 1 : length]])]
    job.run(f"VLLM_ENABLE_V1_MULTIPROCESSING=0 {shlex.join(map(str, words))}").assert_ended_well()
    served = np.array(json.loads(re.search(r"^LOG-PROBS (.*)", job.log, re.MULTILINE)[1]))
    differences = served - row["generation_logprobs"][:length]
    return np.exp(abs(differences[np.flatnonzero(row["token_loss_mask"])])).mean()


def assert_served(job, convert, third_step):
    """The third step was sampled from the weights that the second had saved, and not from the base's."""
    job.run(f"source $SHARED/patch.sh && {convert}").assert_ended_well()
    row = max(third_step[:4], key=lambda row: sum(row["token_loss_mask"]))
    assert error_when_served(job, "served", row) < HEALTHY < error_when_served(job, job.model, row)


def prompts_of(job, rows):
    return [job.text_of(row["token_ids"]).partition("?")[0] for row in rows]


def test_an_automodel_job_with_a_trainable_tower_resumes_and_its_save_is_served(train):
    (job,) = train(shipped.AUTOMODEL_MMPR.but(SAVES | TRAINS_THE_TOWER_ON_TWO_RANKS, gpus=2), "enforce")
    assert_protected(job)
    assert len(encoder_gaps(job)) >= 3  # at every refit
    third_step = job.dumps()[3]

    shutil.rmtree(job.folder / "checkpoints/step_3")  # as if the job had been stopped before its end
    job.train("enforce").assert_ended_well()
    assert_protected(job, steps=[3])
    assert prompts_of(job, job.dumps()[3]) == prompts_of(job, third_step)
    assert_served(job, CONVERT, third_step)


def test_a_megatron_jobs_save_is_served(train):
    """It is not resumed: Megatron loads an optimiser's state only with Transformer Engine or Apex."""
    (job,) = train(shipped.MEGATRON_CLEVR.but(SAVES), "enforce")
    assert_protected(job)
    assert_served(job, NEMO_RLS_CONVERTER, job.dumps()[3])
