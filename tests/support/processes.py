"""Running Python in another process, or in another of the project's environments."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def python_in(environment):
    """The command that starts Python in one of scripts/environments/."""
    return [str(ROOT / "scripts" / "with"), environment, "python"]


def run(command, *, env=None, cwd=None, check=True, timeout=540):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_python(code, *, python=sys.executable, **options):
    return run([python, "-c", textwrap.dedent(code)], **options)
