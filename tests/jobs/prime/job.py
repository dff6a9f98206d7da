"""One whole Prime-RL job: `vllm serve`, the orchestrator, and the trainer under torchrun. Then its own results."""

import contextlib
import json
import math
import os
import re
import subprocess
import time
import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.jobs import models, trees
from tests.jobs.prime import environments
from tests.support import cpu_engine, manual
from tests.support import vllm_checkpoints as toys
from tests.support.reference import toy_config

PATIENCE = 420  # seconds
REPORT, STOCK = {"NEMO_AUTOMODEL_PATCH_MODE": "report"}, {"NEMO_AUTOMODEL_PATCH": "0"}
OWN_CLASS = {"JOB_STAND_IN": "tests.jobs.prime.own_omni"}


def has_sampling_masks():
    """Whether the checkout has Prime-RL's replay of sampling masks, which 59bbc3d30 itself lacks."""
    return "kept_tokens" in (trees.folder("PRIME_RL") / "src/prime_rl/transports/rollouts/types.py").read_text()


def write_checkpoint(folder, kind, dtype):
    """A toy "super" or "nano". As in the released ones, its config and its processor name the checkpoint's code."""
    if kind == "nano":
        models.write_nano(folder)
        return folder
    folder.mkdir()
    config = toy_config(kind)
    config["vision_config"] |= toys.TOY_LIMITS | toys.TOY_VIDEO | {"args": toys.TOY_LIMITS}
    toys.write_config(folder, config, toys.letter_tokenizer(), dtype=dtype)
    toys.saved(toys.weights(kind, getattr(torch, dtype)), folder)
    return folder


def _start(command, log, cwd, **variables):
    cpu_engine.require_isolation()
    usual = {"PYTHONPATH": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    usual["HF_MODULES_CACHE"] = str(cwd / "modules")
    with log.open("w") as file:
        return subprocess.Popen(command, stdout=file, stderr=file, cwd=cwd, env=os.environ | usual | variables)


@dataclass
class Server:
    venvs: Path
    checkpoint: Path
    dtype: str
    address: str


@contextlib.contextmanager
def serve(venvs, checkpoint, dtype, folder, **variables):
    command = [environments.python(venvs, "inference"), "-m", "tests.jobs.prime.serve", checkpoint, dtype]
    process = _start([*command, str(has_sampling_masks())], log := folder / "vllm.log", folder, **variables)
    try:
        while "ADDRESS " not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        yield Server(venvs, checkpoint, dtype, log.read_text().partition("ADDRESS ")[2].split()[0])
    finally:
        process.terminate()
        process.wait()


@dataclass
class Job:
    """`steps` has the kinds of prompt of each step. `model` and `options` add to the trainer's config."""

    server: Server
    folder: Path
    steps: list
    ranks: int = 2
    first_step: int = 1
    seq_len: int = 512
    spoiled: str | None = None
    model: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    status: int | None = None

    def run(self):
        self.folder.mkdir()
        (self.folder / "trainer.json").write_text(json.dumps(self._trainer_config()))
        (self.folder / "plan.json").write_text(json.dumps(self._plan()))
        launch = ["torch.distributed.run", f"--nproc-per-node={self.ranks}", "--master-addr=127.0.0.1", "-m"]
        trainer = self._start("trainer", *launch, "prime_rl.trainer.rl.train", "@", "trainer.json")
        orchestrator = self._start("orchestrator", "tests.jobs.prime.orchestrator", "plan.json")
        deadline = time.monotonic() + PATIENCE
        while trainer.poll() is None and not orchestrator.poll() and time.monotonic() < deadline:
            time.sleep(0.2)
        self.status = orchestrator.poll() or trainer.poll()  # None if it hangs
        for process in (trainer, orchestrator):
            process.terminate()
            process.wait()
        return self

    def train(self):
        assert self.run().status == 0, self.log
        return self

    @property
    def log(self):
        text = "".join((self.folder / f"{name}.log").read_text() for name in ("orchestrator", "trainer"))
        return re.sub(r"\x1b\[[0-9;]*m", "", text)  # without its colours

    def images_by_rank(self):
        """For each step and data rank, how many images each micro-batch held."""
        return [json.loads(line.split(" ", 1)[1]) for line in self.log.splitlines() if line.startswith("IMAGES ")]

    def metric(self, name):
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [row[name] for row in rows if name in row]

    def samples(self):
        """Prime-RL's token exports."""
        files = sorted(self.folder.glob("token_exports/step_*/rank_*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def mismatch(self):
        """Each kind's mismatch KL in its worst step. It is taken in float64: Prime-RL's own rounds at 1e-7."""
        found = defaultdict(float)
        for sample in self.samples():
            columns = zip(sample["trainer_logprobs"], sample["inference_logprobs"], sample["loss_mask"], strict=True)
            gaps = [ours - theirs for ours, theirs, sampled in columns if sampled]
            kl = sum(math.expm1(gap) - gap for gap in gaps) / len(gaps)
            found[sample["env_name"]] = max(found[sample["env_name"]], kl)
        return dict(found)

    def _start(self, name, *words):
        command = [environments.python(self.server.venvs, "trainer"), "-m", *words]
        return _start(command, self.folder / f"{name}.log", self.folder, JOB_DTYPE=self.server.dtype, **self.variables)

    def _plan(self):
        plan = {"folder": str(self.folder), "checkpoint": str(self.server.checkpoint), "address": self.server.address}
        plan |= {"steps": self.steps, "seq_len": self.seq_len, "data_ranks": self.ranks // self.model.get("cp", 1)}
        plan["first_step"] = self.first_step
        return plan | {"masks": has_sampling_masks(), "spoiled": self.spoiled}

    def _trainer_config(self):
        """The guide's, with what a CPU and a toy need."""
        guide = tomllib.loads(manual.blocks("prime-rl", "toml")[0])
        model = guide["model"] | guide["trainer"]["model"] | {"name": str(self.server.checkpoint)}
        model |= {"seq_len": self.seq_len, "attn": "flash_attention_2", "ep": 1, "moe_use_grouped_mm": False}
        model |= {"compile": None, "ac_offloading": None, "optim_cpu_offload": False}
        model["conversion_dir"] = str(self.folder)
        config = guide["trainer"] | {"output_dir": str(self.folder), "max_steps": self.first_step + len(self.steps) - 1}
        config |= {"rollout_transport": {"type": "filesystem"}, "weight_broadcast": {"type": "filesystem"}}
        config |= {"optim": {"lr": 1e-3}, "matmul_precision": "highest", "monitors": {"file": {}}}
        return config | {"dist_timeout_seconds": 90, "model": model | self.model} | self.options
