"""`doctor --device`: compares our fast paths on the user's hardware with plain float32 paths on the CPU."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.automodel.fast_tower import fast_encoder
from ...media.pixels import padded
from ...model.attention import refusals
from ...model.composite import NemotronHOmniForCausalLM
from ...model.config import NemotronHOmniConfig
from . import toy
from .timm_tower import TimmTower

SLACK = 3  # a path may lie this many times as far from float32 as the plain one does in bfloat16
SIZES = [(96, 160), (224, 192), (224, 192), (32, 32)]
# Few and narrow layers, with the released models' heads: those decide which kernel runs.
_TOWER = {"hidden_size": 160, "num_attention_heads": 2, "num_hidden_layers": 2, "max_img_size": 256}
_BACKBONE = {
    **{"hybrid_override_pattern": "M*EM", "hidden_size": 256, "vocab_size": 64, "intermediate_size": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128},
    **{"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 2, "chunk_size": 128},
    **{"moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 128},
    **{"n_routed_experts": 4, "num_experts_per_tok": 4},  # all of them, so that rounding cannot change a route
}

Forward = Callable[[Any, list[Tensor]], Tensor]


@dataclass(frozen=True)
class Gap:
    """How far a fast path's result lies from the float32 result, as a share of that result's norm."""

    what: str
    found: float
    rounding: float  # the plain path's, in bfloat16

    @property
    def is_close(self) -> bool:
        return self.found <= SLACK * self.rounding

    def __str__(self) -> str:
        verdict = "agree" if self.is_close else "DIFFER"
        return f"{self.what}: {verdict}, {self.found:.2%} from float32; rounding alone gives {self.rounding:.2%}"


def examine(name: str) -> tuple[dict[str, Any], str]:
    """Runs the comparisons on the device `name`, and returns the report as JSON values and as text."""
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # the latter from a PyTorch without CUDA
        raise ValueError(f"cannot use the device {name!r}: {error}") from None
    gaps, failures = list[Gap](), []
    for check in (_tower, _composite):
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                gaps += check(device)
        except Exception as error:  # a kernel that is missing is a finding, not a crash
            failures.append(f"the {check.__name__[1:]} does not run: {type(error).__name__}: {error}")
    agrees = not failures and all(gap.is_close for gap in gaps)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    slow = [f"attention takes a call for each length, since the kernel says: {why}" for why in refusals()]
    report = {"device": hardware, "agrees": agrees, "gaps": list(map(vars, gaps)), "failures": failures, "slow": slow}
    lines = [f"In bfloat16 on {hardware}, with PyTorch {torch.__version__}"]
    lines += [f"  {line}" for line in (*gaps, *failures, *slow)]
    return report, "\n".join([*lines, "ALL AGREE" if agrees else "NOT ALL AGREE: do not use what is named above."])


def _tower(device: torch.device) -> list[Gap]:
    def stock(tower: Any, images: list[Tensor]) -> Tensor:
        return torch.cat([tower(image[None]).features[0] for image in images])

    def fast(tower: Any, images: list[Tensor]) -> Tensor:
        encode = fast_encoder(tower)
        if encode is None:
            raise ValueError("this release of timm has blocks that the fast path does not know")
        return torch.cat(list(encode(images)))

    tower = toy.as_loaded(TimmTower(TimmTower.config_class(**_TOWER)))
    return _compare("the fast tower", tower, stock, copy.deepcopy(tower).to(device), fast)


def _composite(device: torch.device) -> list[Gap]:
    def build(experts: str) -> NemotronHOmniForCausalLM:
        sizes = {"vit_hidden_size": _TOWER["hidden_size"], "projector_hidden_size": 128}
        config = NemotronHOmniConfig(llm_config=_BACKBONE, vision_config=_TOWER, **sizes, dtype="float32")
        backend = {"attn": "sdpa", "linear": "torch", "rms_norm": "torch_fp32", "dispatcher": "torch"}
        return NemotronHOmniForCausalLM(config, backend | {"experts": experts})

    def packed(model: Any, images: list[Tensor]) -> Tensor:
        documents = [toy.prompt([image[0].numel() // 32**2]) for image in images]
        positions = torch.cat([torch.arange(ids.shape[1]) for ids in documents])[None]
        inputs = {"input_ids": torch.cat(documents, dim=1), "position_ids": positions}
        inputs["imgs_sizes"] = torch.tensor([image.shape[1:] for image in images])
        inputs["pixel_values"] = padded([image.cpu() for image in images])
        return model(**{name: tensor.to(images[0].device) for name, tensor in inputs.items()}).logits[0]

    def one_by_one(model: Any, images: list[Tensor]) -> Tensor:
        return torch.cat([packed(model, [image]) for image in images])

    plain, fast = build("torch"), build("torch_mm" if device.type == "cuda" else "torch")  # as NeMo-RL's recipes
    plain.initialize_weights(torch.device("cpu"), torch.float32)
    fast.load_state_dict(plain.state_dict())
    return _compare("the composite, packed", plain, one_by_one, fast.to(device), packed)


def _compare(name: str, plain: nn.Module, run_plain: Forward, fast: nn.Module, run_fast: Forward) -> list[Gap]:
    images = [torch.randn(3, *size).bfloat16() for size in SIZES]
    rounded = _results(plain.bfloat16(), run_plain, images)
    exact = _results(plain.float(), run_plain, images)
    found = _results(fast.bfloat16(), run_fast, images)
    return [Gap(f"{name}, {what}", _gap(found[what], exact[what]), _gap(rounded[what], exact[what])) for what in exact]


def _results(model: nn.Module, run: Forward, images: Sequence[Tensor]) -> dict[str, Tensor]:
    weights = list(model.parameters())
    output = run(model, [image.to(weights[0]) for image in images])
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    gradients = torch.autograd.grad(output, weights, direction.to(output), materialize_grads=True)
    return {"outputs": output.detach(), "gradients": torch.cat([gradient.flatten() for gradient in gradients])}


def _gap(found: Tensor, exact: Tensor) -> float:
    return float((found.to(exact) - exact).norm() / exact.norm())
