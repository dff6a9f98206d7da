"""The codes, the JSON fields and the metrics that the manual of a release shows. More may be added."""

import json
import re
from pathlib import Path

import pytest

from nemo_automodel_patch.cli.main import main
from tests.support import dumps
from tests.support import nemo_rl_job as job
from tests.support.omni import framed
from tests.support.processes import ROOT
from tests.support.vllm_images import phone_photo, photo

CODES = """
    ambiguous-grid expanded-twice grouping image-count impossible-count malformed media-missing no-sound-encoder
    normalisation not-expanded not-reported placeholders-missing processed-differently prompt-differs reordered resized
    resized-between-turns sound substituted swapped tiling transposed truncated video
    ambiguous-order encoder-differs joined-videos miscounted other-frames other-sound stray-placeholder too-many-masked
    uncut-sound
"""
FIGURES = {"rows", "tokens", "error", "typical_error", "mismatch_kl"}


def test_every_error_code_remains():
    source = "".join(path.read_text() for path in (ROOT / "nemo_automodel_patch").rglob("*.py"))
    assert set(CODES.split()) <= set(re.findall(r'[cC]ause\(\s*"([a-z-]+)"', source))


def test_doctors_json_fields_remain(capsys):
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert {"protected", "proof", "executable", "versions", "patches"} <= report.keys()
    assert {"families", "bad_settings", "location"} <= report.keys()
    assert "refused" in report["families"][0]
    assert {"name", "state", "detail", "target", "reason", "retire"} <= report["patches"][0].keys()


def test_audits_json_fields_remain(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"vision_config": {"min_num_patches": 1024}}')
    (tmp_path / "phone.jpg").write_bytes(phone_photo())
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "<image>", "images": ["phone.jpg"]}')
    outputs = ["--json", "--drop-list", str(drop_list := tmp_path / "drop.jsonl")]
    assert main(["audit", str(data), "--model", str(tmp_path), "--max-model-len", "8192", *outputs]) == 1
    report = json.loads(capsys.readouterr().out)
    fields = {"line", "code", "detail", "image", "source", "generator_tokens", "learner_tokens", "context"}
    fields |= {"dataset", "row", "id", "prompt", "video", "sound"}
    assert report["version"] == 1 and fields <= report["findings"][0].keys()
    assert {"rows", "images", "rows_with_findings", "rows_by_code", "context"} <= report["summary"].keys()
    fields = {"name", "rows", "images", "videos", "sounds", "rows_with_findings", "skipped", "columns", "passed_over"}
    assert fields <= report["datasets"][0].keys()
    stored = json.loads(Path(__file__).with_name("drop-list-v1.jsonl").read_text())
    data.write_text('{"prompt": "<image><image>", "images": ["phone.jpg"]}')  # only such a row is listed today
    assert main(["audit", str(data), "--model", str(tmp_path), "--max-model-len", "8192", *outputs]) == 1
    assert json.loads(drop_list.read_text()) == stored | {"dataset": str(data), "codes": ["placeholders", "rotated"]}


def test_diagnoses_json_fields_remain(tmp_path, capsys):
    report = dumps.diagnose(capsys, dumps.write(tmp_path, [dumps.rollout(dumps.prompt(8), [0.01] * 20)]))
    assert report["version"] == 1 and {"code", "headline", "reason", "next"} <= report["verdict"].keys()
    assert {"healthy_error", "rows", "masked_rows", "families", "worst_masked", "notes"} <= report.keys()
    assert {"media", "kind", "images", "image_tokens", "turn", "agent"} <= report["by"].keys()
    (step,), (worst,) = report["steps"], report["worst"]
    assert {"file", "step", "rows", "masked_rows", "verdict"} <= step.keys()
    for figures in (report["trained"], step["trained"], step["with_media"], step["without_media"]):
        assert figures.keys() >= FIGURES
    fields = {"file", "step", "index", "line", "media_tokens", "worst_position", "text"}
    assert fields | FIGURES - {"rows"} <= worst.keys()


@pytest.mark.usefixtures("fresh_job")
def test_the_metrics_remain():
    policy = job.gym_policy()
    data = job.train_data([[job.message(framed(300), images=[photo(480, 640)]), job.message([6], "assistant")]])
    names = "pixels_verified geometry_reproduced count_matched repaired masked masked_samples"
    assert {f"images/{name}" for name in names.split()} <= policy.train(data, None, gbs=1)["all_mb_metrics"].keys()
