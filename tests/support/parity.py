"""Datasets and checkpoints for `parity`, and a way to run the command with both halves in this process."""

import contextlib
import functools
import io
import json
import runpy
import shlex
import shutil
from unittest import mock

import torch
from PIL import Image
from safetensors.torch import load_file

from nemo_automodel_patch.cli.main import main
from nemo_automodel_patch.tools.parity import halves
from tests.support import checkpoints, cpu_engine, vllm_checkpoints, vllm_engine
from tests.support.media_files import sound_file, video_file
from tests.support.rollouts import Request, sample
from tests.support.vllm_images import encoded, photo

LAYERS = "language_model.backbone.layers."
PATTERN = "ME*EM-"
CONTEXT = 256
ENGINE_ARGS = {
    "kv_cache_memory_bytes": 2**24,
    "skip_mm_profiling": True,
    "compilation_config": {"custom_ops": ["none"]},
}
_TOWER_CODE = """
from transformers import AutoModel
from tests.support.timm_tower import TimmTower, TimmTowerConfig

AutoModel.register(TimmTowerConfig, TimmTower, exist_ok=True)
"""
_PROCESSOR_CODE = """
from transformers import AutoTokenizer
from tests.support import nemo_rl_job


class Processor(nemo_rl_job.Processor):
    register_for_auto_class = classmethod(lambda cls: None)

    @classmethod
    def from_pretrained(cls, folder, **options):
        (made := cls()).tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        return made

    def __call__(self, text, **options):
        return super().__call__(text=text[0], **options)
"""


def dataset(kind="nano", seed=0):
    """A file of rows: an image, three that must shrink, a turned and a transparent one, a video, and Nano's sound."""
    folder, exif = vllm_checkpoints.new_folder(), Image.Exif()
    exif[0x0112] = 6
    clear = photo(96, 96, seed).convert("RGBA")
    clear.paste((255, 0, 0, 0), (0, 0, 50, 50))
    files = {f"{n}.png": encoded(photo(*size, seed + n)) for n, size in enumerate([(96, 128), *[(280, 400)] * 3])}
    files |= {"turned.jpg": encoded(photo(64, 128, seed), "JPEG", exif=exif), "clear.png": encoded(clear)}
    files |= {"clip.mp4": video_file(2, seed=seed), "memo.wav": sound_file("WAV", 22050, 2, seed=seed)}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    rows = [{"images": ["0.png"]}, {"images": ["1.png", "2.png", "3.png"]}, {"images": ["turned.jpg", "clear.png"]}]
    rows += [{"video": "clip.mp4"}, *[{"audio": "memo.wav"}] * (kind == "nano")]
    lines = (json.dumps(row | {"prompt": f"abc {number}"}) for number, row in enumerate(rows))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


@functools.cache
def model(kind="nano", dtype="float32", repeats=1):
    """The toy with a layer of every kind, `repeats` times over. Its routers' biases are large, as trained ones are."""
    tensors, noise = vllm_checkpoints.weights(kind, getattr(torch, dtype)), torch.Generator().manual_seed(0)
    for name, shape in {"norm": (64,), "mixer.up_proj": (24, 64), "mixer.down_proj": (64, 24)}.items():
        tensors[f"{LAYERS}5.{name}.weight"] = (0.1 * torch.randn(shape, generator=noise) + (name == "norm")).to(
            getattr(torch, dtype)
        )
    for name in [name for name in tensors if name.startswith(LAYERS)]:
        tensors[name] = tensors[name].float() + 40 if name.endswith("correction_bias") else tensors[name]
        number, _, leaf = name.removeprefix(LAYERS).partition(".")
        for repeat in range(1, repeats):
            tensors[f"{LAYERS}{int(number) + repeat * len(PATTERN)}.{leaf}"] = tensors[name].clone()
    return changed(
        vllm_checkpoints.toy(kind, dtype),
        lambda given: given.update(tensors),
        lambda config: config["llm_config"].update(hybrid_override_pattern=PATTERN * repeats),
    )


def changed(folder, tensors=None, config=None):
    """A copy of a checkpoint, after these functions have changed its tensors and its config in place."""
    copy = shutil.copytree(folder, vllm_checkpoints.new_folder(), dirs_exist_ok=True)
    if tensors:
        tensors(found := load_file(folder / "model.safetensors"))
        vllm_checkpoints.saved(found, copy)
    if config:
        config(fields := json.loads((copy / "config.json").read_text()))
        (copy / "config.json").write_text(json.dumps(fields))
    return copy


def lora(folder, base, size=0.05):
    """A LoRA of `base` in PEFT's form, and a function that merges it by hand, that many times over."""
    name, noise = f"{LAYERS}2.mixer.o_proj", torch.Generator().manual_seed(0)
    weight = load_file(base / "model.safetensors")[f"{name}.weight"]
    a = torch.randn(2, weight.shape[1], generator=noise)
    b = size * float(weight.std()) * torch.randn(len(weight), 2, generator=noise)
    factors = {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    checkpoints.write_adapter(folder, factors, r=2, lora_alpha=4, base_model_name_or_path=str(base))

    def merge(times):
        merged = (weight.float() + times * 2 * b @ a).to(weight.dtype)
        return changed(base, lambda tensors: tensors.update({f"{name}.weight": merged}))

    return folder, merge


def with_own_code(folder):
    """A copy with a tower and a processor as code, as the released checkpoints have. Ours stand in for them."""
    copy = changed(folder, config=lambda config: config["auto_map"].update(AutoProcessor="processing.Processor"))
    code = (copy / "configuration.py").read_text().replace("Part(**vision_config", "TimmTowerConfig(**vision_config")
    (copy / "configuration.py").write_text(_TOWER_CODE + code)
    (copy / "processing.py").write_text(_PROCESSOR_CODE)
    return copy


def dump(data, generator, learner, *, names_files, temperature=1.0, **engine):
    """A dump as NeMo-RL writes it, from a real engine with these arguments and the composite's own `forward`."""
    from nemo_automodel_patch import NemotronHOmniForCausalLM, rollout
    from nemo_automodel_patch.integrations.vllm import captured_record

    llm = vllm_engine.start(generator, max_model_len=CONTEXT, **engine)[0]
    model, lines = NemotronHOmniForCausalLM.from_pretrained(learner), []
    for index, files in enumerate([[data.with_name("0.png")], []]):
        images = tuple(Image.open(file).convert("RGB") for file in files)
        (output,) = sample(llm, Request(image=images, text=f"abc {index}"), max_tokens=8, temperature=temperature)
        prompt, (answer,), record = output.prompt_token_ids, output.outputs, captured_record(output)
        ids, media = torch.tensor([[*prompt, *answer.token_ids]]), {}
        if images:
            made = rollout.reproduce(images, record.token_counts, record[0].settings, record)
            media = {"pixel_values": made.pixel_values, "imgs_sizes": made.imgs_sizes}
        given = torch.arange(ids.shape[1])[None] < len(prompt)
        options = {"media_token_validity_mask": given, "return_logprobs": True, "temperature": temperature}
        scored = model(input_ids=ids, **options, **media).logprobs
        sampled = [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
        row = {"token_ids": ids.tolist(), "token_loss_mask": (~given).tolist(), "prev_logprobs": scored.tolist()}
        parts = [{"type": "image", "image": str(file if names_files else images[0])} for file in files]
        content = [[[*parts, {"type": "text", "text": "abc"}], "an answer"]]
        lines.append(row | {"generation_logprobs": [[0] * len(prompt) + sampled], "content": content, "idx": index})
    (path := data.with_name("train_data_step3.jsonl")).write_text("\n".join(map(json.dumps, lines)))
    return path


def script(folder, *lines):
    (path := folder / "python").write_text("\n".join(["#!/bin/bash", *lines]))
    path.chmod(0o755)
    return path


def engine_python(folder, python):
    """An `--engine-python` that starts the command `python`, with vLLM prepared for a CPU."""
    code = "from tests.support import cpu_engine, parity; cpu_engine.prepare(); parity.serve_engine()"
    return script(folder, f'exec {shlex.join(python)} -c "{code}" "$3"')


def serve_engine():
    """The engine's half in a process of its own, with the toy's tower known to vLLM's front end too."""
    import tests.support.cpu_engine.worker  # noqa: F401

    cpu_engine.require_isolation()
    runpy.run_module("nemo_automodel_patch.tools.parity.engine", run_name="__main__")


def _here(half, python, job, progress, in_engine):
    from transformers import CONFIG_MAPPING

    from nemo_automodel_patch.tools.parity import engine, learner

    if half == "learner":
        vllms = [name for name, cls in CONFIG_MAPPING._extra_content.items() if cls.__module__.startswith("vllm.")]
        with mock.patch.dict(CONFIG_MAPPING._extra_content):  # the learner's own process has none of vLLM's configs
            for name in vllms:
                del CONFIG_MAPPING._extra_content[name]
            return json.loads(json.dumps(learner.main(job, progress)))
    options = engine.DEFAULTS | job["engine_args"] | engine.TAPS
    remarks = engine.prepare_rows(job)
    with in_engine(llm := vllm_engine.start(job["generator_model"], **options)[0]):
        return engine.write_trace(llm, job, progress, remarks)


def halves_here(in_engine=contextlib.nullcontext):
    """A context in which the command runs both halves in this process."""
    return mock.patch.object(halves, "run", functools.partial(_here, in_engine=in_engine))


def run(*words, in_engine=contextlib.nullcontext):
    """The command's exit status and what it printed. `in_engine(llm)` is a context around the engine's half."""
    with halves_here(in_engine), contextlib.redirect_stdout(printed := io.StringIO()):
        status = main(["parity", "--max-model-len", str(CONTEXT), "--trust-remote-code", *map(str, words)])
    return status, printed.getvalue()


def report(*words, **options):
    status, printed = run(*words, "--json", **options)
    found = json.loads(printed.splitlines()[-1])
    assert "error" not in found, found["error"]
    assert status == {"agree": 0, "partial": 3}.get(found["verdict"]["code"], 1)
    return found
