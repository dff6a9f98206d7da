"""`convert` on a step's folder as NeMo-RL lays it out."""

import json
import shutil

import pytest
import torch
from PIL import Image

from nemo_automodel_patch.checkpoint import CheckpointError, convert_checkpoint
from tests.support import checkpoints, reference, vllm_checkpoints, vllm_engine

TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def nemo_rl_step(step, dtype=torch.bfloat16, model_name="/gone/base"):
    """The config says float32, as NeMo-RL loads it, and the tokenizer lies apart from the weights."""
    model, toy = step / "policy/weights/model", vllm_checkpoints.toy("nano")
    checkpoints.write_rank_file(model, vllm_checkpoints.weights("nano", dtype))
    for names, folder in (
        (("config.json", "configuration.py"), model / ".hf_metadata"),
        (TOKENIZER, step / "policy/tokenizer"),
    ):
        folder.mkdir()
        for name in names:
            shutil.copy(toy / name, folder)
    (step / "config.yaml").write_text(f"policy:\n  model_name: {model_name}\n  precision: bfloat16")
    return step


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("stored", "stated"), [(torch.bfloat16, "bfloat16"), (torch.float16, "float16"), (torch.float32, "bfloat16")]
)
def test_the_config_gets_the_tensors_dtype_or_for_master_weights_the_runs(tmp_path, stored, stated):
    saved = nemo_rl_step(tmp_path / "step_3", stored) / "policy/weights/model/.hf_metadata"
    config = config_of(saved)
    config["sound_config"]["torch_dtype"] = "float32"
    config["vision_config"]["args"]["dtype"] = config["llm_config"]["mamba_ssm_cache_dtype"] = "float32"
    (saved / "config.json").write_text(json.dumps(config))
    convert_checkpoint(tmp_path / "step_3", tmp_path / "out", "hf", verify=True)
    config["dtype"] = config["llm_config"]["dtype"] = config["sound_config"]["torch_dtype"] = stated
    assert config_of(tmp_path / "out") == config


def test_a_config_that_runs_float32_weights_in_bfloat16_is_kept(tmp_path):
    source = vllm_checkpoints.toy("nano", "bfloat16")
    convert_checkpoint(source, tmp_path / "out", "hf")
    assert (tmp_path / "out/config.json").read_bytes() == (source / "config.json").read_bytes()


@pytest.mark.parametrize("named", ["", "policy", "policy/weights", "policy/weights/model"])
def test_without_the_base_the_tokenizer_and_template_are_the_steps(tmp_path, named):
    step = nemo_rl_step(tmp_path / "step_3")
    convert_checkpoint(step / named, tmp_path / "out", "hf")
    for name in TOKENIZER:
        assert (tmp_path / "out" / name).read_bytes() == (step / "policy/tokenizer" / name).read_bytes()


def test_the_runs_template_wins_over_the_bases(tmp_path):
    step = nemo_rl_step(tmp_path / "step_3", model_name=vllm_checkpoints.toy("nano"))
    (step / "policy/tokenizer/chat_template.jinja").write_text("the run's")
    convert_checkpoint(step, tmp_path / "out", "hf")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "the run's"


@pytest.mark.one_vllm
def test_vllm_answers_about_an_image_which_the_saved_config_does_not_let_it(tmp_path):
    def answer(folder):
        llm, _ = vllm_engine.start(folder, dtype="bfloat16", max_model_len=256)  # what "auto" is on a GPU
        prompt = vllm_engine.prompt([Image.new("RGB", (64, 64), "red")])
        return llm.generate(prompt, vllm_engine.one_token(), use_tqdm=False)[0].outputs[0].token_ids

    step = nemo_rl_step(tmp_path / "step_3")
    convert_checkpoint(step, tmp_path / "out", "hf")
    assert answer(tmp_path / "out") == [5]
    shutil.copy(step / "policy/weights/model/.hf_metadata/config.json", tmp_path / "out")
    with pytest.raises(RuntimeError, match=r"(?i)dtype|bfloat16"):
        answer(shutil.copytree(tmp_path / "out", tmp_path / "as-saved"))


@pytest.mark.parametrize("named", ["", "policy", "policy/weights", "policy/weights/iter_0000000"])
@pytest.mark.parametrize("description", ["metadata.json", "common.pt"])
def test_megatrons_save_is_refused_with_the_converter_that_reads_it(tmp_path, named, description):
    (iteration := tmp_path / "step_3/policy/weights/iter_0000000").mkdir(parents=True)
    for name in (description, ".metadata", "__0_0.distcp", "run_config.yaml"):
        (iteration / name).touch()
    with pytest.raises(CheckpointError, match=f"convert_megatron_to_hf.py .* --megatron-ckpt-path {iteration} "):
        convert_checkpoint(tmp_path / "step_3" / named, tmp_path / "out", "hf", base=reference.toy_checkpoint("nano"))
