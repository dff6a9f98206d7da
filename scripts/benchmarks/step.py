"""One rank's work on one sample: the log-prob pass and the training pass, at Nano Omni's released widths.

The weights are random. As in NeMo-RL's recipes the tower is frozen, the backbone's layers are recomputed, and the rank
holds 16 of the 128 experts. Every round brings new pixels, so the cache saves the second pass and no more.
"""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import Timing, add_dtype, parser, show, time_in_turns, verdict
from memory import eager_fits, peak_bytes
from nemo_automodel.components.models.nemotron_omni import model as omni
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModel

from nemo_automodel_patch import NemotronHOmniForCausalLM, rollout, settings
from nemo_automodel_patch.cli import toy
from nemo_automodel_patch.cli.timm_tower import TimmTower
from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.insertion.check import check
from nemo_automodel_patch.model.config import NemotronHOmniConfig

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.reference import FIRST_WORD, RELEASED
from tests.support.vllm_images import photo

# The images, the tokens of text, and the speed that the fast tower and the cache should reach on a GPU.
WORKLOADS = {
    "scene": ([(448, 640)], 700, None),
    "chart": ([(768, 1024)], 1300, None),
    "screen": ([(1088, 1920)], 1000, 1.5),
    "pages": ([(2176, 1536)] * 2, 1500, 2),
}
STOCK, PATCHED, FAST = "stock", "patched", "patched, fast tower and cache"
COMPOSITE, FLOOR = "composite, with the cache", "the same tokens, no images"
UNPATCHED = inspect.unwrap(omni.NemotronOmniForConditionalGeneration.forward)

Inputs = dict[str, Tensor]


def models(layers: int, device: str, dtype: str) -> tuple[Any, Any]:
    """AutoModel's class and the composite, on one backbone. All that is not the tower shrinks with its `layers`."""
    fields, share = copy.deepcopy(RELEASED["nano"]) | {"sound_config": None, "dtype": dtype}, layers / 32
    language = fields["llm_config"]
    language["hybrid_override_pattern"] = language["hybrid_override_pattern"][: round(52 * share)]
    language |= {"n_routed_experts": 16, "vocab_size": round(language["vocab_size"] * share)}
    fields["projector_hidden_size"] = round(fields["projector_hidden_size"] * share)
    fields["vision_config"]["num_hidden_layers"] = layers
    config = NemotronHOmniConfig(**fields)
    experts = "torch" if device == "cpu" else "torch_mm"
    backend = omni.BackendConfig(
        attn="sdpa", linear="torch", rms_norm="torch_fp32", experts=experts, dispatcher="torch"
    )
    AutoModel.register(TimmTower.config_class, TimmTower)
    with torch.device(device):
        composite = NemotronHOmniForCausalLM(config, backend, freeze_tower=True)
        composite.initialize_weights(torch.device(device), config.dtype)
    with torch.device("meta"):
        sizes = {name: fields[name] for name in ("vit_hidden_size", "projector_hidden_size")}
        tower = TimmTower.config_class(num_hidden_layers=layers)
        own = omni.NemotronOmniForConditionalGeneration(
            omni.NemotronOmniConfig(llm_config=config.llm_config, vision_config=tower, **sizes), backend
        )
    own.language_model = composite.language_model
    own.vision_model = TimmTower(tower).to(device, config.dtype).requires_grad_(False)
    own.vision_projector.to_empty(device=device).load_state_dict(composite.vision_projector.state_dict())
    if dtype == "float32":  # AutoModel hands its projector bfloat16 whatever the weights are
        own.vision_projector.to(config.dtype).register_forward_pre_hook(lambda _, args: args[0].float())
    backbone = composite.language_model.model
    backbone.layers = nn.ModuleDict({name: checkpoint_wrapper(layer) for name, layer in backbone.layers.items()})
    return own.train(), composite.train()


def sample(sizes: list[tuple[int, int]], text: int, seed: int, model: Any) -> Inputs:
    counts, weight = [height * width // 32**2 for height, width in sizes], next(model.parameters())
    images = [photo(*size, seed=10 * seed + index) for index, size in enumerate(sizes)]
    batch = rollout.reproduce(images, counts, rollout.ImageSettings())
    words = torch.randint(FIRST_WORD, model.config.llm_config.vocab_size, (1, text))
    inputs = {
        "input_ids": torch.cat([toy.prompt(counts), words], dim=1),
        "pixel_values": batch.pixel_values.bfloat16(),
        "imgs_sizes": batch.imgs_sizes,
        "image_record": batch.record.to_tensor(),
    }
    return {name: tensor.to(weight.device) for name, tensor in inputs.items()}


def loss_of(forward: Callable[..., Any], inputs: Inputs) -> Tensor:
    logits = forward(**inputs).logits[0, :-1]
    return nn.functional.cross_entropy(logits.float(), inputs["input_ids"][0, 1:])


def contenders(own: Any, composite: Any) -> dict[str, Callable[[Inputs], Tensor]]:
    fast = copy.copy(own)  # with a tower of its own, whose cache the others leave alone
    fast._modules = own._modules | {"vision_model": copy.deepcopy(own.vision_model)}
    stock = partial(UNPATCHED, own)
    return {
        STOCK: lambda inputs: loss_of(stock, {name: inputs[name] for name in inputs.keys() - {"image_record"}}),
        PATCHED: partial(loss_of, own),
        FAST: partial(loss_of, fast),
        COMPOSITE: lambda inputs: composite(**inputs, return_logprobs=True).loss,
        FLOOR: lambda inputs: loss_of(stock, {"input_ids": inputs["input_ids"]}),
    }


def step(name: str, loss: Callable[[Inputs], Tensor], samples: list[Inputs], model: nn.Module) -> None:
    os.environ[settings.FAST_VISION] = str(int(name == FAST))
    os.environ[settings.FEATURE_CACHE_MB] = "1024" if name in (FAST, COMPOSITE) else "0"
    inputs = samples.pop()
    with torch.no_grad():
        loss(inputs)
    loss(inputs).backward()
    model.zero_grad()


def check_twice(model: Any, inputs: Inputs) -> None:
    """What protection adds to a sample. Timed alone too, since a whole sample's time may vary by more."""
    for _ in range(2):
        check(NemotronOmni.of_model(model), inputs["input_ids"], dict(inputs))


def judge(timings: dict[str, Timing], checks: Timing, target: float | None, on_cpu: bool) -> None:
    if STOCK not in timings:
        print(f"  The checks and the seal take {checks}. Stock's attention does not fit this machine's memory.")
        return
    stock = timings[STOCK].median
    cost, speed = timings[PATCHED].median / stock - 1, stock / timings[FAST].median
    print(f"  The checks and the seal take {checks}, or {checks.median / stock:.2%} of stock's time.")
    print(f"  The fast tower and the cache give {speed:.2f} times stock's speed.")
    if not on_cpu:
        verdict(f"protection alone takes {cost:+.1%}", "within 1%", cost <= 0.01)
    if target and not on_cpu:
        verdict(f"{speed:.2f} times stock's speed", f"at least {target}", speed >= target)


def main() -> None:
    arguments = parser(__doc__, repeats=3)
    add_dtype(arguments)
    arguments.add_argument("--layers", type=int, help="of the tower: by default the released 32, and 1 on a CPU")
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = arguments.parse_args()
    device, layers = options.device, options.layers or (1 if options.device == "cpu" else 32)
    torch.manual_seed(0)
    own, composite = models(layers, device, options.dtype)
    losses, both = contenders(own, composite), nn.ModuleList([own, composite])

    for workload in options.workloads:
        sizes, text, target = WORKLOADS[workload]
        samples = [sample(sizes, text, seed, composite) for seed in range(options.repeats + 2)]
        fits = eager_fits(sizes[0], device, composite.config.dtype)
        names = [name for name in losses if fits or name not in (STOCK, PATCHED)]
        works = {name: partial(step, name, losses[name], list(samples), both) for name in names}
        peaks = {name: peak_bytes(work, device) for name, work in works.items()}
        timings = time_in_turns(works, options.repeats, warm_up=int(device != "cpu"))
        tokens = samples[0]["input_ids"].shape[1]
        show(
            f"{workload}: {tokens:,} tokens; {layers}/32 of the model, {options.dtype}, {device}",
            {name: f"{timing}, peak {peaks[name] / 2**20:,.0f} MiB" for name, timing in timings.items()},
        )
        checks = time_in_turns({"checks": partial(check_twice, own, samples[0])}, 10)["checks"]
        judge(timings, checks, target, device == "cpu")


if __name__ == "__main__":
    main()
