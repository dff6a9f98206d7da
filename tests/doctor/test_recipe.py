"""`doctor --config`. Where NeMo-RL's checkout is importable, its own loader and recipes give the expected values."""

import importlib.util
import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import nemo_automodel_patch
from nemo_automodel_patch import settings
from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.families.nemotron_omni import SUPER
from nemo_automodel_patch.tools.doctor import installed, traps
from nemo_automodel_patch.tools.recipe import load
from tests.support import nemo_rl_job as job
from tests.support.omni import stock
from tests.support.processes import run_python

BASE = """
grpo: {num_prompts_per_step: 32, num_generations_per_prompt: 16}
policy:
  model_name: Qwen/Qwen2.5-VL-3B-Instruct
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step}, ${grpo.num_generations_per_prompt}}
  max_total_sequence_length: 512
  megatron_cfg: {enabled: false}
  dtensor_cfg: {enabled: true, _v2: true}
  generation:
    backend: vllm
    vllm_cfg:
      max_model_len: ${policy.max_total_sequence_length}
data_plane: {enabled: false}
logger: {key: '${oc.env:A_VARIABLE_THAT_IS_NOT_SET}', run: '???'}
cluster: {num_nodes: 4, gpus_per_node: 8}
"""
RECIPE = """defaults: ../base.yaml  # für später
policy:
  model_name: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
  max_total_sequence_length: 8192
  dtensor_cfg:
    automodel_kwargs:
      freeze_config: {freeze_vision_tower: true}
"""
DEDUPLICATE = "grpo.deduplicate_multimodal_data=true"


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)
    (tmp_path / "recipes").mkdir()
    (path := tmp_path / "recipes/omni.yaml").write_text(RECIPE, encoding="utf-8")
    return path


@pytest.fixture
def doctor(capsys):
    def run(path, *words):
        code = main(["doctor", "--json", "--config", str(path), *words])
        printed = capsys.readouterr()
        return code, json.loads(printed.out) if printed.out else printed.err

    return run


IN_FORWARD = ["strict insertion", "the seal"]


def lacking(report):
    return [each["name"] for each in report["protections"] if not each["applies"]]


def test_an_automodel_recipe_has_everything_and_is_told_what_to_set(recipe, doctor, monkeypatch):
    code, report = doctor(recipe)
    assert (code, report["protected"], lacking(report)) == (0, True, [])
    # 16 rows a rank, of at most 32,768 patches, at 2,560 bytes.
    assert report["set"].keys() == {f"{settings.FSDP_VISION}=1", f"{settings.FEATURE_CACHE_MB}=1280", DEDUPLICATE}
    short = doctor(recipe, f"+{DEDUPLICATE}", "policy.max_total_sequence_length=2048")[1]  # no room for a large image
    assert short["set"].keys() == {f"{settings.FSDP_VISION}=1"}
    monkeypatch.setenv(settings.FSDP_VISION, "1")
    assert f"{settings.FSDP_VISION}=1" not in doctor(recipe)[1]["set"]


@pytest.mark.each_release
def test_fused_attention_is_advised_only_if_automodels_loader_leaves_attention_eager(
    recipe, doctor, tmp_path, monkeypatch
):
    fast = f"{settings.FAST_VISION}=1"
    assert fast not in doctor(recipe)[1]["set"]

    present, older = Path(importlib.util.find_spec("nemo_automodel").origin).parent, tmp_path / "nemo_automodel"
    for name in ("__init__.py", "components/models/nemotron_omni/model.py", "_transformers/infrastructure.py"):
        (older / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(present / name, older / name)
    loader = older / "_transformers/infrastructure.py"
    loader.write_bytes(loader.read_bytes().replace(b"enable_radio_vit_fused_attn", b"do_nothing"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nemo_automodel", raising=False)
    assert fast in doctor(recipe)[1]["set"]

    monkeypatch.setenv(settings.FAST_VISION, "1")
    assert fast not in doctor(recipe)[1]["set"]


@pytest.mark.parametrize(
    ("override", "code", "missing"),
    [
        ("policy.megatron_cfg.enabled=true", 0, IN_FORWARD),
        ("+policy.dtensor_cfg.automodel_kwargs.force_hf=True", 0, ["encoder comparison", *IN_FORWARD]),
        ("policy.dtensor_cfg._v2=false", 0, ["encoder comparison", *IN_FORWARD]),
        ("+data.train.dataset_name=daily-omni", 1, ["the generator's video"]),
        ("+data.train=[{dataset_name: mmpr-tiny}, {dataset_name: avqa}]", 0, []),
        ("++policy.generation.vllm_cfg.video={num_frames: 32}", 1, ["the generator's video"]),
        ("+env.should_use_nemo_gym=true", 1, ["any protection"]),
        ("~policy.generation", 0, []),
    ],
)
def test_overrides_change_the_route(recipe, doctor, override, code, missing):
    found, report = doctor(recipe, override)
    assert (found, lacking(report)) == (code, missing)


def test_another_generator_and_the_off_switch_are_not_protected(recipe, doctor, monkeypatch):
    code, report = doctor(recipe, "policy.generation.backend=megatron")
    assert code == 1 and "the generator's pixels" in lacking(report)
    monkeypatch.setenv(settings.SWITCH, "0")
    assert doctor(recipe)[0] == 1


def test_the_checkpoints_config_wins_over_its_name(recipe, doctor, tmp_path):
    assert doctor(tmp_path / "base.yaml") == (0, doctor(tmp_path / "base.yaml")[1] | {"omni": False})
    assert "does not say which model" in doctor(recipe, f"policy.model_name={tmp_path.parent}/step_100")[1]
    for name, model_type, omni in (("step_200", "nemotron_h_omni", True), ("nemotron-omni", "qwen3_vl", False)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": model_type}))
        assert doctor(recipe, f"policy.model_name={tmp_path / name}")[1]["omni"] is omni


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_that_windows_saved_reads_the_same(recipe, doctor, encoding):
    expected = doctor(recipe)
    recipe.write_text(RECIPE, encoding=encoding, newline="\r\n")
    assert doctor(recipe) == expected


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        (RECIPE, ["policy.modelname=x"], "has no `policy.modelname`; to add it, write +policy.modelname=x"),
        (RECIPE, ["policy"], "write KEY=VALUE"),
        (RECIPE, ["policy.max_total_sequence_length=${nothing}"], "'nothing' not found"),
        ("defaults: [omni.yaml]", [], "inherits from itself"),
        ("defaults: gone.yaml", [], "gone.yaml, which omni.yaml names in `defaults`, does not exist"),
        ("defaults: 5", [], "`defaults` must name a file or list several, not be 5"),
        ("defaults: ../base.yaml\npolicy: [1]", [], "cannot be read"),
        ("policy: [1]", [], "has no `policy.model_name`"),
        (RECIPE, ["policy=[1]"], "does not apply"),
        ("policy:\n\tmodel_name: x", [], "line 2"),
        ("- a\n- b", [], "does not hold keys and values"),
        ("", [], "has no `policy.model_name`"),
    ],
)
def test_bad_input_names_its_cause(recipe, doctor, text, words, message):
    recipe.write_text(text, encoding="utf-8")
    code, error = doctor(recipe, *words)
    assert code == 2 and message in error


def test_it_needs_neither_torch_nor_transformers(recipe):
    code = "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None)\n"
    code += f"from nemo_automodel_patch.cli.main import main; sys.exit(main(['doctor', '--config', {str(recipe)!r}]))"
    assert "PREDICTED: full protection" in run_python(code).stdout


def test_report_mode_is_not_protected_and_lists_what_is_off(recipe, capsys, report_mode):
    assert main(["doctor", "--config", str(recipe)]) == 1
    text = capsys.readouterr().out
    assert "  off  giving the learner the generator's ids and media" in text and "\nREPORT MODE" in text


def test_the_installed_nemo_rl_is_checked(recipe, doctor, monkeypatch):
    """August's sends no pixels over the data plane."""
    policy = job.rl("models.policy.lm_policy").Policy
    assert "NeMo-RL" in doctor(recipe)[1]["checked_against"]
    code, report = doctor(recipe, "data_plane.enabled=true")
    assert code == 1 and ("sends no pixels" if job.REAL else "which is gone") in str(report["protections"])
    with stock(), monkeypatch.context() as changes:
        changes.setattr(policy, "train", lambda self: None)
        nemo_automodel_patch.apply()
        code, report = doctor(recipe)
        nemo_automodel_patch.revert()
    assert code == 1 and "the job stops before it trains" in report["protections"][0]["detail"]


@pytest.mark.automodel
def test_super_is_not_protected_where_the_composite_does_not_import(recipe, doctor, monkeypatch):
    model = "policy.model_name=nvidia/Nemotron-3.5-Super-120B-A12B"
    source = installed.installed_source  # from 0.7 on, AutoModel has a class for Super and needs no composite
    monkeypatch.setattr(installed, "installed_source", lambda *file: source(*file).replace(SUPER, "Another"))
    assert doctor(recipe, model)[0] == 0
    monkeypatch.delitem(sys.modules, "nemo_automodel_patch.model.composite")
    monkeypatch.delattr("nemo_automodel.components.models.common.HFCheckpointingMixin")
    code, report = doctor(recipe, model)
    assert code == 1 and "HFCheckpointingMixin" in report["protections"][0]["detail"]
    assert doctor(recipe)[0] == 0  # Nano has AutoModel's own class


def test_a_job_logs_what_doctor_prints(recipe, capsys, caplog, fresh_job):
    main(["doctor", "--config", str(recipe), "cluster.num_nodes=1", "cluster.gpus_per_node=1", f"+{DEDUPLICATE}"])
    lines = capsys.readouterr().out.strip().splitlines()[3:]
    summary = "\n".join(
        line for line in lines if not line.startswith(("  set  ", "  log-prob"))
    )  # advice is doctor's alone
    config = OmegaConf.to_container(load(recipe).policy, resolve=True)
    config["dtensor_cfg"] |= job.CONFIG["dtensor_cfg"]
    with caplog.at_level(logging.INFO, "nemo_rl.images"):
        job.policy(config=config)
    assert "\nPREDICTED: full protection" in summary and "PROTECTED" not in summary and summary in caplog.text


@pytest.mark.skipif(not job.recipes(), reason="needs NeMo-RL's checkout")
def test_every_recipe_of_nemo_rl_reads_as_its_own_loader_reads_it():
    files = job.rl("utils.config")
    overrides = ["policy.max_total_sequence_length=4096", "++policy.new.list=[1,a]", "+added=null", "~cluster"]
    for path in sorted(job.recipes().parent.rglob("*grpo*.yaml")):
        ours = OmegaConf.to_container(load(path, overrides))
        assert ours == OmegaConf.to_container(files.parse_hydra_overrides(files.load_config(path), overrides)), path


IMAGES = "+data.default.processor=vlm_hf_data_processor"
SIZES, LIGHT = "the generator's image sizes", ["the seal"]  # what a checked family never has


@pytest.mark.parametrize(
    ("override", "protected", "missing"),
    [
        ("policy.model_name=Qwen/Qwen3.5-35B-A3B-Base", True, []),
        ("policy.model_name=google/gemma-4-E4B-it", True, []),
        ("policy.megatron_cfg.enabled=true", True, ["the check in `forward`"]),
        ("+policy.generation.vllm_kwargs.mm_processor_kwargs.max_pixels=1000", False, [SIZES]),
        ("+policy.generation.vllm_kwargs.limit_mm_per_prompt.audio=1", False, ["a check of its sound"]),
        ("+policy.generation.vllm_cfg.limit_mm_per_prompt.video=1", False, ["a check of its video"]),
        ("policy.generation.backend=sglang", False, ["the generator's picture"]),
    ],
)
def test_a_checked_family_is_told_how_far_it_is_protected(recipe, doctor, tmp_path, override, protected, missing):
    code, report = doctor(tmp_path / "base.yaml", IMAGES, override)
    assert (code, report["omni"], report["protected"]) == (int(not protected), False, protected)
    assert report["family"] == ("gemma4" if "gemma" in override else "qwen-vl")
    assert sorted(lacking(report)) == sorted(LIGHT + missing)


def test_what_a_checked_family_does_not_cover(recipe, doctor, tmp_path, monkeypatch):
    base = tmp_path / "base.yaml"
    assert doctor(base)[1]["route"] is None  # it is trained on text
    for other in ("Qwen/Qwen3-8B", "Qwen/Qwen2.5-3B-Instruct", "google/gemma-3-4b-it"):
        assert doctor(base, IMAGES, f"policy.model_name={other}")[1]["family"] is None
    assert not doctor(base, IMAGES, "+env.should_use_nemo_gym=true", "+policy.is_vlm=true")[1]["protected"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))
    assert "its config has no" in doctor(base, IMAGES, f"policy.model_name={tmp_path}")[1]["protections"][0]["detail"]
    monkeypatch.setenv(settings.FAMILIES_OFF, "qwen-vl")
    assert lacking(doctor(base, IMAGES)[1]) == ["any protection"]


@pytest.mark.skipif(not job.recipes(), reason="needs NeMo-RL's checkout")
def test_nemo_rls_qwen_and_gemma_recipes_are_protected_unless_they_train_on_sound(doctor):
    paths = [path for kind in ("qwen", "gemma") for path in job.recipes().glob(f"*{kind}*.yaml")]
    assert len(paths) >= 11
    for path in paths:
        code, report = doctor(path)
        assert (code, report["protected"]) == (int("omni" in path.name), "omni" not in path.name), path
        assert ("a check of its sound" in lacking(report)) == ("omni" in path.name), path
        assert ("the check in `forward`" in lacking(report)) == ("megatron" in path.name), path


SAMPLING, RAW = "++policy.generation", "++policy.generation.vllm_cfg.logprobs_mode=raw_logprobs"
PROCESSED, THRESHOLD = RAW.replace("raw", "processed"), "+grpo.seq_logprob_error_threshold=2"


@pytest.mark.parametrize(
    ("overrides", "code", "words"),
    [
        ([RAW, f"{SAMPLING}.temperature=1.0", f"{SAMPLING}.top_p=1.0", f"{SAMPLING}.top_k=null"], None, ""),
        ([RAW, f"{SAMPLING}.temperature=0.7"], "temperature", "temperature=0.7: vLLM's raw"),
        ([f"{SAMPLING}.temperature=1.2"], "temperature", "logprobs_mode=processed_logprobs"),  # vLLM's default is raw
        ([PROCESSED, f"{SAMPLING}.temperature=0.7", f"{SAMPLING}.bad_words=[]"], None, ""),
        ([f"{SAMPLING}.backend=megatron", f"{SAMPLING}.temperature=0.7"], None, ""),
        ([RAW, f"{SAMPLING}.top_p=0.95"], "top-p", "vLLM's raw"),
        ([PROCESSED, f"{SAMPLING}.top_k=20"], "top-p", "different tokens"),
        ([PROCESSED, f"{SAMPLING}.bad_words=[<image>]"], "banned-words", "bad_words"),
        (["+policy.precision=bfloat16", f"{SAMPLING}.vllm_cfg.precision=bfloat16"], None, ""),
        (["+policy.precision=bfloat16", f"{SAMPLING}.vllm_cfg.precision=fp8"], "precision", "precision=fp8"),
        ([f"{SAMPLING}.vllm_cfg.kv_cache_dtype=fp8_e4m3"], "precision", "kv_cache_dtype"),
        ([f"{SAMPLING}.vllm_kwargs.mamba_ssm_cache_dtype=float16"], "precision", "mamba"),
        (["+grpo.async_grpo.enabled=true"], "stale", "older weights"),
        ([THRESHOLD, "+loss_fn.force_on_policy_ratio=true"], "hidden", "leaves out the worst rows"),
        (["+loss_fn.force_on_policy_ratio=true"], "hidden", "seq_logprob_error_threshold"),
        (["+env.should_log_nemo_gym_responses=true"], "no-dump", "env.should_log_nemo_gym_responses=false"),
        (["+async_rl.max_inflight_prompts=8"], "no-dump", "single controller"),
        (["+ppo.async_ppo.enabled=false"], "no-dump", "ppo.async_ppo.enabled=true"),
    ],
)
def test_a_trap_for_the_log_prob_error_is_named(recipe, doctor, overrides, code, words):
    found = doctor(recipe, *overrides)[1]["traps"]
    assert [(trap["code"], words in trap["detail"]) for trap in found] == ([(code, True)] if code else [])


@pytest.mark.parametrize("model", ["nvidia/Nemotron-3-Nano-Omni", "Qwen/Qwen3-8B"])
def test_a_trap_is_printed_for_any_model_and_leaves_the_verdict(recipe, capsys, model):
    assert main(["doctor", "--config", str(recipe), f"policy.model_name={model}", f"{SAMPLING}.temperature=0.7"]) == 0
    *_, trap, verdict = capsys.readouterr().out.splitlines()
    assert "policy.generation.temperature=0.7" in trap and verdict.startswith(("PREDICTED", "NOT A NEMOTRON"))


@pytest.mark.skipif(not job.recipes(), reason="needs NeMo-RL's checkout")
def test_six_of_nemo_rls_omni_recipes_write_no_dump():
    paths = set(job.recipes().glob("*nemotron*omni*.yaml"))
    silent = {path for path in paths if "no-dump" in dict(traps.find(path, ()))}
    assert silent == {path for path in paths if "super" in path.name or "circle-click" in path.name}
    assert (len(silent), len(paths)) == (6, 12)
