"""Which checkpoint a run started from: `convert` prints it, and asks where a name could mean another."""

import json
import shutil

import pytest
import torch
import yaml
from huggingface_hub import constants

from nemo_automodel_patch.cli.main import main
from tests.support import checkpoints, reference
from tests.support.checkpoints import LAYERS, read

MODULE, WITNESS = f"base_model.model.{LAYERS}.2.mixer.q_proj", "language_model.backbone.norm_f.weight"
FIRST, SECOND = "1" * 40, "2" * 40


def model(folder, number):
    """A checkpoint that shows its `number` in a tensor that no LoRA changes."""
    tensors = checkpoints.as_released("super")
    tensors[WITNESS].fill_(number)
    return checkpoints.write(folder, tensors, reference.toy_config("super"))


def lora_step(step, name, checkpoint_dir="run", loaded=None, trainer="automodel", **options):
    factors = {f"{MODULE}.lora_A.weight": torch.ones(1, 64), f"{MODULE}.lora_B.weight": torch.ones(64, 1)}
    inner = "model" if trainer == "automodel" else "policy/weights/model"
    checkpoints.write_adapter(step / inner, factors, r=1, lora_alpha=1, base_model_name_or_path=str(loaded or name))
    saving = {"checkpoint_dir": str(checkpoint_dir)}
    if trainer == "automodel":
        recipe = {"model": {"pretrained_model_name_or_path": str(name)} | options, "checkpoint": saving}
    else:
        recipe = {"policy": {"model_name": str(name)}, "checkpointing": saving}
    (step / "config.yaml").write_text(yaml.safe_dump(recipe))
    return step


@pytest.fixture
def merge(tmp_path, capsys, monkeypatch):
    """Merges from a folder that has a `base` of its own. Returns the number of the model merged into, and the text."""
    monkeypatch.chdir(model(tmp_path / "elsewhere/base", 9).parent)

    def run(source, *words):
        status = main(["convert", str(source), str(tmp_path / "out"), "--to", "hf", "--merge", "--verify", *words])
        return None if status else int(read(tmp_path / "out")[WITNESS][0]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("trainer", ["automodel", "nemo_rl"])
@pytest.mark.parametrize(("name", "way"), [("base", "run"), ("../models/base", "./results/sft/")])
def test_a_relative_name_counts_from_where_the_run_was_started(merge, tmp_path, trainer, name, way):
    (project := tmp_path / "project").mkdir()
    base = model((project / name).resolve(), 1)
    number, said = merge(lora_step(project / way / "step_1", name, way, trainer=trainer))
    assert number == 1 and f"  base: {base}\n" in said


def test_so_it_does_where_the_steps_lie_behind_a_link(merge, tmp_path):
    model(tmp_path / "project/base", 1)
    (tmp_path / "project/run").symlink_to(lora_step(tmp_path / "scratch/run/step_1", "base").parent)
    assert merge(tmp_path / "project/run/step_1")[0] == 1
    model(tmp_path / "scratch/base", 2)
    number, said = merge(tmp_path / "project/run/step_1", "--overwrite")
    assert number is None and "in doubt" in said


@pytest.mark.parametrize("way", ["/scratch/run", "renamed", "../run"])
def test_where_the_save_does_not_show_that_place_it_asks(merge, tmp_path, way):
    base, step = model(tmp_path / "project/base", 1), lora_step(tmp_path / "project/run/step_1", "base", way)
    number, said = merge(step)
    assert number is None and "--base" in said
    assert merge(step, "--base", str(base))[0] == 1


def test_a_name_from_the_command_line_wins_over_the_saved_recipe_which_lacks_it(merge, tmp_path):
    step = lora_step(tmp_path / "run/step_1", model(tmp_path / "usual", 1), loaded=model(tmp_path / "other", 2))
    assert merge(step)[0] == 2


def test_a_full_save_whose_recipe_and_config_name_two_models_asks(tmp_path, capsys):
    step = lora_step(tmp_path / "run/step_1", model(tmp_path / "usual", 1))
    shutil.rmtree(step / "model")
    (checkpoints.write_rank_file(step / "model", read(tmp_path / "usual")) / ".hf_metadata").mkdir()
    config = reference.toy_config("super") | {"_name_or_path": str(model(tmp_path / "other", 2))}
    (step / "model/.hf_metadata/config.json").write_text(json.dumps(config))
    assert main(["convert", str(step), str(tmp_path / "out"), "--to", "hf"]) == 2
    assert "in doubt" in capsys.readouterr().err


def test_a_recipe_that_only_lies_near_an_adapter_is_not_its_own(merge, tmp_path):
    step = lora_step(tmp_path / "project", model(tmp_path / "usual", 1), loaded="N/A")
    number, said = merge((step / "model").rename(step / "downloaded"))
    assert number is None and "--base" in said


class TestFromTheHub:
    @pytest.fixture(autouse=True)
    def repository(self, tmp_path, monkeypatch):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        repository = tmp_path / "hub/models--org--omni"
        model(repository / "snapshots" / FIRST, 1)
        model(repository / "snapshots" / SECOND, 2)
        (repository / "refs").mkdir()
        (repository / "refs/v1").write_text(FIRST)
        (repository / "refs/main").write_text(SECOND)
        return repository

    @pytest.mark.parametrize("revision", ["v1", FIRST])
    def test_the_revision_is_followed(self, merge, tmp_path, revision):
        number, said = merge(lora_step(tmp_path / "run/step_1", "org/omni", revision=revision))
        assert number == 1 and FIRST in said

    def test_so_is_the_runs_own_cache(self, merge, tmp_path):
        cache = (tmp_path / "hub").rename(tmp_path / "own")
        assert merge(lora_step(tmp_path / "run/step_1", "org/omni", revision="v1", cache_dir=str(cache)))[0] == 1

    def test_a_revision_that_is_not_here_is_not_replaced(self, merge, tmp_path):
        number, said = merge(lora_step(tmp_path / "run/step_1", "org/omni", revision="v0"))
        assert number is None and "--base" in said

    def test_without_one_it_asks_only_if_the_weights_have_changed(self, merge, tmp_path, repository):
        step = lora_step(tmp_path / "run/step_1", "org/omni", revision=None)
        number, said = merge(step)
        assert number is None and FIRST in said and SECOND in said
        for file in (repository / "snapshots" / FIRST).glob("*.safetensors"):
            file.unlink()
            file.symlink_to(f"../{SECOND}/{file.name}")
        assert merge(step)[0] == 2
