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
def test_it_leads_with_a_few_lines_and_lists_the_patches_on_request(capsys):
    main(["doctor"])
    assert len(capsys.readouterr().out.splitlines()) <= 10
    main(["doctor", "--patches"])
    text = capsys.readouterr().out
    assert all(f"  {patch.name} " in text for patch in PATCHES)


@pytest.mark.automodel
def test_in_report_mode_the_mismatch_is_counted_and_nothing_is_protected(capsys, report_mode):
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "the model returned logits" in text and "NOT PROTECTED: report mode only counts" in text
    assert report_mode and "running the sound encoder as vLLM does" in text


def family_proofs(capsys):
    main(["doctor", "--json"])
    return {each["name"]: each for each in json.loads(capsys.readouterr().out)["families"]}


@pytest.mark.each_release
def test_each_installed_family_is_proved_with_a_mismatch(capsys):
    from nemo_automodel._transformers.registry import MODEL_ARCH_MAPPING

    homes = {entry[0] for entry in MODEL_ARCH_MAPPING.values()}
    proofs = family_proofs(capsys)
    assert proofs.keys() == {patch.name for patch in PATCHES if patch.lenient and patch.target in homes} | {
        "loaded-models"
    }
    assert all(each["refused"] and "2 placeholders at 2..3, but" in each["outcome"] for each in proofs.values())


@pytest.mark.automodel
def test_a_family_that_is_off_or_not_really_checked_is_named(monkeypatch, capsys):
    from nemo_automodel.components.models.kimivl.model import KimiVLForConditionalGeneration as Kimi

    monkeypatch.setattr(Kimi, "forward", Kimi.forward.__wrapped__)
    monkeypatch.setenv("NEMO_AUTOMODEL_PATCH_FAMILIES_OFF", "mistral")
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert output.endswith("PROTECTED for Nemotron Omni, but NOT for mistral3, mistral4, kimi-vl.\n")
    assert "FAMILIES_OFF has mistral" in output and "the mismatch was accepted without a check" in output


@pytest.mark.automodel
@pytest.mark.parametrize(
    "name",
    [
        "MODE",
        "MAX_ENCODER_GAP",
        "FEATURE_CACHE_MB",
        "FSDP_VISION",
        "FAST_VISION",
        "COMPOSITE",
        "MAX_MASKED",
        "RESIZE",
        "FAMILIES_OFF",
    ],
)
def test_a_bad_setting_is_named_by_doctor_and_when_a_model_is_built(monkeypatch, capsys, name):
    from nemo_automodel_patch.tools.doctor import toy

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
