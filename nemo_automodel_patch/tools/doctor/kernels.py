"""`doctor --device`: compares the composite's packed path on the user's hardware with a plain one on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...media.pixels import padded
from ...model.attention import refusals
from ...model.composite import NemotronHOmniForCausalLM
from ...model.config import NemotronHOmniConfig
from . import toy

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

Forward = Callable[[NemotronHOmniForCausalLM, list[Tensor]], Tensor]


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


def examine(name: str) -> tuple[dict[str, object], str]:
    """Runs the comparisons on the device `name`, and returns the report as JSON values and as text."""
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # the latter from a PyTorch without CUDA
        raise ValueError(f"cannot use the device {name!r}: {error}") from None
    gaps, failures = list[Gap](), []
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            gaps = _compare(device)
    except Exception as error:  # a kernel that is missing is a finding, not a crash
        failures.append(f"the composite does not run: {type(error).__name__}: {error}")
    agrees = not failures and all(gap.is_close for gap in gaps)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    slow = [f"attention takes a call for each length, since the kernel says: {why}" for why in refusals()]
    report = {"device": hardware, "agrees": agrees, "gaps": list(map(vars, gaps)), "failures": failures, "slow": slow}
    lines = [f"In bfloat16 on {hardware}, with PyTorch {torch.__version__}"]
    lines += [f"  {line}" for line in (*gaps, *failures, *slow)]
    return report, "\n".join([*lines, "ALL AGREE" if agrees else "NOT ALL AGREE: do not use what is named above."])


def _compare(device: torch.device) -> list[Gap]:
    plain = _build(experts="torch")
    plain.initialize_weights(torch.device("cpu"), torch.float32)
    fast = _build(experts="torch_mm" if device.type == "cuda" else "torch")  # as NeMo-RL's recipes
    fast.load_state_dict(plain.state_dict())

    images = [torch.randn(3, *size).bfloat16() for size in SIZES]
    rounded = _results(plain.bfloat16(), _one_by_one, images)
    exact = _results(plain.float(), _one_by_one, images)
    found = _results(fast.to(device).bfloat16(), _packed, images)
    return [
        Gap(f"the composite, packed, {what}", _gap(found[what], exact[what]), _gap(rounded[what], exact[what]))
        for what in exact
    ]


def _build(experts: str) -> NemotronHOmniForCausalLM:
    sizes = {"vit_hidden_size": _TOWER["hidden_size"], "projector_hidden_size": 128}
    config = NemotronHOmniConfig(llm_config=_BACKBONE, vision_config=_TOWER, **sizes, dtype="float32")
    backend = {"attn": "sdpa", "linear": "torch", "rms_norm": "torch_fp32", "dispatcher": "torch"}
    return NemotronHOmniForCausalLM(config, backend | {"experts": experts})


def _packed(model: NemotronHOmniForCausalLM, images: list[Tensor]) -> Tensor:
    """Returns the logits of one row that holds a document for each image."""
    documents = [toy.prompt([image[0].numel() // 32**2]) for image in images]
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in documents])[None]
    inputs = {"input_ids": torch.cat(documents, dim=1), "position_ids": positions}
    inputs["imgs_sizes"] = torch.tensor([image.shape[1:] for image in images])
    inputs["pixel_values"] = padded([image.cpu() for image in images])
    return model(**{name: tensor.to(images[0].device) for name, tensor in inputs.items()}).logits[0]


def _one_by_one(model: NemotronHOmniForCausalLM, images: list[Tensor]) -> Tensor:
    return torch.cat([_packed(model, [image]) for image in images])


def _results(model: NemotronHOmniForCausalLM, run: Forward, images: list[Tensor]) -> dict[str, Tensor]:
    weights = list(model.parameters())
    output = run(model, [image.to(weights[0]) for image in images])
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    gradients = torch.autograd.grad(output, weights, direction.to(output), materialize_grads=True)
    return {"outputs": output.detach(), "gradients": torch.cat([gradient.flatten() for gradient in gradients])}


def _gap(found: Tensor, exact: Tensor) -> float:
    return float((found.to(exact) - exact).norm() / exact.norm())
