"""Real ranks on loopback: gloo on the CPU, or NCCL where a test asks for GPUs. A hang is a failure."""

import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from functools import partial
from operator import attrgetter
from pathlib import Path

import torch
import torch.distributed as dist

# Forked from one server that has imported AutoModel, a rank starts in a tenth of a second instead of ten.
# That import touches CUDA, which does not survive a fork, so ranks on GPUs are spawned.
FORKED, SPAWNED = multiprocessing.get_context("forkserver"), multiprocessing.get_context("spawn")
FORKED.set_forkserver_preload(
    [
        "tests.support.short_lived",
        "datasets",
        "nemo_automodel.components.checkpoint.checkpointing",
        "nemo_automodel.components.datasets.vlm",
        "nemo_automodel.components.distributed.parallelizer",
        "nemo_automodel.components.moe.parallelizer",
        "nemo_automodel.components.models.nemotron_omni.model",
        "nemo_automodel_patch.tools.doctor.toy",
        "nemo_automodel_patch.model.composite",
        "peft",
        "timm",
        "torch.distributed.checkpoint",
        "torch.utils.serialization.config",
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


class Collectives:
    """Records each collective's name and the size of its first tensor, also in a file that outlives a crash.

    It sits in the dispatcher for the collectives alone. A dispatch mode would send every operation through Python.
    """

    def __init__(self, folder=None):
        self.calls, self._log = [], folder and Path(folder, f"collectives-{dist.get_rank()}")
        self._inside = False

    def __enter__(self):
        self._libraries = {space: torch.library.Library(space, "IMPL") for space in ("c10d", "_c10d_functional")}
        for space, _, name in (each.partition("::") for each in torch._C._dispatch_get_all_op_names()):
            if space in self._libraries and "wait" not in name:
                function = attrgetter(f"{space}.{name}" if "." in name else f"{space}.{name}.default")(torch.ops)
                # Every call passes this key, after autograd and DTensor and before the device's own kernel.
                self._libraries[space].impl(name, partial(self._record, function), "BackendSelect", with_keyset=True)
        return self

    def __exit__(self, *exception):
        for library in self._libraries.values():
            library._destroy()

    def _record(self, function, keys, *args, **kwargs):
        nested, self._inside = self._inside, True  # a functional collective calls a plain one
        try:
            if not nested:
                first = args[0][0] if isinstance(args[0], list) else args[0]
                self.calls.append((function.name(), first.numel()))
                if self._log:
                    with self._log.open("a") as log:
                        print(*self.calls[-1], file=log)
            return function.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
        finally:
            self._inside = nested


def assert_ranks_diverge(function, folder, **arguments):
    """The job must fail, and for this reason: at some point its two ranks issued different collectives."""
    try:
        on_ranks(function, seconds=15, log=str(folder), **arguments)
    except RanksFailed as failure:
        logs = [Path(folder, f"collectives-{rank}").read_text().splitlines() for rank in range(2)]
        assert any(first != second for first, second in zip(*logs, strict=False)), failure
    else:
        raise AssertionError("the job ran")
