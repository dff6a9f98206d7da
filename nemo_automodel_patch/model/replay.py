"""Routes each token to the experts that the generator chose, through the replay handle of AutoModel's routers.

AutoModel's `RouterReplay.replay` drives every model in the process, and must stay open until the backward pass has
recomputed its activations. Here the routes belong to one forward pass, and follow it into its own backward pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import UnsupportedUpstreamError


class _Routes:
    """Stands in for a router's `RouterReplay` during one pass, and gives it `experts`, [tokens, top-k]."""

    def __init__(self, gate: Any, experts: Tensor) -> None:
        self._gate = gate
        self._experts = experts
        self._displaced = gate.router_replay

    def apply(self, chosen: Tensor) -> Tensor:
        experts = self._experts.to(chosen)
        return experts.where((experts >= 0).all(-1, keepdim=True), chosen)

    def attach(self) -> None:
        self._gate.router_replay = self

    def detach(self) -> None:
        if self._gate.router_replay is self:
            self._gate.router_replay = self._displaced

    def follow(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """A forward hook that attaches again while backward passes `layer`, when its activations are recomputed."""

        def enter(gradient: Tensor) -> None:
            self.attach()
            # The lowest trainable layer's input gets no gradient, so also detach when backward ends.
            torch.autograd.Variable._execution_engine.queue_callback(self.detach)

        if output.requires_grad:
            output.register_hook(enter)
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda gradient: self.detach())


def can_replay(backbone: Any) -> bool:
    """Whether every router has the replay handle that came with AutoModel 0.6.0."""
    routed = (layer for layer in backbone.layers.values() if layer.block_type == "moe")
    return all(hasattr(layer.mixer.gate, "router_replay") for layer in routed)


def highest_experts(routed_experts: Tensor) -> Tensor:
    """Returns the highest expert number in each layer, or zeros for a shape that `replaying` will refuse."""
    valid = routed_experts.dim() == 4 and routed_experts.numel()
    return routed_experts.amax((0, 1, 3)) if valid else routed_experts.new_zeros(routed_experts.shape[2:3])


@contextmanager
def replaying(backbone: Any, routed_experts: Tensor, highest: np.ndarray, shape: tuple[int, int]) -> Iterator[None]:
    """Within the block, makes the routers choose `routed_experts`, [batch, length, layers, top-k].

    Its layers are all layers, or only those with experts. `highest` is the host's copy of `highest_experts`.
    """
    layers = list(backbone.layers.values())
    routed = {index: layer for index, layer in enumerate(layers) if layer.block_type == "moe"}
    if not can_replay(backbone):
        raise UnsupportedUpstreamError(
            "`routed_experts` needs AutoModel's router replay, which this model's routers lack. It came with 0.6.0."
        )
    top_k, experts = backbone.config.num_experts_per_tok, backbone.config.n_routed_experts
    shapes = [(*shape, len(layers), top_k), (*shape, len(routed), top_k)]
    if routed_experts.shape not in shapes or routed_experts.is_floating_point():
        raise ValueError(
            f"`routed_experts` must be integers shaped {list(shapes[0])} (all layers) or {list(shapes[1])} (those with "
            f"experts), not {routed_experts.dtype} {list(routed_experts.shape)}."
        )
    routes = routed_experts.flatten(end_dim=1).int().unbind(1)
    used = list(routed) if len(routes) == len(layers) else list(range(len(routed)))
    if highest[used].max(initial=0) >= experts:
        raise ValueError(f"`routed_experts` names expert {highest[used].max()}, but the model has {experts}.")

    with ExitStack() as stack:
        for layer, column in zip(routed.values(), used, strict=True):
            gate = layer.mixer.gate  # a checkpoint wrapper forwards the reading of attributes, but not their setting
            handle = _Routes(getattr(gate, "_checkpoint_wrapped_module", gate), routes[column])
            handle.attach()
            stack.callback(handle.detach)
            stack.enter_context(layer.register_forward_hook(handle.follow))
        yield
