"""`parity` against a real engine: a training dump, a bounded trace, a recipe, and Qwen and Gemma."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import cpu_engine, parity, vllm_checkpoints, vllm_engine
from tests.support.nemo_rl_checked import KINDS, Checkpoint
from tests.support.omni import stock
from tests.support.parity import LAYERS, changed

pytestmark = pytest.mark.vllm


def stale(tensors):
    tensors[f"{LAYERS}2.mixer.o_proj.weight"].neg_()


@pytest.mark.one_vllm
@pytest.mark.parametrize("off", ["run-generator", "run-learner", "run-both", "agree"])
def test_a_dump_says_which_side_of_the_run_was_off(off):
    data, model, names_files = parity.dataset(), parity.model(), off == "run-learner"
    sides = (changed(model, stale) if off in (side, "run-both") else model for side in ("run-generator", "run-learner"))
    path = parity.dump(data, *sides, names_files=names_files)
    found = parity.report(*[data] * (not names_files), "--dump", path, "--model", model)
    assert found["verdict"]["code"] == off
    assert sorted(row["media"] for row in found["rows"]) == [[], ["image"]]


@pytest.mark.one_vllm
def test_a_few_tokens_that_are_far_off_in_a_dump_count_in_bfloat16():
    data, model = parity.dataset(), parity.model("nano", "bfloat16")
    path = parity.dump(data, model, model, names_files=True, dtype="bfloat16")
    assert parity.report("--dump", path, "--model", model)["verdict"]["code"] == "agree"
    first, second = map(json.loads, path.read_text().splitlines())
    first["generation_logprobs"][0][-1] -= 1.9
    path.write_text(f"{json.dumps(first)}\n{json.dumps(second)}")
    assert parity.report("--dump", path, "--model", model)["verdict"]["code"] == "run-generator"


def recipe_at(temperature, mode, data, **policy):
    engine = {"temperature": temperature, "vllm_cfg": {"logprobs_mode": mode}}
    policy = {"model_name": str(parity.model()), "generation": engine} | policy
    sets = {"train": {"dataset_name": "ResponseDataset", "data_path": str(data)}}
    (path := data.with_name("recipe.yaml")).write_text(json.dumps({"policy": policy, "data": sets}))
    return path


@pytest.mark.one_vllm
@pytest.mark.parametrize(("mode", "code"), [("processed_logprobs", "agree"), ("raw_logprobs", "temperature")])
def test_a_dumps_temperature_is_applied_and_named_where_it_is_the_cause(mode, code):
    data, model = parity.dataset(), parity.model()
    path = parity.dump(data, model, model, names_files=True, temperature=0.7, logprobs_mode=mode)
    found = parity.report("--dump", path, "--config", recipe_at(0.7, mode, data, megatron_cfg={"enabled": True}))
    assert found["verdict"]["code"] == code
    assert not [stage for stage in found["stages"] if stage["differs"] and stage["code"].startswith("run-")]

    status, printed = parity.run("--dump", path, "--model", model, "--json")  # nothing states the temperature
    if code == "agree":
        assert status == 2 and "--temperature 0.7" in printed
    else:
        assert status == 1 and "at a temperature of 1, and the learner's at 0.7" in printed


@pytest.mark.one_vllm
def test_a_recipe_is_run_at_its_temperature_and_its_megatron_is_named_as_not_compared():
    recipe = recipe_at(1.0, "processed_logprobs", parity.dataset(), megatron_cfg={"enabled": True})
    words = "--rows", 2, "--tokens", 4, "--config", recipe, "policy.generation.temperature=0.7"
    status, printed = parity.run(*words)
    assert status == 3 and "Not compared: The recipe asks for Megatron" in printed and "they agree" not in printed
    assert "Temperature: 0.7" in " ".join(printed.split())
    found = parity.report(*words, "policy.generation.vllm_cfg.logprobs_mode=raw_logprobs")
    assert found["verdict"]["code"] == "temperature" and found["logprob_error"]["with_package"]["error"] > 1.05


@pytest.mark.one_vllm
def test_a_fault_late_in_a_long_row_shows():
    @contextlib.contextmanager
    def wrong_from_token_2100_on(llm):
        def spoil(layer, args, kwargs, output):
            return output[0] * (1 + (kwargs["positions"] >= 2100)[:, None]), output[1]

        with vllm_engine.model_of(llm).language_model.model.layers[2].register_forward_hook(spoil, with_kwargs=True):
            yield

    (data := parity.dataset()).write_text(f'{{"prompt": "abc"}}\n{json.dumps({"prompt": "abc " * 550})}')
    words = "--model", parity.model(), "--rows", 1, "--tokens", 2, "--max-model-len", 2304
    found = parity.report(data, *words, in_engine=wrong_from_token_2100_on)
    assert (found["verdict"]["layer"], found["rows"][0]["tokens"]) == (2, 2202)


@pytest.mark.one_vllm
def test_a_conversation_is_run_with_its_turns_so_a_template_that_drops_one_shows():
    data, model = parity.dataset(), parity.model()
    turns = [("system", "be brief"), ("user", "hear <audio>"), ("assistant", "a memo"), ("user", "see <image> now")]
    messages = [{"role": role, "content": text} for role, text in turns]
    data.write_text(json.dumps({"messages": messages, "images": ["0.png"], "audio": "memo.wav"}))
    assert parity.report(data, "--model", model, "--tokens", 2)["verdict"]["code"] == "agree"
    template = "{% for message in messages if message.role != 'system' %}{{ message.content }}{% endfor %}"
    ((export := changed(model)) / "chat_template.jinja").write_text(template)
    found = parity.report(data, "--model", model, "--generator-model", export, "--tokens", 2)["verdict"]
    assert found["code"] == "prompt" and "a system turn" in found["causes"]


@pytest.mark.one_vllm
def test_a_lora_agrees_with_its_merge_and_not_with_its_base(tmp_path):
    base, words = parity.model(), (parity.dataset(), "--rows", 1, "--tokens", 4)
    adapter, merge = parity.lora(tmp_path / "lora", base)
    assert parity.report(*words, "--model", adapter, "--generator-model", merge(1))["verdict"]["code"] == "agree"
    found = parity.report(*words, "--model", adapter, "--generator-model", base)["verdict"]
    assert (found["code"], found["layer"]) == ("layer", 2)


@pytest.mark.one_vllm
def test_a_damaged_trace_and_a_smaller_vocabulary_get_a_message(tmp_path):
    model, half = parity.model(), ("--trace", tmp_path, "--half")
    parity.run(parity.dataset(), "--model", model, "--rows", 1, "--tokens", 2, *half, "engine")

    def cut(tensors):
        for name in ("language_model.backbone.embeddings.weight", "language_model.lm_head.weight"):
            tensors[name] = tensors[name][:30].clone()

    smaller = changed(model, cut, lambda config: config["llm_config"].update(vocab_size=30))
    status, printed = parity.run("--model", smaller, *half, "learner", "--json")
    assert status == 2 and "the learner's `vocab_size` is 30" in printed

    content = (file := tmp_path / "model-0.safetensors").read_bytes()
    file.write_bytes(content[:-2000] + bytes(2000))
    status, printed = parity.run("--model", model, *half, "learner", "--json")
    assert status == 2 and "model-0.safetensors is missing or damaged" in printed


@pytest.mark.one_vllm
def test_the_layers_take_no_more_than_they_may_and_a_later_fault_still_shows(tmp_path):
    @contextlib.contextmanager
    def wrong_from_token_12_on(llm):
        def spoil(layer, args, kwargs, output):
            return output[0] * (1 + (kwargs["positions"] >= 12)[:, None]), output[1]

        with vllm_engine.model_of(llm).language_model.model.layers[2].register_forward_hook(spoil, with_kwargs=True):
            yield

    allowed = 2 * 10 * len(parity.PATTERN) * 64 * 4  # two rows of ten tokens
    words = "--model", parity.model(), "--rows", 2, "--tokens", 8, "--trace", tmp_path, "--trace-gb", allowed / 2**30
    found = parity.report(parity.dataset(), *words, in_engine=wrong_from_token_12_on)
    kept = [pair for file in tmp_path.glob("model-*") for pair in load_file(file).items()]
    assert sum(tensor.nbytes for name, tensor in kept if name.count(".") == 1) == allowed
    assert found["verdict"]["code"] == "logprobs" and "--trace-gb" in found["verdict"]["next"]


@pytest.mark.one_vllm
def test_a_recipe_gives_the_rows_the_model_and_the_engine(tmp_path):
    engine = {"vllm_cfg": {"precision": "float32"}, "vllm_kwargs": {"limit_mm_per_prompt": {"image": 1}}}
    data = {"train": {"dataset_name": "ResponseDataset", "data_path": str(parity.dataset())}}
    recipe = {"policy": {"model_name": str(parity.model()), "generation": engine}, "data": data}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    found = parity.report("--config", tmp_path / "recipe.yaml", "--tokens", 4)
    assert found["verdict"]["code"] == "partial" and "vLLM does not take 2 rows" in found["verdict"]["not_compared"][0]


@pytest.mark.one_vllm
def test_the_error_without_the_package_is_that_of_stock_automodel(tmp_path):
    """Stock's own `forward` cuts the features of the unshrunk images. It has no Mamba on a CPU, so ours is lent."""
    from PIL import Image

    from nemo_automodel_patch.tools.parity.hollow import Hollow
    from tests.support import nemo_rl_job

    data, model = parity.dataset("super"), parity.with_own_code(parity.model("nano", "bfloat16"))
    data.write_text(data.read_text().splitlines()[1])
    found = parity.report(data, "--model", model, "--trace", tmp_path, "--tokens", 8)
    assert found["learner"]["class"] == "NemotronOmniForConditionalGeneration" and found["verdict"]["code"] == "agree"

    processor, sampled = nemo_rl_job.Processor(), load_file(tmp_path / "sample-0.safetensors")
    pixels = torch.stack([processor._pixels(Image.open(data.with_name(f"{n}.png"))) for n in (1, 2, 3)])
    hollow, ids, positions = (
        Hollow(model, model, torch.bfloat16, torch.device("cpu"), True),
        sampled["ids"],
        sampled["positions"],
    )
    with stock(), torch.no_grad(), hollow.holding(torch.bfloat16, *hollow.model.children()):
        sizes = torch.tensor([pixels.shape[2:]] * 3)
        logits = hollow.model(input_ids=ids[None], pixel_values=pixels.bfloat16(), imgs_sizes=sizes).logits[0]
    difference = (
        logits[positions - 1].float().log_softmax(-1).gather(1, ids[positions, None])[:, 0] - sampled["sampled"]
    )
    assert found["logprob_error"]["without_package"]["error"] == pytest.approx(
        difference.abs().exp().mean().item(), rel=1e-3
    )


@pytest.mark.parametrize("kind", KINDS)
def test_qwen_and_gemma_get_the_prompt_the_pixels_and_the_logprobs(kind):
    checkpoint = Checkpoint(kind, folder := vllm_checkpoints.new_folder())
    checkpoint.model().save_pretrained(folder)
    data, words = parity.dataset(), ("--dtype", "float32", "--tokens", 4, "--max-model-len", 512, "--rows", 2)
    words += "--temperature", 0.7
    found = parity.report(data, "--model", folder, *words)
    assert found["verdict"]["code"] == "partial" and "only images are compared" in found["verdict"]["not_compared"][0]
    assert [each["code"] for each in found["stages"]] == ["prompt", "media", "decode", "logprobs"]
    assert found["logprob_error"]["without_package"]["kl"] > 100 * found["logprob_error"]["with_package"]["kl"]
    if kind == "qwen2.5-vl" and cpu_engine.release() < (0, 29):
        other = changed(folder, lambda tensors: tensors["lm_head.weight"].mul_(2))
        smaller = json.dumps({"mm_processor_kwargs": {"max_pixels": 56 * 56}})
        for code, more in (("logprobs", ("--generator-model", other)), ("prompt", ("--engine-args", smaller))):
            assert parity.report(data, "--model", folder, *words, *more)["verdict"]["code"] == code
