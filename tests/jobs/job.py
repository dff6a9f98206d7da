"""Runs one of NeMo-RL's recipes from its own entry point, and reads what the job leaves behind."""

import functools
import json
import math
import os
import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.jobs import trees

LAYERS = Path(__file__).with_name("recipes")
MODES = {"stock": {"NEMO_AUTOMODEL_PATCH": "0"}, "report": {"NEMO_AUTOMODEL_PATCH_MODE": "report"}, "enforce": {}}
TIME_LIMIT = 1800
# Everything stays on loopback, and reports to nobody.
_PRIVATE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "RAY_USAGE_STATS_ENABLED": "0"}
_PRIVATE |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PRIVATE |= {"RAY_ENABLE_AUTO_CONNECT": "0"}
# For a small and busy machine: one thread, no idle workers, no memory monitor, and patience.
_SMALL = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "TOKENIZERS_PARALLELISM": "false"}
_SMALL |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "RAY_enable_worker_prestart": "0"}
_SMALL |= {"RAY_worker_niceness": "0", "RAY_prestart_worker_first_driver": "0", "RAY_memory_monitor_refresh_ms": "0"}
_SMALL |= {"RAY_worker_register_timeout_seconds": "600", "RAY_health_check_failure_threshold": "100"}
_SMALL |= {"RAY_agent_register_timeout_ms": "300000", "RAY_raylet_start_wait_time_s": "120"}


@dataclass(frozen=True)
class Recipe:
    """A file of NeMo-RL's, with `layers` from the folder `recipes` over it, and then `overrides` in dotted form."""

    file: str
    layers: tuple[str, ...]
    model: str = "nano"
    dataset: str = "pictures"
    gpus: int = 1
    overrides: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # environment variables of the driver

    def but(self, overrides=None, **fields):
        return replace(self, overrides=self.overrides | (overrides or {}), **fields)

    @property
    def entry(self):
        return "examples/nemo_gym/run_grpo_nemo_gym.py" if "gym" in self.layers else "examples/run_vlm_grpo.py"

    def write(self, path):
        shipped = trees.folder("NEMO_RL") / "examples/configs/recipes/vlm" / self.file
        config = {"defaults": [str(shipped), *(str(LAYERS / f"{name}.yaml") for name in ("toy", *self.layers))]}
        for dotted, value in self.overrides.items():
            *sections, name = dotted.split(".")
            functools.reduce(lambda section, key: section.setdefault(key, {}), sections, config)[name] = value
        path.write_text(json.dumps(config, indent=1))


class Job:
    """A folder that stands for NeMo-RL's checkout, with a recipe.yaml. Logs and saves are written there too."""

    def __init__(self, container, inputs, recipe, folder):
        self.container, self.recipe, self.folder = container, recipe, folder
        self.model, self.dataset = inputs / recipe.model, inputs / recipe.dataset
        (folder / "home/.cache/huggingface/modules").mkdir(parents=True)
        (folder / "examples").symlink_to(trees.folder("NEMO_RL") / "examples")
        recipe.write(folder / "recipe.yaml")
        self.status, self.log = None, ""

    def train(self, mode):
        command = f"source $SHARED/patch.sh && uv run {self.recipe.entry} --config recipe.yaml"
        settings = " ".join(f"{name}={value}" for name, value in (MODES[mode] | self.recipe.settings).items())
        return self.run(f'COMMAND="export {settings} PYTHONUNBUFFERED=1 && {command}" sbatch ray.sub')

    def run(self, script):
        """Runs a shell script in the container, and keeps its exit status and all that it prints."""
        with tempfile.TemporaryDirectory() as short, (self.folder / "log").open("w+") as log:
            env = self._environment() | {"TMPDIR": short, "RAY_TMPDIR": short, "JOB_ID": Path(short).name}
            command = ["timeout", "--kill-after=10", str(TIME_LIMIT), "bash", "-ec", script]  # it ends the whole group
            self.status = subprocess.call(command, stdout=log, stderr=log, cwd=self.folder, env=env)
            log.seek(0)
            self.log = re.sub(r"\x1b\[[0-9;]*m", "", log.read())
        return self

    def assert_ended_well(self):
        assert self.status == 0, f"{self.folder / 'log'} ends in:\n{self.log[-4000:]}"

    def _environment(self):
        home = self.folder / "home"
        paths = {"SHARED": self.container.shared, "HOME": home}
        paths |= dict.fromkeys(["NEMO_RL_VENV_DIR", "NEMO_GYM_VENV_DIR"], self.container.venvs)
        paths["HF_HOME"] = home / ".cache/huggingface"  # by this NeMo-RL lets its actors import the checkpoint's code
        paths |= {"JOB_FOLDER": self.folder, "JOB_MODEL": self.model, "JOB_DATASET": self.dataset}
        others = {"PATH": f"{self.container.bin}:{os.defpath}:/usr/sbin:/sbin", "GPUS": str(self.recipe.gpus)}
        others["TORCH_CUDA_ARCH_LIST"] = "9.0"  # NeMo-RL starts no Megatron policy without it
        return _PRIVATE | _SMALL | others | {name: str(path) for name, path in paths.items()}

    def _last_run(self):
        return max(self.folder.glob("logs/exp_*"), default=self.folder)

    def metric(self, name):
        """A metric of the last run under `train/`, for each step that logged it."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(self._last_run() / "tensorboard")).Reload()
        return [event.value for event in events.Scalars(f"train/{name}")]

    def dumps(self):
        """The last run's rows, by step. Each value stands alone, and not in NeMo-RL's list of one."""
        found = {}
        for path in self._last_run().glob("train_data_step*.jsonl"):
            text = re.sub(r" at 0x[0-9A-F]+>", ">", path.read_text())  # an opened picture is shown by its address
            rows = map(json.loads, text.splitlines())
            step = int(path.stem.removeprefix("train_data_step"))
            found[step] = [{name: value[0] for name, value in row.items() if name != "idx"} for row in rows]
        return dict(sorted(found.items()))

    def text_of(self, ids):
        vocabulary = json.loads((self.model / "tokenizer.json").read_text())["model"]["vocab"]
        words = {number: word for word, number in vocabulary.items()}
        return "".join(words[token] for token in ids)

    def errors(self):
        """For each step and each kind of row that was trained on, the mean of exp|d| over the sampled tokens.

        d is the learner's log-prob less vLLM's, so this is NeMo-RL's `token_mult_prob_error`.
        """
        found = {}
        for step, rows in self.dumps().items():
            by_kind = defaultdict(list)
            for row in rows:
                if not row["sample_loss_mask"]:
                    continue
                kind = re.search(r"\((\w+)\)\?", self.text_of(row["token_ids"]))[1]
                tokens = zip(row["generation_logprobs"], row["prev_logprobs"], row["token_loss_mask"], strict=True)
                by_kind[kind] += [math.exp(abs(theirs - ours)) for theirs, ours, sampled in tokens if sampled]
            found[step] = {kind: statistics.fmean(errors) for kind, errors in by_kind.items()}
        return found

    def range_of_errors(self):
        by_kind = defaultdict(list)
        for errors in self.errors().values():
            for kind, error in errors.items():
                by_kind[kind].append(error)
        return ", ".join(f"{kind} {min(found):.4f} to {max(found):.4f}" for kind, found in sorted(by_kind.items()))
