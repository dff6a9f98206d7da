"""One rank's work on one sample: the log-prob pass and the training pass of Nano Omni.

The weights are random. As in NeMo-RL's recipes the tower is frozen, the backbone's layers are recomputed, and the rank
holds 16 of the 128 experts. Every round brings new pixels, so the cache saves the second pass and no more.
The driver's work and Gym's are not in it.

A GPU runs the whole model. A CPU runs a 32nd of the layers, at half the widths, on half the patches and tokens.
That divides the arithmetic of the matrix products and of attention alike, so each keeps its share.
"""

import copy
import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import add_dtype, clock_for, parser, show, speed_up, time_in_turns, verdict
from memory import peak_bytes
from nemo_automodel.components.models.nemotron_omni import model as omni
from stock import loaded
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModel

from nemo_automodel_patch import NemotronHOmniForCausalLM, rollout, settings
from nemo_automodel_patch.families.nemotron_omni import NemotronOmni
from nemo_automodel_patch.insertion.check import check
from nemo_automodel_patch.model.config import NemotronHOmniConfig
from nemo_automodel_patch.tools.doctor import toy
from tests.support.reference import FIRST_WORD, RELEASED
from tests.support.timm_tower import TimmTower
from tests.support.vllm_images import photo

WORKLOADS = {  # the images, and the tokens of text
    "scene": ([(448, 640)], 700),
    "chart": ([(768, 1024)], 1300),
    "screen": ([(1088, 1920)], 1000),
    "pages": ([(2176, 1536)] * 2, 1500),
}
BACKBONE_WIDTHS = (
    *("hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "mamba_num_heads", "n_groups"),
    *("intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"),
)
STOCK, PATCHED, CACHED = "stock", "patched", "patched, cache"
COMPOSITE, FLOOR = "composite, with the cache", "the same tokens, no images"
UNPATCHED = inspect.unwrap(omni.NemotronOmniForConditionalGeneration.forward)

Inputs = dict[str, Tensor]


def config_of(layers: int, shrink: int, dtype: str) -> NemotronHOmniConfig:
    """Nano Omni with `layers` in its tower, the same share of all else, and every width divided by `shrink`."""
    fields, share = copy.deepcopy(RELEASED["nano"]) | {"sound_config": None, "dtype": dtype}, layers / 32
    language = fields["llm_config"]
    language["hybrid_override_pattern"] = language["hybrid_override_pattern"][: round(52 * share)]
    language |= {"n_routed_experts": 16, "vocab_size": round(language["vocab_size"] * share)}
    language |= {name: language[name] // shrink for name in BACKBONE_WIDTHS}
    fields["projector_hidden_size"] = round(fields["projector_hidden_size"] * share) // shrink
    fields["vit_hidden_size"] //= shrink
    tower = {"num_hidden_layers": layers, "hidden_size": fields["vit_hidden_size"], "num_attention_heads": 16 // shrink}
    return NemotronHOmniConfig(**fields | {"vision_config": fields["vision_config"] | tower})


def models(config: NemotronHOmniConfig, device: str) -> tuple[Any, Any]:
    """AutoModel's class after its loader's steps, and the composite. They share one backbone."""
    experts = "torch" if device == "cpu" else "torch_mm"
    backend = omni.BackendConfig(
        attn="sdpa", linear="torch", rms_norm="torch_fp32", experts=experts, dispatcher="torch"
    )
    AutoModel.register(TimmTower.config_class, TimmTower)
    with torch.device(device):
        composite = NemotronHOmniForCausalLM(config, backend, freeze_tower=True)
        composite.initialize_weights(torch.device(device), config.dtype)
    with torch.device("meta"):
        sizes = {name: getattr(config, name) for name in ("vit_hidden_size", "projector_hidden_size")}
        shape = ("num_hidden_layers", "hidden_size", "num_attention_heads")
        tower = TimmTower.config_class(**{name: getattr(config.vision_config, name) for name in shape})
        own = omni.NemotronOmniForConditionalGeneration(
            omni.NemotronOmniConfig(llm_config=config.llm_config, vision_config=tower, **sizes), backend
        )
    own.language_model = composite.language_model
    own.vision_model = TimmTower(tower).to(device, config.dtype)
    own.vision_projector.to_empty(device=device).load_state_dict(composite.vision_projector.state_dict())
    if config.dtype == torch.float32:  # AutoModel hands its projector bfloat16 whatever the weights are
        own.vision_projector.to(config.dtype).register_forward_pre_hook(lambda _, args: args[0].float())
    own = loaded(own, device, freeze_config={"freeze_vision_tower": True})
    backbone = composite.language_model.model
    backbone.layers = nn.ModuleDict({name: checkpoint_wrapper(layer) for name, layer in backbone.layers.items()})
    return own.train(), composite.train()


def sample(workload: str, shrink: int, seed: int, model: Any) -> Inputs:
    """The arguments of `forward` for one sample, with the images' height and the text divided by `shrink`."""
    whole_sizes, text = WORKLOADS[workload]
    sizes = [(height // shrink, width) for height, width in whole_sizes]
    counts, weight = [height * width // 32**2 for height, width in sizes], next(model.parameters())
    images = [photo(*size, seed=10 * seed + index) for index, size in enumerate(sizes)]
    batch = rollout.reproduce(images, counts, rollout.ImageSettings(min_num_patches=1024 // shrink))
    words = torch.randint(FIRST_WORD, model.config.llm_config.vocab_size, (1, text // shrink))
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
    def with_own_tower() -> Any:
        model = copy.copy(own)  # the cache lives on the tower, and one contender must not fill another's
        model._modules = own._modules | {"vision_model": copy.deepcopy(own.vision_model)}
        return model

    stock = partial(UNPATCHED, own)
    return {
        STOCK: lambda inputs: loss_of(stock, {name: inputs[name] for name in inputs.keys() - {"image_record"}}),
        PATCHED: partial(loss_of, own),
        CACHED: partial(loss_of, with_own_tower()),
        COMPOSITE: lambda inputs: composite(**inputs, return_logprobs=True).loss,
        FLOOR: lambda inputs: loss_of(stock, {"input_ids": inputs["input_ids"]}),
    }


def step(name: str, loss: Callable[[Inputs], Tensor], samples: list[Inputs], model: nn.Module) -> None:
    os.environ[settings.FEATURE_CACHE_MB] = "1024" if name in (CACHED, COMPOSITE) else "0"
    inputs = samples.pop()
    with torch.no_grad():
        loss(inputs)
    loss(inputs).backward()
    model.zero_grad()


def check_twice(model: Any, inputs: Inputs) -> None:
    """Runs the checks of a sample's two passes. They are timed alone too, since a whole sample varies by more."""
    for _ in range(2):
        check(NemotronOmni.of_model(model), inputs["input_ids"], dict(inputs))


def main() -> None:
    arguments = parser(__doc__, repeats=3)
    add_dtype(arguments)
    arguments.add_argument("--layers", type=int, help="of the tower: by default the released 32, and 1 on a CPU")
    arguments.add_argument("--shrink", type=int, choices=(1, 2), help="divides widths and tokens: 1, and 2 on a CPU")
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = arguments.parse_args()
    device, on_cpu, clock = options.device, options.device == "cpu", clock_for(options.device)
    layers, shrink = options.layers or (1 if on_cpu else 32), options.shrink or (2 if on_cpu else 1)
    torch.manual_seed(0)
    own, composite = models(config_of(layers, shrink, options.dtype), device)
    losses, both = contenders(own, composite), nn.ModuleList([own, composite])

    for workload in options.workloads:
        samples = [sample(workload, shrink, seed, composite) for seed in range(options.repeats + 2)]
        works = {name: partial(step, name, loss, list(samples), both) for name, loss in losses.items()}
        peaks = {name: peak_bytes(work, device) for name, work in works.items()}  # also the warm-up
        timings = time_in_turns(works, options.repeats, warm_up=int(not on_cpu), clock=clock)
        checks = time_in_turns({"checks": partial(check_twice, own, samples[0])}, 10, clock=clock)["checks"]
        figures = {
            name: f"{timing}, peak {peaks[name] / 2**20:,.0f} MiB, speed {speed_up(timings[STOCK], timing)}"
            for name, timing in timings.items()
        }
        figures["the checks and the seal alone"] = f"{checks}, {checks.median / timings[STOCK].median:.2%} of stock"
        tokens, size = samples[0]["input_ids"].shape[1], f"{layers}/32 of the layers at 1/{shrink} of the widths"
        show(f"{workload}: {tokens:,} tokens; {size}, {options.dtype}, {device}", figures)
        if not on_cpu:  # a CPU's rounds differ by more than the target
            cost = timings[PATCHED].median / timings[STOCK].median - 1
            verdict(f"protection alone takes {cost:+.1%}", "within 1%", cost <= 0.01)


if __name__ == "__main__":
    main()
