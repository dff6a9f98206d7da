"""What a program written against release 0.1.0 or 0.2.0 relies on. Things may be added; nothing here may change."""

import json
import re
from pathlib import Path

import pytest

from nemo_automodel_patch.cli.main import main
from tests.support import dumps, surface
from tests.support import nemo_rl_job as job
from tests.support.omni import framed
from tests.support.processes import ROOT
from tests.support.vllm_images import phone_photo, photo

PATCH_COUNTS = {"0.1.0": 19, "0.2.0": 50}
CODES = """
    ambiguous-grid expanded-twice grouping image-count impossible-count malformed media-missing no-sound-encoder
    normalisation not-expanded not-reported placeholders-missing processed-differently prompt-differs reordered resized
    resized-between-turns sound substituted swapped tiling transposed truncated video
    ambiguous-order encoder-differs joined-videos miscounted other-frames other-sound stray-placeholder too-many-masked
    uncut-sound
"""
FIGURES = {"rows", "tokens", "error", "typical_error", "mismatch_kl"}


@pytest.fixture(scope="module", params=PATCH_COUNTS)
def released(request):
    """The surface that `tests.support.surface` printed at a release."""
    printed = json.loads(Path(__file__).with_name(f"surface-{request.param}.json").read_text())
    assert len(printed["patches"]) == PATCH_COUNTS[request.param]
    return printed


@pytest.fixture(scope="module")
def today():
    return surface.describe()


def test_every_name_takes_the_arguments_that_it_took(released, today):
    assert released["names"].keys() <= today["names"].keys()
    for name, before in released["names"].items():
        if before is None:
            continue
        now, known = today["names"][name], {parameter[0] for parameter in before}
        assert [parameter for parameter in now if parameter[0] in known] == before, name
        positional = [parameter for parameter in before if parameter[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(default is not None for added, _, default in now if added not in known), name


def test_every_command_takes_the_options_that_it_took(released, today):
    now = json.loads(json.dumps(today["commands"]))
    for name, (*form, choices) in released["commands"].items():
        assert now[name][:3] == form and set(choices) <= set(now[name][3]) and bool(choices) == bool(now[name][3]), name
    assert not [name for name in now.keys() - released["commands"].keys() if now[name][0] and " --" in name]


def test_the_settings_the_patches_and_their_status_fields_remain(released, today):
    assert set(released["settings"]) <= set(today["settings"])
    moved = {"nemo-rl-video": "nemo_rl.environments.nemotron_utils"}  # to where its function is defined
    assert {name: moved.get(name, each) for name, each in released["patches"].items()}.items() <= today[
        "patches"
    ].items()
    assert set(released["status fields"]) <= set(today["status fields"])


def test_every_error_code_remains():
    source = "".join(path.read_text() for path in (ROOT / "nemo_automodel_patch").rglob("*.py"))
    assert set(CODES.split()) <= set(re.findall(r'[cC]ause\(\s*"([a-z-]+)"', source))


def test_the_start_up_entries_that_installs_refer_to_remain():
    from nemo_automodel_patch.activation.hook import start
    from nemo_automodel_patch.integrations.vllm.plugin import register

    assert callable(start) and callable(register)
    assert (ROOT / "nemo_automodel_patch/activation/site/sitecustomize.py").is_file()


def test_doctors_json_fields_remain(capsys):
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert {"protected", "proof", "executable", "versions", "patches"} <= report.keys()
    assert {"families", "bad_settings", "location"} <= report.keys()
    assert {"name", "refused", "outcome"} <= report["families"][0].keys()
    assert {"refused", "outcome"} <= report["proof"].keys()
    assert {"name", "state", "detail", "target", "reason", "retire"} <= report["patches"][0].keys()
    packages = {"nemo-automodel-patch", "python", "nemo-automodel", "torch", "transformers", "vllm", "nemo-rl"}
    assert packages | {"prime-rl"} <= report["versions"].keys()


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
    assert json.loads(drop_list.read_text()) == stored | {"dataset": str(data)}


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
    data = job.train_data([[job.message(framed(300), images=[photo(480, 640)]), job.message([6], "assistant")]])
    names = "pixels_verified geometry_reproduced count_matched repaired masked masked_samples"
    assert {f"images/{name}" for name in names.split()} <= job.policy().train(data, None, gbs=1)[
        "all_mb_metrics"
    ].keys()
