"""Run by torchrun: rank 1 meets a mismatch while rank 0 waits for it in a collective."""

import os
import sys

import tests.support.short_lived  # noqa: F401
from tests.support.fsdp_jobs import Job, loss_of, microbatch, sharded
from tests.support.omni import framed, rows
from tests.support.ranks import join

rank = int(os.environ["RANK"])
device = join(rank, 2, sys.argv[1], seconds=3600)
model, inputs = sharded(Job(), device), microbatch(1, 0, device)
if rank == 1:
    inputs["input_ids"] = rows(framed(3)).to(device)
loss_of(model, inputs).backward()
