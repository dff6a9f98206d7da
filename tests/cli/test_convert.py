import os

import pytest

from nemo_automodel_patch.cli.main import main
from tests.support import checkpoints
from tests.support.checkpoints import bits, read


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    checkpoints.released_folder(tmp_path / "hf")
    monkeypatch.chdir(tmp_path)
    return lambda words: (main(["convert", *words.split()]), *capsys.readouterr())


def test_there_and_back_with_a_summary_and_a_progress_bar(convert, tmp_path):
    status, out, err = convert("hf prime --to prime --verify --shard-size 200kb")
    assert status == 0 and "100%" in err
    assert out.splitlines()[0] == "Converted hf (hf) to prime (prime)"
    assert f"in {len(list(tmp_path.glob('prime/*.safetensors')))} shards" in out
    assert "(input conditioner, MTP)" in out and "copied: config.json" in out and "verified" in out

    status, out, _ = convert("prime back --to hf")
    assert status == 0 and "(prime) to back (hf)" in out and "verified" not in out
    assert bits(read(tmp_path / "back")) == bits(read(tmp_path / "hf"))


def test_a_dry_run_claims_nothing(convert):
    status, out, err = convert("hf out --to automodel --dry-run --verify")
    assert (status, err, os.listdir()) == (0, "", ["hf"])
    assert out.startswith("Would convert") and "verified" not in out


def test_the_tower_can_be_chosen(convert, tmp_path):
    assert convert("hf out --to automodel --tower transformers")[0] == 0
    assert "vision_model.encoder.layer.0.attention.q_proj.weight" in read(tmp_path / "out")
    assert convert("hf other --to prime --tower legacy") == (2, "", "error: --tower goes with --to automodel\n")


def test_an_error_is_one_message_and_overwriting_takes_a_flag(convert):
    convert("hf out --to prime")
    status, out, err = convert("hf out --to hf")
    assert (status, out) == (2, "") and err.startswith("error: ") and "--overwrite" in err
    assert convert("hf out --to hf --overwrite")[0] == 0


@pytest.mark.parametrize("size", ["0", "big", "5TBs"])
def test_a_bad_shard_size(convert, capsys, size):
    with pytest.raises(SystemExit):
        convert(f"hf out --to hf --shard-size {size}")
    assert "is not a size" in capsys.readouterr().err
