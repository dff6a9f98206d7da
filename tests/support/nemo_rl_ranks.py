"""Rank 0 has a healthy image, and rank 1 has none, or one that does not fit in a masked row."""

import os

import torch.distributed as dist

import nemo_automodel_patch
from nemo_automodel_patch import settings
from tests.support import fsdp_jobs
from tests.support import nemo_rl_job as job
from tests.support.omni import framed
from tests.support.ranks import Collectives
from tests.support.vllm_images import photo


def collectives(device, cases, log=None):
    calls = []
    for case in cases:
        os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
        os.environ[settings.FSDP_VISION] = str(int("opted in" in case))
        if case == "stock":
            nemo_automodel_patch.revert()
        policy, second = job.gym_policy(), {"ids": [5]}
        if case == "masked":
            second = {"ids": framed(7), "images": [photo(480, 640)]}
        prompts = job.message(framed(300), images=[photo(480, 640)]), job.message(**second)
        logs = [[prompt, job.message([6], "assistant")] for prompt in prompts]
        data = job.sent(policy, job.train_data(logs, masked=[1] * (case == "masked"))).select_indices([dist.get_rank()])
        sharded = fsdp_jobs.Job("plain", frozen=("sound_encoder", "sound_projection"), opt_in=None)
        model = fsdp_jobs.build(sharded).to(device)
        fsdp_jobs.wrap(model, sharded, device)
        with Collectives(log) as seen:
            job.model_forward(model, data).logits.float().mean().backward()
        calls.append(seen.calls)
    return calls
