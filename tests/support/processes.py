"""Running Python in another process, or in another of the project's environments."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from subprocess import PIPE

ROOT = Path(__file__).resolve().parents[2]
# As text, because not every process that is started here can import the tests.
QUICK_IMPORTS = f"exec({Path(__file__).with_name('short_lived.py').read_text()!r}, {{}})\n"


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
    return run([python, "-c", QUICK_IMPORTS + textwrap.dedent(code)], **options)


class Forks:
    """Runs pieces of code, each in its own fork of an interpreter that has paid for `imports` once.

    This package is switched off there, and each fork runs its start-up entry under the fork's own environment.
    """

    SERVER = """
        import json, os, sys, tempfile, traceback
        for request in map(json.loads, sys.stdin):
            with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
                if not (child := os.fork()):
                    os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
                    os.environ.update({"NEMO_AUTOMODEL_PATCH": "1"} | request["env"])
                    try:
                        import nemo_automodel_patch.activation.hook as hook
                        hook.start()
                        exec(request["code"], {"__name__": "__main__"})
                    except BaseException:
                        traceback.print_exc()
                        os._exit(1)
                    finally:
                        sys.stdout.flush()
                    os._exit(0)
                status = os.waitpid(child, 0)[1]
                out.seek(0), err.seek(0)
                print("REPLY", json.dumps([status, out.read(), err.read()]), flush=True)
    """

    def __init__(self, imports, env=None):
        env = os.environ | {"NEMO_AUTOMODEL_PATCH": "0", "OMP_NUM_THREADS": "1"} | (env or {})
        command = [sys.executable, "-c", f"{QUICK_IMPORTS}{imports}\n{textwrap.dedent(self.SERVER)}"]
        self._server = subprocess.Popen(command, env=env, cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.__exit__(*exception)

    def run(self, code, **env):
        print(json.dumps({"code": textwrap.dedent(code), "env": env}), file=self._server.stdin, flush=True)
        reply = next(line for line in self._server.stdout if line.startswith("REPLY "))
        done = subprocess.CompletedProcess(code, *json.loads(reply.removeprefix("REPLY ")))
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
        return done


def copy_of_checkout(folder):
    """A copy of what a wheel is built from, since a build writes into its source folder."""
    for name in ("nemo_automodel_patch", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder
