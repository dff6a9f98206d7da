"""Two training steps on FSDP ranks, once with a probe before each and once without."""

import torch
import torch.distributed as dist

from nemo_automodel_patch.families.registry import family_of_model
from nemo_automodel_patch.integrations.automodel.probe import encode_probe
from nemo_automodel_patch.rollout import ImageSettings
from tests.support import fsdp_jobs
from tests.support.ranks import Collectives


def probe(model):
    return encode_probe(model, family_of_model(model), ImageSettings(), with_noise=True)


def with_and_without(device, job):
    found = {"unsharded features": probe(fsdp_jobs.build(job)).features, "runs": []}
    for probing in (True, False):
        model = fsdp_jobs.sharded(job, device)
        optimiser, calls = fsdp_jobs.OnShards(model), []
        torch.manual_seed(0)
        for step in range(2):
            if probing:
                with Collectives() as seen:
                    result = probe(model)
                if step == 0:
                    found |= {"features": result.features, "noise": result.noise, "probe's collectives": seen.calls}
            with Collectives() as seen:
                fsdp_jobs.loss_of(model, fsdp_jobs.microbatch(1, dist.get_rank(), device)).backward()
            optimiser.step(), optimiser.zero_grad()
            calls += seen.calls
        found["runs"].append({"collectives": calls, "state": fsdp_jobs.snapshot(model) | {"": torch.get_rng_state()}})
    return found
