"""One step of a small job in bfloat16: a real vLLM samples, and the composite scores. The tower is a trained one."""

import contextlib
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images

from nemo_automodel_patch import NemotronHOmniForCausalLM, rollout
from nemo_automodel_patch.integrations.vllm import captured_record
from nemo_automodel_patch.tools.parity import engine
from tests.support import dumps, parity, trained_tower, vllm_checkpoints, vllm_engine
from tests.support.cpu_engine import worker
from tests.support.rollouts import Request, sample
from tests.support.vllm_images import page

WITH_PICTURES, TEXT_ONLY, ROLLOUTS, TOKENS = 8, 4, 4, 64
SURENESS = 6  # scales the head, so that rounding moves the log-probs about as far as in a real run
_PROJECTOR_WIDTH = 256


class Fault(NamedTuple):
    """What is wrong with a step. The default is nothing."""

    weights: Callable = lambda weights: {}  # the tensors that the engine has in the place of these
    hooks: Callable = lambda model: contextlib.nullcontext()  # a context that changes vLLM's model
    pixels: Callable = lambda pixels, number: pixels  # what the learner gets for the picture of this prompt
    temperature: float = 1.0  # of the sampling and of the learner, while vLLM gives raw log-probs

    @property
    def is_in_engine(self):
        healthy = Fault()
        return (self.weights, self.hooks) != (healthy.weights, healthy.hooks)


def checkpoint():
    """The toy Nano of `parity`'s tests, with DINOv2-S for a tower and a projector to match."""
    sizes, noise = trained_tower.sizes(trained_tower.SMALL), torch.Generator().manual_seed(0)
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    worker.RADIO_SIZES["trained"] = width, trained_tower.LAYERS, heads, 4 * width

    def random(rows, columns):
        return (torch.randn(rows, columns, generator=noise) / columns**0.5).bfloat16()

    def tensors(found):
        found |= trained_tower.tensors(trained_tower.SMALL)
        found[f"{trained_tower.PREFIX}patch_generator.video_embedder.weight"] = random(width, 1536)
        found["mlp1.0.weight"] = torch.ones(4 * width, dtype=torch.bfloat16)
        found["mlp1.1.weight"] = random(_PROJECTOR_WIDTH, 4 * width)
        found["mlp1.3.weight"] = random(64, _PROJECTOR_WIDTH)
        found["language_model.lm_head.weight"] *= SURENESS
        for name in found:
            if ".experts." in name and name.endswith("down_proj.weight"):
                found[name] /= 3  # a router's flip trades one of two experts here, and one of six in Nano

    def config(fields):
        fields |= {"vit_hidden_size": width, "projector_hidden_size": _PROJECTOR_WIDTH}
        fields["vision_config"] |= sizes
        fields["vision_config"]["args"] |= {"model": "trained", "cpe_max_size": sizes["max_img_size"]}

    return parity.changed(parity.model("nano", "bfloat16"), tensors, config)


class Job:
    """The engine and the learner, which every step shares. The engine is one that `parity` can use too."""

    def __init__(self):
        self.folder = checkpoint()
        self.weights = load_file(self.folder / "model.safetensors")
        options = {"dtype": "bfloat16", "max_model_len": parity.CONTEXT, "max_num_batched_tokens": 2048}
        options |= {"max_num_seqs": (WITH_PICTURES + TEXT_ONLY) * ROLLOUTS, "kv_cache_memory_bytes": 2**26}
        self.llm = vllm_engine.start(self.folder, **engine.DEFAULTS | engine.TAPS | options)[0]
        self.learner = NemotronHOmniForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16)
        photos = [*load_sample_images().images, np.asarray(Image.open(get_sample_data("grace_hopper.jpg")))]
        self._scenes = [*map(Image.fromarray, photos), page(400, 500)]

        # On a CPU both towers would call the same kernels and give equal bits, which no job can count on.
        for name, layer in vllm_engine.model_of(self.llm).vision_model.named_modules():
            if name.endswith(("attn.proj", "mlp.fc2")):
                layer.cpu_linear = trained_tower.linear_on_four_ranks

    def dataset(self, seed):
        """A file of prompts. Each picture is a small crop of a photograph or of a page of text."""
        random, folder, rows = np.random.default_rng(seed), vllm_checkpoints.new_folder(), []
        for number in range(WITH_PICTURES + TEXT_ONLY):
            rows.append({"prompt": "".join(random.choice(list("abcdefghijklmnop "), random.integers(6, 20)))})
            if number < WITH_PICTURES:
                scene = self._scenes[random.integers(len(self._scenes))]
                left, top, width, height = random.integers([0, 0, 100, 100], [200, 100, 300, 300]).tolist()
                picture = scene.crop((left, top, left + width, top + height))
                picture.resize(random.integers(70, 150, 2).tolist()).save(folder / f"{number}.png")
                rows[-1]["images"] = [str(folder / f"{number}.png")]
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return folder / "rows.jsonl"

    @contextlib.contextmanager
    def engine_with(self, fault):
        """Within the block, the running engine has the fault. No file shows it."""
        model, changes = vllm_engine.model_of(self.llm), fault.weights(self.weights)
        if changes:
            model.load_weights((self.weights | changes).items())
        self.llm.llm_engine.reset_encoder_cache()
        with fault.hooks(model):
            yield
        if changes:
            model.load_weights(self.weights.items())
        self.llm.llm_engine.reset_encoder_cache()

    def step(self, data, seed, fault):
        """The step's rollouts, as `dumps.write` takes them."""
        rows = [json.loads(line) for line in data.read_text().splitlines()]
        pictures = [tuple(Image.open(file).convert("RGB") for file in row.get("images", ())) for row in rows]
        requests = [Request(image=images, text=row["prompt"]) for row, images in zip(rows, pictures, strict=True)]
        torch.manual_seed(seed)  # vLLM's sampler draws from it
        with self.engine_with(fault):
            outputs = sample(self.llm, *requests, n=ROLLOUTS, max_tokens=TOKENS, temperature=fault.temperature)

        rollouts = []
        for number, (row, images, output) in enumerate(zip(rows, pictures, outputs, strict=True)):
            prompt, media = list(output.prompt_token_ids), {}
            if images:
                record = captured_record(output)
                made = rollout.reproduce(images, record.token_counts, record[0].settings, record)
                pixels = fault.pixels(made.pixel_values, number)
                media = {
                    "pixel_values": torch.cat([pixels] * ROLLOUTS),
                    "imgs_sizes": made.imgs_sizes.repeat(ROLLOUTS, 1),
                }
            ids = torch.tensor([[*prompt, *answer.token_ids] for answer in output.outputs])
            sampled = (torch.arange(ids.shape[1]) >= len(prompt)).expand_as(ids)
            with torch.no_grad():
                options = {"media_token_validity_mask": ~sampled, "temperature": fault.temperature}
                scored = self.learner(input_ids=ids, return_logprobs=True, **options, **media).logprobs * sampled
            parts = [{"type": "image", "image": file} for file in row.get("images", ())]
            content = [*parts, {"type": "text", "text": row["prompt"]}]
            for answer, *columns, learner in zip(
                output.outputs, ids.tolist(), sampled.int().tolist(), scored, strict=True
            ):
                given = [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
                rollouts.append(dumps.Rollout(*columns, [0] * len(prompt) + given, learner.tolist(), content=content))
        return rollouts
