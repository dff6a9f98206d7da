"""Lays out Prime-RL's environments from links, and installs a wheel of this package in each. Neither has AutoModel.

A cluster has one environment. Here there are two, because this vLLM is newer than Prime-RL's transformers.
"""

import sys
import sysconfig
import venv
from pathlib import Path

from tests.jobs import trees
from tests.jobs.container import HERE, OVERLAYS, link_packages
from tests.support.processes import ROOT, copy_of_checkout, run

LISTS = {"trainer": "prime-rl", "inference": "vllm-0.36.0"}


def python(folder, kind):
    return folder / kind / "bin/python"


def create(folder):
    offline = {"PIP_NO_INDEX": "1", "PYTHONPATH": ""}
    source = copy_of_checkout(folder / "checkout")
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source], env=offline)
    (wheel,) = folder.glob("*.whl")
    checkout = trees.folder("PRIME_RL")
    for kind, overlay in LISTS.items():
        venv.create(folder / kind, symlinks=True)
        site = next((folder / kind).glob("lib/*/site-packages"))
        link_packages(site, [OVERLAYS / overlay, Path(sysconfig.get_path("purelib"))])
        (site / "tests").symlink_to(ROOT / "tests")
        (site / "on_cpu").symlink_to(HERE / "on_cpu")
        # First, so that the package's import hook comes to lie in front of these, which pass nothing on.
        (site / "0_on_cpu.pth").write_text(f"import on_cpu.prime; on_cpu.prime.start({kind!r})\n")
        (site / "prime_rl.pth").write_text(f"{checkout / 'src'}\n{checkout / 'packages/prime-rl-configs/src'}\n")
        run([python(folder, kind), "-m", "pip", "install", "--no-deps", wheel], env=offline, cwd=folder)
