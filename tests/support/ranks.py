"""Real ranks on loopback: gloo on the CPU, or NCCL where a test asks for GPUs. A hang is a failure."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# Forked from one server that has imported AutoModel, a rank starts in a tenth of a second instead of ten.
# That import touches CUDA, which does not survive a fork, so ranks on GPUs are spawned.
FORKED, SPAWNED = multiprocessing.get_context("forkserver"), multiprocessing.get_context("spawn")
FORKED.set_forkserver_preload(
    [
        "tests.conftest",
        "nemo_automodel.components.distributed.parallelizer",
        "nemo_automodel.components.moe.parallelizer",
        "nemo_automodel.components.models.nemotron_omni.model",
        "nemo_automodel_patch.cli.toy",
        "nemo_automodel_patch.model.composite",
        "timm",
        "torch.distributed.checkpoint",
        "transformers.models.parakeet.modeling_parakeet",
    ]
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class RanksFailed(AssertionError):
    pass


def join(rank, world, folder, seconds=120, cuda=False):
    """Joins the group through a file, so that no store listens on the network. Returns this rank's device."""
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if cuda else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=world, rank=rank)
    return device


def _rank(function, rank, world, folder, seconds, cuda, arguments):
    try:
        torch.save(function(join(rank, world, folder, seconds, cuda), **arguments), f"{folder}/result-{rank}")
        dist.barrier()
    except BaseException:  # a checkpoint's errors are no `Exception`
        Path(folder, f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def on_ranks(function, world=2, *, seconds=120, cuda=False, **arguments):
    """Each rank's result of `function(device, **arguments)`, which must be importable."""
    context = SPAWNED if cuda else FORKED
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_rank, args=(function, rank, world, folder, seconds, cuda, arguments))
            for rank in range(world)
        ]
        try:
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + 2 * seconds
            while (codes := [rank.exitcode for rank in ranks]) != [0] * world:
                if any(codes) or time.monotonic() > deadline:
                    errors = "\n".join(path.read_text() for path in sorted(Path(folder).glob("error-*")))
                    raise RanksFailed(f"exit codes {codes}\n{errors}")
                time.sleep(0.02)
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join()
        return [torch.load(f"{folder}/result-{rank}", weights_only=True) for rank in range(world)]


class Collectives(TorchDispatchMode):
    """Records each collective's name and the size of its first tensor, also in a file that outlives a crash."""

    def __init__(self, folder=None):
        super().__init__()
        self.calls, self._log = [], folder and Path(folder, f"collectives-{dist.get_rank()}")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented
        if function.namespace in ("c10d", "_c10d_functional") and "wait" not in function.name():
            first = args[0][0] if isinstance(args[0], list) else args[0]
            self.calls.append((function.name(), first.numel()))
            if self._log:
                with self._log.open("a") as log:
                    print(*self.calls[-1], file=log)
        return function(*args, **(kwargs or {}))


def assert_ranks_diverge(function, folder, **arguments):
    """The job must fail, and for this reason: at some point its two ranks issued different collectives."""
    try:
        on_ranks(function, seconds=15, log=str(folder), **arguments)
    except RanksFailed as failure:
        logs = [Path(folder, f"collectives-{rank}").read_text().splitlines() for rank in range(2)]
        assert any(first != second for first, second in zip(*logs, strict=False)), failure
    else:
        raise AssertionError("the job ran")
