"""The `parity` command as real processes: two environments, the learner's memory, and an engine that fails."""

import json
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_automodel_patch.cli.main import main
from tests.support import parity
from tests.support.parity import LAYERS, changed, script
from tests.support.processes import ROOT, python_in, run, run_python


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made within it have held at once."""

    most = 0

    def __enter__(self):
        self._live = weakref.WeakKeyDictionary()
        return super().__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cpu:
            self._live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.most = max(self.most, sum(self._live.values()))
        return result


@pytest.mark.one_vllm
def test_one_command_runs_vllm_in_its_environment_and_automodels_own_class_in_another(tmp_path):
    python = parity.engine_python(tmp_path, python_in("vllm-0.25.1"))
    model = parity.with_own_code(parity.model("nano", "bfloat16"))
    generator = changed(parity.model("nano", "bfloat16"), lambda tensors: tensors[f"{LAYERS}4.mixer.D"].zero_())
    words = ["--model", model, "--generator-model", generator, "--trust-remote-code", "--engine-python", python]
    words += ["--max-model-len", parity.CONTEXT, "--tokens", 4, "--engine-args", json.dumps(parity.ENGINE_ARGS)]
    command = [*python_in("automodel-0.6.0"), "-m", "nemo_automodel_patch", "parity"]
    done = run([*command, parity.dataset(), *words, "--html", tmp_path / "page.html"], cwd=ROOT, check=False)
    printed = " ".join(done.stdout.split())
    assert done.returncode == 1 and "Verdict: they first part at layer 4 (Mamba)." in printed, done.stdout + done.stderr
    assert f"The two checkpoints differ: `{LAYERS}4.mixer.D` differs" in done.stderr
    assert "as NemotronOmniForConditionalGeneration" in printed and printed.count("DIFFERS") == 3  # with two summaries
    assert "Note:" not in printed and "Gap by layer" in (tmp_path / "page.html").read_text()


@pytest.mark.one_vllm
def test_at_ten_times_the_layers_the_learner_holds_no_more(tmp_path):
    peaks = []
    for repeats in (1, 10):
        words = "--model", parity.model(repeats=repeats), "--trace", tmp_path / str(repeats), "--rows", 1, "--tokens", 2
        assert parity.run(parity.dataset(), *words, "--half", "engine")[0] == 0
        with Peak() as peak:
            assert parity.report(*words, "--half", "learner")["verdict"]["code"] == "agree"
        peaks.append(peak.most)
    assert 0 < peaks[1] < 1.1 * peaks[0]


@pytest.fixture
def words(tmp_path, monkeypatch):
    """A command line that gets as far as starting the engine. It has no weights, so the learner is not tried first."""
    monkeypatch.setattr("nemo_automodel_patch.tools.parity.command._rehearse", lambda job: {})
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["NemotronH_Omni_Reasoning_V3"]}))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "abc"}')
    return [str(tmp_path / "rows.jsonl"), "--model", str(tmp_path)]


def is_gone(number):
    for _ in range(500):
        status = Path(f"/proc/{number}/stat")
        if not status.exists() or status.read_text().rpartition(")")[2].split()[0] == "Z":
            return True
        time.sleep(0.01)
    return False


FAILURES = {
    "kill -9 $$": "the engine was killed, most likely for lack of memory",
    "kill -SEGV $$": "the engine died of SIGSEGV",
    "echo 'torch.OutOfMemoryError: CUDA out of memory.'; echo 'EngineDeadError: x'; exit 1": "has too little memory",
    "echo 'KeyError: a'; echo 'RuntimeError: failed. See root cause above.'; exit 1": "the engine failed: KeyError: a",
    f'exec {sys.executable} -I -S "$@"': "an environment without this release",
}


@pytest.mark.parametrize("failure", FAILURES)
def test_an_engine_that_fails_is_explained_and_leaves_no_process(failure, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    python = script(tmp_path, f"sleep 600 & echo $! > {tmp_path}/worker", failure)
    assert main(["parity", *words, "--engine-python", str(python), "--json"]) == 2
    message = json.loads(capsys.readouterr().out)["error"]
    assert FAILURES[failure] in message and Path(message.rpartition(" ")[2]).is_file()
    assert is_gone(int((tmp_path / "worker").read_text())) and not [*tmp_path.glob("parity-*/")]


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_the_engine_ends_with_the_command(sent, words, tmp_path):
    code = "import time; from nemo_automodel_patch.tools.parity.halves import serve; serve(lambda *_: time.sleep(600))"
    lines = f"sleep 600 & echo $$ $! > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/ids"
    python = script(tmp_path, lines, f'exec {sys.executable} -c "{code}" "$3"')
    start = "from nemo_automodel_patch.tools.parity import command; command._rehearse = lambda job: None; "
    start += "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "  # the tests may run under nohup
    start += "from nemo_automodel_patch.cli.main import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", start, "parity", *words, "--engine-python", python],
        env=os.environ | {"TMPDIR": tmp_path},
    ) as command:
        while not (tmp_path / "ids").exists():
            assert command.poll() is None
            time.sleep(0.01)
        command.send_signal(sent)
    assert all(map(is_gone, (tmp_path / "ids").read_text().split()))
    assert sent == signal.SIGKILL or not [*tmp_path.glob("parity-*")]


def test_a_missing_vllm_is_named(words, capsys):
    assert main(["parity", *words]) == 2
    assert "vLLM is not installed in this environment" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--half", "learner"], "--half needs --trace"),
        (["--half", "learner", "--trace", "{}"], "holds no whole trace"),
        (["--trace", "{}"], "is not empty"),
        (["--html", "{}/rows.jsonl"], "would overwrite"),
        (["--engine-args", '{{"pipeline_parallel_size": 2}}'], "`pipeline_parallel_size` must be 1"),
        (["--generator-model", "{}/no/such/folder"], "is not a local folder"),
        (["--base", "{}"], "--base goes with a LoRA"),
        (["--engine-python", "{}/none"], "No such file"),
    ],
)
def test_bad_arguments_are_refused(more, message, words, tmp_path, capsys):
    assert main(["parity", *words, *(each.format(tmp_path) for each in more)]) == 2
    assert message in capsys.readouterr().err


def test_the_command_itself_needs_no_torch():
    run_python("import sys, nemo_automodel_patch.tools.parity.command; assert 'torch' not in sys.modules")
