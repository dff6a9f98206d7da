"""AutoModel's real fine-tuning recipe, on two ranks."""

import json

import pytest
import torch

from nemo_automodel_patch.cli.main import main
from tests.support import checkpoints, fine_tuning, manual
from tests.support.checkpoints import bits, read
from tests.support.fine_tuning import conversation, train
from tests.support.ranks import RanksFailed, on_ranks

pytestmark = [pytest.mark.automodel, pytest.mark.ranks]
MASKING = {"NEMO_AUTOMODEL_PATCH_MAX_MASKED": "0.25"}


@pytest.fixture
def folder(tmp_path):
    """Row 2 is cut inside its only image, and row 9 inside its second. Rows 4 and 6, one rank's batch, have none."""
    pytest.importorskip("torchao", reason="AutoModel's loader needs torchao")
    sides = {2: [256], 4: [None], 6: [None], 9: [64, 256], 11: [96]}
    return fine_tuning.workspace(tmp_path, [conversation(n, *sides.get(n, [64])) for n in range(16)])


@pytest.mark.each_release
def test_it_meets_overlong_rows_is_killed_resumes_and_its_save_converts(folder, monkeypatch):
    with pytest.raises(RanksFailed, match="-9"):
        on_ranks(train, folder=folder, die_after=2, env=MASKING)
    resumed = on_ranks(train, folder=folder, env=MASKING)
    unbroken = on_ranks(train, folder=folder, out="unbroken", env=MASKING)
    assert "No labels are left, so it trains nothing: Row 2 of the dataset" in unbroken[0]["stderr"]
    assert "Masked out of the loss: Row 9 of the dataset" in resumed[1]["stderr"]  # AutoModel mutes this rank
    assert "Row 2" not in resumed[0]["stderr"]  # it did not start again
    log = map(json.loads, (folder / "unbroken/training.jsonl").read_text().splitlines())
    assert [step["images/masked_samples"] for step in log] == [0, 0, 1, 0]

    monkeypatch.chdir(folder)
    assert manual.commands(fine_tuning.COMMANDS)[0] == [0]  # `train` is its first line, and test_served.py its last
    assert main(["convert", "unbroken/LATEST", "unbroken-hf", "--to", "hf"]) == 0
    assert (folder / "tuned/preprocessor_config.json").exists()
    assert bits(read(folder / "tuned")) == bits(read(folder / "unbroken-hf"))
    logits = checkpoints.transformers_logits(folder / "tuned")
    torch.testing.assert_close(logits, resumed[0]["logits"], atol=1e-4, rtol=0)
    assert (logits - checkpoints.transformers_logits(folder / "base")).abs().max() > 0.1


def test_a_row_with_labels_stops_the_job_by_its_index(folder):
    with pytest.raises(RanksFailed, match=r"Row 9 of the dataset: 1 of 2 images(.|\n)*truncation"):
        on_ranks(train, folder=folder)


def test_too_many_masked_rows_stop_the_job(folder):
    with pytest.raises(RanksFailed, match=r"1 of this step's 4 rows .* more than NEMO_AUTOMODEL_PATCH_MAX_MASKED=0.1 "):
        on_ranks(train, folder=folder, env={"NEMO_AUTOMODEL_PATCH_MAX_MASKED": "0.1"})


@pytest.mark.each_release
def test_a_lora_resumes_merges_and_loads_in_peft(folder, monkeypatch):
    on_ranks(train, folder=folder, steps=2, lora=True, env=MASKING)
    resumed = on_ranks(train, folder=folder, lora=True, env=MASKING)
    on_ranks(train, folder=folder, out="unbroken", lora=True, env=MASKING)
    assert any(".experts.3." in name for name in read(folder / "run/LATEST/model"))
    assert bits(read(folder / "run/LATEST/model")) == bits(read(folder / "unbroken/LATEST/model"))
    monkeypatch.chdir(folder)
    assert manual.commands(fine_tuning.LORA_COMMANDS)[0] == [0, 0]
    torch.testing.assert_close(
        checkpoints.transformers_logits(folder / "merged"), resumed[0]["logits"], atol=1e-4, rtol=0
    )
    logits = checkpoints.transformers_logits(folder / "base", adapter=folder / "adapter")
    torch.testing.assert_close(logits, resumed[0]["logits"], atol=1e-4, rtol=0)
    assert (logits - checkpoints.transformers_logits(folder / "base")).abs().max() > 0.01
