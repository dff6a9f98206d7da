"""Makes vLLM's CPU backend report its routed experts, as its GPU backend does. This is no part of using the package."""

from typing import Any

from torch import Tensor


def report_experts() -> None:
    """Passes each layer's choice of experts to vLLM's capturer. `enable_return_routed_experts` is refused otherwise."""
    import tests.support.cpu_engine.worker  # noqa: F401 (first, since vLLM looks for its kernels as it is imported)

    # isort: split
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    select = CPUUnquantizedExperts._select_experts

    def select_and_report(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, experts = select(self, *args, **kwargs)
        self._maybe_dispatch_routing_replay(experts, len(experts))
        return weights, experts

    CPUUnquantizedExperts._select_experts = select_and_report
    CPUUnquantizedExperts.supports_routing_replay_capture = lambda self: True
