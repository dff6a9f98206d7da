"""From a dataset to a served model: AutoModel's real recipe, `convert --merge`, a real vLLM engine and `parity`."""

import json
import shutil

import pytest
import torch

from nemo_automodel_patch.cli.main import main
from tests.support import checkpoints, fine_tuning, parity
from tests.support.checkpoints import bits, read
from tests.support.processes import ROOT, python_in, run

pytestmark = pytest.mark.one_vllm  # the oldest, which NeMo-RL ships, takes no LoRA

TRAIN = """
import sys, safetensors.torch
sys.modules.update(mamba_ssm=None, causal_conv1d=None)
from tests.support.fine_tuning import train
from tests.support.ranks import on_ranks
for folder in sys.argv[1:]:
    logits = on_ranks(train, folder=folder, steps=2, lora=True)[0]["logits"]
    safetensors.torch.save_file({"logits": logits}, f"{folder}/logits.safetensors")
"""


def test_a_lora_on_turned_and_transparent_pictures_is_merged_and_served(tmp_path, monkeypatch):
    rows = [fine_tuning.conversation(n, 64) | {"images": [("turned.png", "clear.png")[n % 2]]} for n in range(8)]
    folders = stored, by_hand = [fine_tuning.workspace(tmp_path / name, rows) for name in ("stored", "by hand")]
    for folder in folders:
        shutil.rmtree(folder / "base")
        shutil.copytree(parity.model(), folder / "base")
    for name, served in fine_tuning.awkward_pictures(stored / "images").items():
        served.save(by_hand / "images" / name)
    run([*python_in("automodel-0.6.0"), "-c", TRAIN, *folders], cwd=ROOT)
    assert bits(read(stored / "run/LATEST/model")) == bits(read(by_hand / "run/LATEST/model"))

    monkeypatch.chdir(stored)
    assert main(["convert", "run/LATEST", "tuned", "--to", "hf", "--base", "base", "--merge"]) == 0
    with torch.no_grad():
        logits = checkpoints.composite(stored / "tuned")(**checkpoints.probe()[1]).logits
    torch.testing.assert_close(logits, read(stored)["logits"], atol=1e-4, rtol=0)

    words = "datasets.json", "--model", stored / "tuned", "--rows", 2, "--tokens", 8
    found = parity.report(*words)
    assert found["verdict"]["code"] == "agree", json.dumps(found["verdict"])
    assert found["logprob_error"]["without_package"]["kl"] > 1e4 * found["logprob_error"]["with_package"]["kl"]
    assert parity.report(*words, "--generator-model", stored / "base")["verdict"]["code"] == "layer"
    words = "--model", "run/LATEST", "--base", "base", "--generator-model", "tuned", "--rows", 1, "--tokens", 4
    assert parity.report("datasets.json", *words)["verdict"]["code"] == "agree"
