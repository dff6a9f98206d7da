"""A few steps of scripts/train-grpo: every part of the package, between a real vLLM engine and AutoModel."""

import json

import pytest

from tests.support.dumps import diagnose
from tests.support.processes import ROOT, run

SCRIPT = ROOT / "scripts" / "train-grpo"
CONTROLS = ("truncated", "swapped", "encoder", "stale")
AGREES, DIFFERS = 1e-8, 1e-5  # in mismatch KL


def test_the_learner_agrees_with_the_generator_and_the_controls_do_not(tmp_path, capsys):
    outputs = ["--json", "--plot", tmp_path / "run.png", "--dumps", tmp_path / "dumps"]
    done = run([SCRIPT, "--steps", 3, "--seed", 0, "--warm-up", 10, *outputs])
    assert not [line for line in done.stderr.splitlines() if not line.startswith("Installing")]
    steps = json.loads(done.stdout)["steps"]
    assert [step["policy_version"] for step in steps] == [0, 1, 2]
    for step in steps:
        assert 0 <= step["mismatch_kl"] < AGREES < DIFFERS < min(step[f"kl_{name}"] for name in CONTROLS)
        assert step["trainable"] == 1 and step["shrunk"] > 0.5
        first, second = (rank[0] for rank in step["images"])
        assert first == 0 < second
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert steps[0]["kl_unrefitted"] < AGREES < DIFFERS < steps[1]["kl_unrefitted"]

    found = {folder.name: diagnose(capsys, folder) for folder in (tmp_path / "dumps").iterdir()}
    for name in (*CONTROLS, "unrefitted"):
        measured = [step["trained"]["mismatch_kl"] for step in found[name]["steps"]]
        assert measured == pytest.approx([step[f"kl_{name}"] for step in steps], rel=1e-6, abs=1e-9)
    assert {row["index"] // 16 for row in found["rare"]["worst"]} == {2}  # the microbatch whose images were swapped
    assert found["healthy"]["verdict"]["code"] == "healthy"
    assert found["unrefitted"]["verdict"]["code"] == "everything"


@pytest.mark.parametrize("task", ["video", "sound"])
def test_the_same_holds_for_video_and_for_sound(task):
    (step,) = json.loads(run([SCRIPT, "--task", task, "--steps", 1, "--warm-up", 2, "--json"]).stdout)["steps"]
    assert 0 <= step["mismatch_kl"] < AGREES < DIFFERS < min(step[f"kl_{name}"] for name in CONTROLS)
    first, second = (rank[0] for rank in step["images"])
    assert step["trainable"] == 1 and first == 0 < second


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--plot", "nowhere/run.png"], ["--dumps", ROOT]])
def test_bad_options_are_refused_before_any_work(arguments):
    done = run([SCRIPT, *arguments], check=False)
    assert done.returncode == 2 and arguments[0] in done.stderr.splitlines()[-1]
