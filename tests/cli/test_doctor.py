import json
import sys

import pytest

from nemo_automodel_patch.activation.table import PATCHES
from nemo_automodel_patch.cli.main import main
from tests.support import stand_in
from tests.support.omni import stock
from tests.support.processes import run

DOCTOR = [sys.executable, "-m", "nemo_automodel_patch", "doctor"]


@pytest.mark.automodel
def test_a_new_process_is_protected():
    import nemo_automodel

    done = run([*DOCTOR, "--json"])
    report = json.loads(done.stdout)
    assert done.stderr == "", "other projects' warnings should not show"
    assert report["protected"] and "4 placeholders" in report["proof"]["outcome"]
    assert nemo_automodel.__version__.startswith(report["versions"]["nemo-automodel"])
    assert [patch["name"] for patch in report["patches"]] == [patch.name for patch in PATCHES]


@pytest.mark.each_release
def test_the_proof_holds(capsys):
    assert main(["doctor"]) == 0 and capsys.readouterr().out.endswith("\nPROTECTED\n")


@pytest.mark.automodel
@pytest.mark.parametrize(
    "name", ["FEATURE_CACHE_MB", "FSDP_VISION", "FAST_VISION", "COMPOSITE", "MAX_MASKED", "RESIZE"]
)
def test_a_bad_setting_is_named_by_doctor_and_when_a_model_is_built(monkeypatch, capsys, name):
    from nemo_automodel_patch.cli import toy

    monkeypatch.setenv(setting := f"NEMO_AUTOMODEL_PATCH_{name}", "2GB")
    assert main(["doctor"]) == 1 and f"NOT PROTECTED: {setting} must be" in capsys.readouterr().out
    with pytest.raises(ValueError, match=f"{setting} must be .*, not '2gb'"):
        toy.build()


@pytest.mark.each_release
def test_stock_fails_the_proof(capsys):
    with stock():
        assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "the model returned logits" in output and "NOT PROTECTED" in output


@pytest.mark.automodel
def test_the_proof_does_not_trust_the_patchs_own_account(monkeypatch, capsys):
    from nemo_automodel.components.models.nemotron_omni.model import ModelClass

    monkeypatch.setattr(ModelClass, "forward", ModelClass.forward.__wrapped__)
    assert main(["doctor", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["patches"][0]["state"] == "live"


@pytest.mark.each_release
def test_it_works_without_timm(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm.layers.config", None)
    assert main(["doctor"]) == 0
    with stock():
        assert main(["doctor"]) == 1
    assert "accepted without a check" in capsys.readouterr().out


def test_an_automodel_that_cannot_be_imported_is_a_finding(tmp_path):
    stand_in.write(tmp_path, "raise OSError('no CUDA here')")
    done = run(DOCTOR, env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert done.returncode == 1 and "OSError: no CUDA here" in done.stdout
