"""What a program written against release 0.1.0 relies on. Things may be added; nothing here may change."""

import json
import re
from pathlib import Path

import pytest

from nemo_automodel_patch.cli.main import main
from tests.support import nemo_rl_job as job
from tests.support import surface
from tests.support.omni import framed
from tests.support.processes import ROOT
from tests.support.vllm_images import phone_photo, photo

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
CODES = """
    ambiguous-grid expanded-twice grouping image-count impossible-count malformed media-missing no-sound-encoder
    normalisation not-expanded not-reported placeholders-missing processed-differently prompt-differs reordered resized
    resized-between-turns sound substituted swapped tiling transposed truncated video
"""


@pytest.fixture(scope="module")
def today():
    return surface.describe()


def test_every_name_takes_the_arguments_that_it_took(today):
    assert RELEASED["names"].keys() <= today["names"].keys()
    for name, before in RELEASED["names"].items():
        if before is None:
            continue
        now, known = today["names"][name], {parameter[0] for parameter in before}
        assert [parameter for parameter in now if parameter[0] in known] == before, name
        positional = [parameter for parameter in before if parameter[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert all(default is not None for added, _, default in now if added not in known), name


def test_every_command_takes_the_options_that_it_took(today):
    now = json.loads(json.dumps(today["commands"]))
    for name, (*form, choices) in RELEASED["commands"].items():
        assert now[name][:3] == form and set(choices) <= set(now[name][3]) and bool(choices) == bool(now[name][3]), name
    assert not [name for name in now.keys() - RELEASED["commands"].keys() if now[name][0] and " --" in name]


def test_the_settings_the_19_patches_and_their_status_fields_remain(today):
    assert set(RELEASED["settings"]) <= set(today["settings"])
    assert len(RELEASED["patches"]) == 19 and RELEASED["patches"].items() <= today["patches"].items()
    assert set(RELEASED["status fields"]) <= set(today["status fields"])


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
    assert {"refused", "outcome"} <= report["proof"].keys()
    assert set(RELEASED["status fields"]) <= report["patches"][0].keys()
    packages = {"nemo-automodel-patch", "python", "nemo-automodel", "torch", "transformers", "vllm", "nemo-rl"}
    assert packages | {"prime-rl"} <= report["versions"].keys()


def test_audits_json_fields_remain(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"vision_config": {"min_num_patches": 1024}}')
    (tmp_path / "phone.jpg").write_bytes(phone_photo())
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "<image>", "images": ["phone.jpg"]}')
    assert main(["audit", str(data), "--model", str(tmp_path), "--max-model-len", "8192", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    fields = {"line", "code", "detail", "image", "source", "generator_tokens", "learner_tokens", "context"}
    assert report["version"] == 1 and fields <= report["findings"][0].keys()
    assert {"rows", "images", "rows_with_findings", "rows_by_code", "context"} <= report["summary"].keys()


@pytest.mark.usefixtures("fresh_job")
def test_the_metrics_remain():
    data = job.train_data([[job.message(framed(300), images=[photo(480, 640)]), job.message([6], "assistant")]])
    names = "pixels_verified geometry_reproduced count_matched repaired masked masked_samples"
    assert {f"images/{name}" for name in names.split()} <= job.policy().train(data, None, gbs=1)[
        "all_mb_metrics"
    ].keys()
