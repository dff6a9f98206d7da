import re

import pytest
from PIL import Image

from nemo_automodel_patch import status
from nemo_automodel_patch.cli.main import main

pytestmark = pytest.mark.automodel


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "180")


def test_it_shows_what_stock_did_beside_our_error(capsys):
    assert main(["demo"]) == 0
    cases = {block.partition(":")[0]: block for block in capsys.readouterr().out.split("\n\n")[2:]}
    assert "the same logits, bit for bit" in cases.pop("a match")
    assert list(cases) == ["excess features", "too few features", "two images", "swapped sizes"]
    assert all("| AlignmentError" in block for block in cases.values())
    assert "run 0 holds 100 of image 0's 400 features" in cases["excess features"]
    assert "RuntimeError" in cases["too few features"]
    assert re.search(r"run 1 holds \d+ of image 0's", cases["two images"])
    assert status()["strict-insertion"].state == "live"


@pytest.mark.parametrize(("mode", "size"), [("RGBA", (20, 30)), ("P", (3000, 200)), ("CMYK", (2000, 1500))])
def test_it_takes_the_users_own_image(tmp_path, capsys, mode, size):
    Image.effect_noise(size, 60).convert(mode).save(tmp_path / "mine.tiff")
    assert main(["demo", str(tmp_path / "mine.tiff")]) == 0
    output = capsys.readouterr().out
    assert "on mine.tiff" in output and output.count("| AlignmentError") == 4


@pytest.mark.parametrize("content", [None, "not a picture"])
def test_a_file_that_is_no_image_is_named(tmp_path, capsys, content):
    if content:
        (tmp_path / "notes.png").write_text(content)
    assert main(["demo", str(tmp_path / "notes.png")]) == 2
    assert re.search(r"error: .*notes\.png", capsys.readouterr().err)
