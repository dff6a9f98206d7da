"""Workers, the exit status of each failure, and what is imported."""

import errno
import json
import os
import signal

import pytest
from PIL import Image

from nemo_automodel_patch.tools.audit import decoding
from tests.support.audit import chat, lines
from tests.support.processes import run_python

MANY = lines(*(chat(("big.jpg", "phone.jpg", "logo.png")[index % 3]) for index in range(300)), chat("small é.png"))


def test_workers_share_the_rows_and_change_nothing(audit, folder, monkeypatch):
    def read(*arguments, real=decoding.read_header):
        (folder / f"{os.getpid()}.pid").touch()
        return real(*arguments)

    alone = audit(MANY, "--json", "--workers", 1)
    monkeypatch.setattr(decoding, "read_header", read)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2}, raising=False)
    assert audit(MANY, "--json") == alone and len(alone[1]["findings"]) == 200
    assert list(folder.glob("*.pid")) and not (folder / f"{os.getpid()}.pid").exists()


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "workers", "words"),
    [
        (raising(MemoryError()), 1, "out of memory"),
        (raising(MemoryError()), 2, "out of memory"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), 2, "out of memory"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 2, "a worker was killed"),
        (raising(ImportError("no decoder")), 2, "no decoder"),
    ],
)
def test_a_failure_is_not_mistaken_for_findings(audit, folder, monkeypatch, fail, workers, words):
    def open_image(file, real=Image.open, **options):
        return fail() if "small" in str(file) else real(file, **options)

    monkeypatch.setattr(Image, "open", open_image)
    status, message = audit(MANY, "--json", "--workers", workers, "--drop-list", folder / "drop.jsonl")
    assert status == 2 and words in message
    report = json.loads(audit.printed.out)
    assert words in report["error"] and report["findings"] and "summary" not in report
    assert not (folder / "drop.jsonl").exists()


def test_a_fault_of_our_own_is_an_error_too(audit, monkeypatch):
    monkeypatch.setattr(decoding, "read_header", None)
    status, message = audit(MANY, "--workers", 1)
    assert status == 2 and "Traceback" in message and "failed unexpectedly: TypeError" in message


def test_it_runs_without_torch(folder):
    (folder / "data.jsonl").write_text(MANY)
    (folder / "recipe.yaml").write_text(
        "policy: {model_name: ., max_total_sequence_length: 8192}\ndata: {train: {data_path: data.jsonl}}"
    )
    code = """
        import sys
        from nemo_automodel_patch.cli.main import main
        assert main(["audit", "--config", "recipe.yaml", "--html", "page.html", "--workers", "1"]) == 1
        assert not {"torch", "transformers", "datasets", "pyarrow"} & sys.modules.keys()
    """
    run_python(code, cwd=folder)
