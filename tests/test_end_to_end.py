"""Three steps of scripts/train-grpo: every part of the package, between two programs that share no code."""

import json

import pytest

from tests.support.processes import ROOT, run

SCRIPT = ROOT / "scripts" / "train-grpo"


def test_the_learner_agrees_with_the_generator_and_the_controls_do_not(tmp_path):
    done = run([SCRIPT, "--steps", 3, "--seed", 0, "--warm-up", 10, "--json", "--plot", tmp_path / "run.png"])
    assert not [line for line in done.stderr.splitlines() if not line.startswith("Installing")]
    steps = json.loads(done.stdout)["steps"]
    assert [step["policy_version"] for step in steps] == [0, 1, 2]
    for step in steps:
        assert 0 <= step["mismatch_kl"] <= 1e-5 < min(step["kl_truncated"], step["kl_swapped"], step["kl_stale"])
        assert step["trainable"] == 1 and step["shrunk"] > 0.5
        first, second = (rank[0] for rank in step["images"])
        assert first == 0 < second
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--plot", "nowhere/run.png"]])
def test_bad_options_are_refused_before_any_work(arguments):
    done = run([SCRIPT, *arguments], check=False)
    assert done.returncode == 2 and arguments[0] in done.stderr.splitlines()[-1]
