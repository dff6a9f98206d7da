"""Interpreter start-up with our entry, and with the entry removed from an otherwise equal environment."""

import compileall
import subprocess
import sysconfig
import tempfile
import venv
from functools import partial
from operator import sub
from pathlib import Path
from statistics import median

from common import parser, show, time_in_turns, verdict

import nemo_automodel_patch

ENTRY = Path(sysconfig.get_path("purelib"), "nemo_automodel_patch.pth")


def environment(folder: Path, with_entry: bool) -> list[str]:
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "nemo_automodel_patch").symlink_to(Path(nemo_automodel_patch.__file__).parent)
    if with_entry:
        (packages / ENTRY.name).write_text(ENTRY.read_text())
    return [
        str(folder / "bin/python"),
        "-Ic",
        f"import sys; assert ('nemo_automodel_patch' in sys.modules) is {with_entry}",
    ]


if __name__ == "__main__":
    options = parser(__doc__, repeats=101).parse_args()
    compileall.compile_dir(Path(nemo_automodel_patch.__file__).parent, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            name: environment(Path(folder, name), name == "with the hook") for name in ("with the hook", "without")
        }
        works = {name: partial(subprocess.run, command, check=True) for name, command in commands.items()}
        timings = time_in_turns(works, options.repeats)
    show("Interpreter start-up", timings)
    # Round by round: a machine that changes speed moves each median by more than the hook costs.
    extra = 1000 * median(map(sub, timings["with the hook"].seconds, timings["without"].seconds))
    verdict(f"{extra:.1f} ms more", "at most 5 ms more", extra <= 5)
