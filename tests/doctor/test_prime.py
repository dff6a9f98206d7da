"""`doctor` where Prime-RL is installed, and `--config` of its TOML."""

import json
import sys
from pathlib import Path

import pytest

from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.tools.audit.recipe import read_recipe
from nemo_automodel_patch.tools.doctor import command, traps
from tests.support import manual, prime_stand_in
from tests.support.prime_stand_in import AUGUST, LATER
from tests.support.reference import toy_config


@pytest.fixture
def doctor(tmp_path, capsys, monkeypatch):
    """Runs it with this layout of Prime-RL, and without AutoModel unless that is to refuse a mismatch."""

    def run(layout, *arguments, automodel=False):
        prove = command._prove
        monkeypatch.setattr(command, "_prove_family", lambda patch, _: {"name": patch.name, "refused": True})
        monkeypatch.setattr(command, "_prove", lambda name: (True, "refused") if name == "comparison" else prove(name))
        for name in ("vllm", "nemo_rl", *([] if automodel else ["nemo_automodel"])):
            monkeypatch.setitem(sys.modules, name, None)
        with prime_stand_in.installed(tmp_path / "site", layout):
            status = main(["doctor", *map(str, arguments)])
        return status, capsys.readouterr().out.splitlines()[-1]

    return run


@pytest.fixture
def config(tmp_path):
    """The guide's config, for a checkpoint on this machine."""
    (tmp_path / "config.json").write_text(json.dumps(toy_config("super")))
    (text,) = manual.blocks("prime-rl", "toml")
    (path := tmp_path / "rl.toml").write_text(text.replace("/models/nemotron-omni", str(tmp_path)))
    return path


def test_prime_rl_is_protected_without_automodel(doctor):
    assert doctor(AUGUST) == (0, "PROTECTED for Prime-RL, if vLLM has this package too.")


@pytest.mark.automodel
def test_the_later_layout_is_not_protected_whatever_automodel_does(doctor):
    status, verdict = doctor(LATER, automodel=True)
    assert status == 1 and verdict.startswith("NOT PROTECTED: this Prime-RL has no `prime_rl.multimodal`")


@pytest.mark.parametrize("lost", ["trainer/rl/data.py", "trainer/multimodal.py"])
def test_nor_is_a_tree_that_lacks_a_hooks_target(doctor, lost):
    status, verdict = doctor({name: text for name, text in AUGUST.items() if name != lost})
    assert status == 1 and "NOT PROTECTED" in verdict and "does not have it" in verdict


def test_nor_is_report_mode(doctor, report_mode):
    assert doctor(AUGUST)[1].startswith("NOT PROTECTED: report mode only counts")


@pytest.mark.parametrize(
    ("layout", "overrides", "status", "verdict"),
    [
        (AUGUST, [], 0, "PROTECTED, if vLLM"),
        (LATER, [], 1, "has no `prime_rl.multimodal`"),
        (AUGUST, ["model.vlm=None"], 1, "Set model.vlm.vision_encoder_attr=model.vision_model, model.vlm.language"),
        (AUGUST, ["inference.vllm.trust_remote_code=false"], 1, "Set inference.vllm.trust_remote_code=true"),
        (AUGUST, ['inference.env_vars.NEMO_AUTOMODEL_PATCH="0"'], 1, "`inference.env_vars` has NEMO_AUTOMODEL_PATCH=0"),
        (AUGUST, ["model.name=Qwen/Qwen3.5-4B"], 0, "NOT A NEMOTRON OMNI CONFIG"),
    ],
)
def test_a_configs_protection_is_predicted(doctor, config, layout, overrides, status, verdict):
    found = doctor(layout, "--config", config, *overrides)
    assert found[0] == status and verdict in found[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[model\n", "is not TOML in UTF-8"),
        ("[model]".encode("utf-16"), "is not TOML in UTF-8"),
        (b"seq_len = 4096", "does not name its model"),
        (b"model.name = 3", "`model.name` must be text, not 3"),
    ],
)
def test_a_bad_config_is_named(tmp_path, capsys, text, message):
    (path := tmp_path / "rl.toml").write_bytes(text)
    assert main(["doctor", "--config", str(path)]) == 2 and message in capsys.readouterr().err


def test_audit_takes_the_model_and_vllms_limits(config):
    engine = [
        "max_model_len=8192",
        "limit_mm_per_prompt.image=4",
        "media_io_kwargs.image.rgba_background_color=[0,0,0]",
    ]
    recipe = read_recipe(config, [f"inference.vllm.{each}" for each in engine], "rows.jsonl")
    assert Path(recipe.model) == config.parent and [each.where for each in recipe.datasets] == ["rows.jsonl"]
    assert (recipe.max_model_len, recipe.most, recipe.background) == (8192, {"image": 4}, (0, 0, 0))
    with pytest.raises(ValueError, match="name a dataset as DATA"):
        read_recipe(config, [], None)


RAW, SAMPLING = "inference.vllm.logprobs_mode=raw_logprobs", "orchestrator.train.sampling"


@pytest.mark.parametrize(
    ("overrides", "codes"),
    [
        ([f"{SAMPLING}.temperature=0.7", f"{SAMPLING}.extra_body={{top_k = -1, seed = 3}}"], []),
        ([RAW, f"{SAMPLING}.temperature=1"], []),
        ([RAW, f"{SAMPLING}.temperature=0.7", "orchestrator.train.source=[{}, {}]"], ["temperature"]),
        ([RAW, "orchestrator.train.source=[{}, {sampling = {temperature = 0.6}}]"], ["temperature"]),
        ([f"{SAMPLING}.extra_body.top_k=20"], ["top-p"]),
        (["inference.vllm.quantization=fp8"], ["precision"]),
        (["trainer.enable_token_export=false"], ["no-dump"]),
    ],
)
def test_traps_for_the_log_prob_error(config, overrides, codes):
    assert [code for code, _ in traps.find(config, overrides)] == codes
