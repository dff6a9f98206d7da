"""Runs one half of `parity` in a process group of its own, which ends with it and with the command."""

import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ... import settings
from ...errors import UnsupportedUpstreamError, printable, redacted

Progress = Callable[[int, int], None]  # how many steps are done, of how many

_MARK = "\x1eparity "  # opens a line of ours among what the libraries print
_NO_MEMORY = re.compile(r"out of memory|MemoryError|allocate memory|Free memory on device|No available memory", re.I)
_CAUSE = re.compile(r"\b\w+(Error|Exception): .+|No module named .+")
_ADVICE = {
    "engine": "Give it more, or shorten --max-model-len, or add GPUs: --engine-args '{\"tensor_parallel_size\": 8}'.",
    "learner": "It holds one layer in float32 and the rows' activations. Try fewer --rows, or another --device.",
}


def run(half: str, python: str, job: Mapping[str, Any], progress: Progress) -> Any:
    """Has `python` run the "engine" or the "learner" on `job`, and returns its result.

    Raises:
        ValueError: it failed. The message says why, and where its output was kept.
    """
    # A half must be the job with the package, whatever the caller's shell has set.
    environment = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"} | os.environ
    environment |= {settings.SWITCH: "1", settings.MODE: "enforce"}
    lines, refusal = collections.deque[str](maxlen=5000), None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        command = [python, "-m", f"{__package__}.{half}", folder]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=environment, errors="replace", start_new_session=True, **pipes) as process:
            (watcher := threading.Thread(target=_end_after, args=(process,))).start()
            try:
                for line in process.stdout or ():
                    other, _, ours = line.partition(_MARK)
                    lines.append(other)
                    if isinstance(message := ours and json.loads(ours), list):
                        progress(*message)
                    else:
                        refusal = message or refusal
            finally:
                if sys.exception():
                    _end(process.pid)
                watcher.join()
        if process.returncode == 0:
            return json.loads(Path(folder, "result.json").read_bytes())
    raise ValueError(refusal or _failure(half, process.returncode, redacted("".join(lines))))


def serve(work: Callable[[dict[str, Any], Progress], Any]) -> NoReturn:
    """The other end of `run`: does the work on the job that it was given, and exits."""

    def outlive_nobody() -> None:
        os.read(0, 1)  # returns once the command has ended, even by a kill
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=outlive_nobody, daemon=True).start()
    folder, status = Path(sys.argv[1]), 1
    try:
        result = work(json.loads((folder / "job.json").read_bytes()), lambda *steps: _say(steps))
        (folder / "result.json").write_text(json.dumps(result))
        status = 0
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_ours = frame.f_globals["__package__"].partition(".")[0] == __name__.partition(".")[0]
        if is_ours and isinstance(error, ValueError | UnsupportedUpstreamError):
            _say(redacted(str(error))[:3000])  # a longer write to a pipe may be mixed with another process's
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # an engine's own clean-up can take minutes


def _say(message: Any) -> None:
    os.write(1, f"{_MARK}{json.dumps(message)}\n".encode())


def _end_after(process: subprocess.Popen[str]) -> None:
    process.wait()
    _end(process.pid)  # its workers would outlive it, and hold the pipe open


def _end(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _failure(half: str, status: int, output: str) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="parity-", suffix=".log", delete=False) as log:
        log.write(output)
    causes = [found[0] for found in _CAUSE.finditer(output)]
    # An engine's last error only says that its core failed.
    cause = next((each for each in causes[::-1] if not re.search(r"EngineDead|root cause|[Ss]ee .* above", each)), "")
    if status == -signal.SIGKILL:
        what = f"was killed, most likely for lack of memory. {_ADVICE[half]}"
    elif _NO_MEMORY.search(cause):
        what = f"has too little memory ({printable(cause[:300])}). {_ADVICE[half]}"
    elif status < 0:
        what = f"died of {signal.Signals(-status).name}."
    elif f"'{__name__.partition('.')[0]}" in cause:
        what = "runs in an environment without this release of nemo-automodel-patch. Install it there too."
    else:
        what = f"failed: {printable(cause[:600] or (causes and causes[-1][:600]) or f'it exited with {status}')}"
    return f"the {half} {what}\nIts output is in {log.name}"
