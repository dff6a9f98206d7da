"""Lays out the environments of NVIDIA's container for NeMo-RL, from links to our own and to the given source trees.

What matters is that they are apart: the driver can import neither AutoModel, nor vLLM, nor Megatron-Bridge. So Ray
gives it handles to actors whose classes it does not know. None of them has this package, OpenCV or PyAV.
"""

import shlex
import shutil
import sysconfig
import venv
from pathlib import Path

from tests.jobs import trees
from tests.support import manual
from tests.support.processes import ROOT, copy_of_checkout, run

HERE = Path(__file__).parent
OVERLAYS = ROOT / ".venv/overlays"
EVERYWHERE = ["nemo-rl", "megatron-core", "ray"]
# Each environment's lists from scripts/environments. The first that has a package wins, and the base comes last.
LISTS = {
    "driver": EVERYWHERE,
    "automodel": ["nemo-rl-automodel", *EVERYWHERE],
    "megatron": EVERYWHERE,
    "vllm": ["nemo-rl-vllm", *EVERYWHERE, "vllm-0.25.1"],
    "gym": ["nemo-rl-gym", *EVERYWHERE],
}
# NeMo-RL takes an actor's environment from the folder that has its class's full name.
ACTORS = {
    "nemo_rl.models.policy.workers.dtensor_policy_worker_v2.DTensorPolicyWorkerV2": "automodel",
    "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker": "megatron",
    "nemo_rl.models.generation.vllm.vllm_worker.VllmGenerationWorker": "vllm",
    "nemo_rl.models.generation.vllm.vllm_worker_async.VllmAsyncGenerationWorker": "vllm",
    "nemo_rl.algorithms.async_utils.AsyncTrajectoryCollector": "vllm",
    "nemo_rl.algorithms.async_utils.ReplayBuffer": "vllm",
    "nemo_rl.environments.nemo_gym.NemoGym": "gym",
}
GYM_SERVERS = ["responses_api_models/vllm_model", "responses_api_agents/simple_agent", "resources_servers/circle_count"]
ABSENT = {"nemo_automodel", "nemo_automodel_patch", "cv2", "opencv_python_headless", "av", "bin", "__pycache__"}


def link_packages(site, sources):
    """Links each package into `site` from the first of the `sources` that has it."""
    linked = set()
    for source in sources:
        for entry in source.iterdir():
            name = entry.name.partition("-")[0]  # a package's metadata has its version in its name
            key = name.lower(), entry.suffix
            if name not in ABSENT and entry.suffix != ".pth" and "__editable__" not in name and key not in linked:
                (site / entry.name).symlink_to(entry)
                linked.add(key)


class Container:
    """`bin` has the container's commands, `venvs` its environments, and `shared` is the guide's $SHARED."""

    def __init__(self, folder):
        self.folder, self.bin, self.venvs, self.shared = folder, folder / "bin", folder / "venvs", folder / "shared"

    def lay_out(self):
        for name in {name for names in LISTS.values() for name in names}:
            waived = {"PIP_IGNORE_REQUIRES_PYTHON": "1"} if name == "megatron-core" else {}
            run([ROOT / "scripts/with", name, "true"], env=waived, timeout=None)
        for kind in LISTS:
            self._create(kind)
        self.restore_vllm()
        self._add_trees()
        self.bin.mkdir()
        for name, kind in ACTORS.items():
            (self.venvs / name).symlink_to(kind)
            self._command(f"python-{name.rpartition('.')[2]}", f'exec {self._python(kind)} "$@"')
        self._command("uv", f'shift && exec {self._python("driver")} "$@"')  # only `uv run` is used
        cluster = shlex.join(
            map(str, [ROOT / "scripts/isolated", self.venvs / "driver/bin/python", HERE / "ray_sub.py"])
        )
        self._command("sbatch", f"exec {cluster}")

    def install_package(self):
        """Runs the first step of docs/cluster.md as it is written."""
        settings = {"SHARED": str(self.shared), "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # 0: do not isolate
        source = copy_of_checkout(self.folder / "checkout")
        run(["bash", "-ec", manual.blocks("cluster", "bash")[0]], env=settings, cwd=source)

    def restore_vllm(self):
        """Gives the vLLM workers a vLLM as it is in a new container. It is a copy, since NeMo-RL edits its files."""

        def copy(source, target):
            if source.endswith((".py", ".pyc")):
                shutil.copy2(source, target)
            else:
                Path(target).symlink_to(source)

        target = self._site("vllm") / "vllm"
        if target.is_symlink():
            target.unlink()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(OVERLAYS / "vllm-0.25.1/vllm", target, copy_function=copy)

    def _create(self, kind):
        venv.create(self.venvs / kind, symlinks=True)
        site, overlays = self._site(kind), [OVERLAYS / name for name in LISTS[kind]]
        link_packages(site, [HERE / "libraries", *overlays, Path(sysconfig.get_path("purelib"))])
        (site / "on_cpu").symlink_to(HERE / "on_cpu")
        (site / "cpu_engine").symlink_to(ROOT / "tests/support/cpu_engine")
        (site / "on_cpu.pth").write_text(f"import on_cpu; on_cpu.start({kind!r})\n")
        (site / "nemo_rl.pth").write_text(f"{trees.folder('NEMO_RL')}\n")

    def _add_trees(self):
        (self._site("automodel") / "nemo_automodel").symlink_to(trees.folder("AUTOMODEL") / "nemo_automodel")
        (metadata := self._site("automodel") / "nemo_automodel-0.4.0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: nemo-automodel\nVersion: 0.4.0\n")
        (self._site("megatron") / "bridge.pth").write_text(f"{trees.folder('MEGATRON_BRIDGE') / 'src'}\n")

        # Linked as a wheel has them. Gym then writes its cache into the job's folder, and not into its own tree.
        for part in ["nemo_gym", *(Path(server).parent for server in GYM_SERVERS)]:
            (self._site("gym") / part).symlink_to(trees.folder("GYM") / part)
        for server in GYM_SERVERS:
            (self.venvs / server).mkdir(parents=True)
            (self.venvs / server / ".venv").symlink_to(self.venvs / "gym")

    def _site(self, kind):
        return next((self.venvs / kind).glob("lib/*/site-packages"))

    def _python(self, kind):
        return shlex.quote(str(self.venvs / kind / "bin/python"))

    def _command(self, name, line):
        (self.bin / name).write_text(f"#!/bin/bash\n{line}\n")
        (self.bin / name).chmod(0o755)
