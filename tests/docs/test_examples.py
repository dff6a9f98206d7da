"""The manual's examples that need no vLLM, run as they are written."""

import json

import pytest
import torch
from PIL import Image

from nemo_automodel_patch import AlignmentError
from tests.support import checkpoints, dumps, manual, reference
from tests.support.audit import lines
from tests.support.checkpoints import bits, read
from tests.support.omni import framed
from tests.support.vllm_images import phone_photo


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.automodel
def test_activation():
    assert manual.run("activation")[2]["nemo_automodel_patch"].status()["strict-insertion"].state == "live"


def test_audit(tmp_path):
    import datasets

    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(reference.RELEASED["nano"]))
    Image.new("RGB", (2048, 1536)).save("scan.png")
    Image.new("RGB", (4032, 3024)).save("street.jpg")
    (tmp_path / "phone.jpg").write_bytes(phone_photo())
    files = [], ["scan.png", "street.jpg", "street.jpg"], ["phone.jpg"], ["gone.png"]
    rows = [{"problem": "<image>" * len(each) + "Which?", "images": each} for each in files]
    (tmp_path / "train.jsonl").write_text(lines(*rows))
    statuses, printed, names = manual.run("audit", dataset=datasets.Dataset.from_list(rows))
    assert statuses == [1] and names["kept"].to_list() == rows[:3]
    manual.assert_shows("audit", printed)


def test_diagnose(tmp_path):
    dumps.write(tmp_path / "logs", dumps.simulate(0, 0.05, faults=lambda index, has_media: 2 * (index % 8 == 1)))
    statuses, printed, _ = manual.run("diagnose")
    assert statuses == [1] and (tmp_path / "report.html").exists()
    manual.assert_shows("diagnose", printed)


def test_nemo_rl(tmp_path):
    policy = {"model_name": "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16", "generation": {"backend": "vllm"}}
    recipe = {"policy": policy | {"megatron_cfg": {"enabled": True}}, "cluster": {"num_nodes": 4}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    statuses, printed, _ = manual.run("nemo-rl")
    assert statuses == [0] and "PREDICTED: full protection" in printed


@pytest.mark.automodel
def test_checkpoints(tmp_path):
    (base := tmp_path / "base").symlink_to(reference.toy_checkpoint("super"))
    sent = {}
    statuses, _, names = manual.run(
        "checkpoints", tensors=read(base), model=checkpoints.composite(base), send=sent.__setitem__
    )
    assert statuses == [0, 0] and bits(read(tmp_path / "base-again")) == bits(names["original"]) == bits(read(base))
    assert bits(read(tmp_path / "converted")) == bits(read(tmp_path / "base-prime"))
    name = "language_model.lm_head.weight"
    assert torch.equal(sent[name], read(base)[name].bfloat16())


@pytest.mark.automodel
def test_model(tmp_path):
    (tmp_path / "base").symlink_to(reference.toy_checkpoint("super"))
    ids, pixels, sizes = checkpoints.probe()[1].values()
    model = manual.run("model", ids=ids, pixels=pixels, sizes=sizes, advantages=torch.ones(1, 1))[2]["model"]
    assert model.get_input_embeddings().weight.grad.any() and read(tmp_path / "trained")


@pytest.mark.automodel
def test_the_readmes_error():
    model, ids = checkpoints.composite(reference.toy_checkpoint("super")), framed(100, 100)
    with pytest.raises(AlignmentError) as caught:
        model(torch.zeros(2, 3, 640, 640), input_ids=torch.tensor([ids]), imgs_sizes=torch.tensor([[640, 640]] * 2))
    manual.assert_shows("README", f"AlignmentError: {caught.value}")
