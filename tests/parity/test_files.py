"""What `parity` finds before it starts an engine: how two checkpoints differ, and what a recipe asks in vain."""

import json
from unittest import mock

import pytest
import torch

from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.tools.parity import asked, halves
from tests.support import parity, vllm_checkpoints
from tests.support.parity import LAYERS, changed


@pytest.fixture
def findings(tmp_path, capsys):
    """Runs the command until it would start its engine. Returns what the learner's half has found by then."""

    def run(model, generator, *words):
        from nemo_automodel_patch.tools.parity import learner

        found = {}

        def half(name, python, job, progress):
            if name == "engine":
                raise ValueError("the engine was reached")
            found.update(learner.main(job, progress))
            return found

        (tmp_path / "rows.jsonl").write_text('{"prompt": "abc"}')
        words = tmp_path / "rows.jsonl", "--model", model, "--generator-model", generator, *words
        with mock.patch.object(halves, "run", half):
            main(["parity", *map(str, words), "--trust-remote-code"])
        printed = capsys.readouterr().err
        assert "the engine was reached" in printed, printed
        assert all(text in printed for text in found["differences"][:1])
        return found

    return run


@pytest.mark.automodel
@pytest.mark.parametrize(("kind", "layout"), [("nano", "automodel"), ("super", "prime")])
def test_another_layout_dtype_or_writer_is_no_difference(kind, layout, findings, tmp_path):
    from nemo_automodel_patch import NemotronHOmniForCausalLM

    model = parity.model(kind)
    assert main(["convert", str(model), str(tmp_path / "learner"), "--to", layout]) == 0
    NemotronHOmniForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(tmp_path / "export")
    found = findings(tmp_path / "learner", tmp_path / "export", "--dtype", "bfloat16")
    assert found["differences"] == found["not_compared"] == []


@pytest.mark.automodel
def test_each_differing_field_token_turn_and_tensor_is_named(findings):
    def spoil(tensors):
        tensors[f"{LAYERS}3.mixer.experts.1.up_proj.weight"][0, 0] += 0.01
        tensors[bias] = tensors[bias].bfloat16()
        del tensors["mlp1.0.weight"]

    model, bias = parity.model("nano", "bfloat16"), f"{LAYERS}1.mixer.gate.e_score_correction_bias"
    export = changed(model, spoil, lambda config: config["llm_config"].update(layer_norm_epsilon=1e-6))
    template = "{% for message in messages if message.role != 'system' %}{{ message.content }}{% endfor %}"
    (export / "chat_template.jinja").write_text(template)
    tokenizer = json.loads((export / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (export / "tokenizer.json").write_text(json.dumps(tokenizer))
    expected = ["`llm_config.layer_norm_epsilon` is 1e-06", "in the tokenizer's vocabulary", "a system turn", bias]
    expected += ["3.mixer.experts.1.up_proj.weight` differs", "the generator lacks `mlp1.0.weight`"]
    found = findings(model, export)["differences"]
    assert len(found) == len(expected) and all(part in text for part, text in zip(expected, found, strict=True)), found


@pytest.mark.automodel
def test_a_quantised_copys_tensors_are_named_as_not_compared(findings):
    name = f"{LAYERS}2.mixer.o_proj.weight"
    copy = changed(parity.model(), lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    assert "quantised" in findings(parity.model(), copy)["not_compared"][0]


@pytest.mark.automodel
@pytest.mark.parametrize(
    ("size", "times", "said"), [(0.05, 1, ""), (0.05, 2, "differs by"), (1e-4, 1, "of the LoRA's")]
)
def test_a_merge_must_hold_the_loras_update_once(size, times, said, findings, tmp_path):
    adapter, merge = parity.lora(tmp_path / "lora", parity.model("nano", "bfloat16"), size)
    found = "".join(findings(adapter, merge(times))["differences"])
    assert said in found and bool(found) == bool(said)


@pytest.mark.automodel
def test_a_merge_that_rounds_at_random_is_no_difference(findings, tmp_path):
    adapter, _ = parity.lora(tmp_path / "lora", parity.model("nano", "bfloat16"), 2e-3)
    words = "convert", adapter, tmp_path / "merge", "--to", "hf", "--merge", "--rounding", "stochastic"
    assert main(list(map(str, words))) == 0
    assert findings(adapter, tmp_path / "merge")["differences"] == []


def test_qwens_checkpoints_are_compared_too(findings):
    from tests.support.nemo_rl_checked import Checkpoint

    checkpoint = Checkpoint("qwen2.5-vl", folder := vllm_checkpoints.new_folder())
    checkpoint.model().save_pretrained(folder)
    assert findings(folder, changed(folder)) == {"differences": [], "notes": [], "not_compared": []}
    other = changed(
        folder,
        lambda tensors: tensors["lm_head.weight"].mul_(2),
        lambda config: config["text_config"].update(rms_norm_eps=0.1),
    )
    first, second = findings(folder, other)["differences"]
    assert "`text_config.rms_norm_eps` is 0.1" in first and second == "`lm_head.weight` differs by 1 of its norm"


RECIPE = {
    "model_name": "m",
    "precision": "bfloat16",
    "tokenizer": {"name": "${policy.model_name}", "chat_template": "default"},
    "dtensor_cfg": {"expert_parallel_size": 1},
    "megatron_cfg": {"enabled": False, "expert_model_parallel_size": 8},
    "generation": {"temperature": 1.0, "top_p": 1.0, "top_k": None, "vllm_cfg": {"precision": "${policy.precision}"}},
}
UNRUN = {
    "megatron_cfg.enabled=true": "Megatron as the learner",
    "generation.vllm_cfg.precision=fp8": "fp8 in vLLM",
    "generation.vllm_cfg.precision=float16": "`precision: bfloat16`",
    "dtensor_cfg.expert_parallel_size=8": "`dtensor_cfg.expert_parallel_size: 8`",
    "tokenizer.chat_template=gone.jinja": "the template gone.jinja, which is not here",
    "generation.top_p=0.9": "`generation.top_p: 0.9`",
}


@pytest.mark.parametrize("override", UNRUN)
def test_what_a_recipe_asks_and_parity_cannot_run_is_named(override, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(json.dumps({"policy": RECIPE}))
    assert asked.of_recipe(path, [])[0].not_compared == []
    wanted, engine = asked.of_recipe(path, [f"policy.{override}"])
    assert wanted.not_compared == [UNRUN[override]] and engine == {"dtype": "bfloat16", "logprobs_mode": "raw_logprobs"}


@pytest.mark.parametrize("temperature", [0.6, 2])
def test_prime_rls_temperature_is_read_and_its_trainer_is_named(temperature, tmp_path):
    text = f'[model]\nname = "m"\n[orchestrator.train.sampling]\ntemperature = {temperature}'
    (path := tmp_path / "rl.toml").write_text(text)
    wanted, _ = asked.of_recipe(path, [])
    assert wanted.temperature == temperature and "Prime-RL's trainer" in wanted.not_compared[0]
