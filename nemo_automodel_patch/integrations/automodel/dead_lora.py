"""Finds LoRAs that would never train, because other code takes their layer's weight without calling the layer."""

from collections.abc import Iterator
from types import MethodType
from weakref import WeakSet

import torch
from torch import nn

from ... import reporting, settings
from ...checkpoint.state import unwrapped
from ...errors import UnsupportedUpstreamError, count

CAUSE = "dead-lora"
# AutoModel adds a LoRA as it loads a model, so each model is searched only once.
_revived: WeakSet[nn.Module] = WeakSet()
_searched: WeakSet[nn.Module] = WeakSet()


@torch.compiler.disable
def revive_mamba(model: nn.Module) -> None:
    """Makes each of AutoModel's Mamba mixers call its `out_proj`, if that has a LoRA."""
    if model in _revived:
        return
    _revived.add(model)
    mixers = [module for module in model.modules() if _is(module, "NemotronV3Mamba2Mixer")]
    adapted = [mixer for mixer in mixers if hasattr(mixer.out_proj, "lora_A")]
    if adapted and settings.reporting():
        reporting.would("repair", "forward", CAUSE, "Mamba's fused kernel skips the LoRA on `out_proj`")
    elif adapted:
        from ...model.mamba import forward_calling_out_proj

        for mixer in adapted:  # for good, because activation checkpointing runs it again in the backward pass
            vars(mixer)["forward"] = MethodType(forward_calling_out_proj, mixer)


def refuse_in_model(model: nn.Module) -> None:
    """Raises `UnsupportedUpstreamError` in a model's first training forward, if that will skip a LoRA."""
    if torch.is_grad_enabled() and model not in _searched:
        if settings.reporting():
            _searched.add(model)  # it counts once, whereas a caller that catches the error must meet it again
        for layers, pattern, taker in _bypassed(model):
            _refuse(model, layers, pattern, taker)
        _searched.add(model)


def refuse_under_loss(model: nn.Module, loss: object) -> None:
    """Raises `UnsupportedUpstreamError` if the `loss` makes the logits itself, and the model's head has a LoRA."""
    if _is(loss, "FusedLinearCrossEntropy") or _is(loss, "LinearCrossEntropy"):
        heads = [module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"]
        _refuse(model, heads, "*lm_head", type(loss).__name__)


def _bypassed(model: nn.Module) -> Iterator[tuple[list[nn.Module], str, str]]:
    """Yields layers that the model never calls, a pattern for their names, and what takes their weights."""
    modules = list(model.modules())
    routers = [module.get_submodule("proj") for module in modules if _is(module, "Gemma4Gate")]
    yield routers, "*moe.gate.proj", "Gemma's router"  # a dot matches anything, so a shorter one takes `gate_proj`
    if getattr(model, "_gemma4_tp_mesh", None) is not None and getattr(model, "lm_head", None) is not None:
        yield [model.get_submodule("lm_head")], "*lm_head", "Gemma's tensor parallelism"
    fused = [module for module in modules if _is(getattr(module, "experts", None), "GroupedExpertsMoK")]
    shared = [layer for module in fused for layer in module.get_submodule("shared_experts").modules()]
    yield shared, "*.shared_experts.*", "the Mixture-of-Kittens kernel"


def _refuse(model: nn.Module, layers: list[nn.Module], pattern: str, taker: str) -> None:
    dead = [layer for layer in layers if hasattr(layer, "lora_A") and any(p.requires_grad for p in layer.parameters())]
    if dead:
        name = next(unwrapped(name) for name, module in model.named_modules() if module is dead[0])
        raise UnsupportedUpstreamError(
            f"{count(len(dead), 'LoRA')} would never train, the first on `{name}`: {taker} takes the layer's weight "
            "without calling the layer.\n"
            f'Fix: add "{pattern}" to the LoRA\'s `exclude_modules`, or keep it out of `target_modules`.'
        )


def _is(value: object, class_name: str) -> bool:
    """Goes by name, since not every release has these classes, and importing them takes seconds."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)
