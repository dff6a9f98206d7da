"""Supplies two things that vLLM's CPU backend leaves out. Neither is part of using this package."""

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


def encode_videos_singly(llm: Any) -> None:
    """Makes the CPU's model runner encode one video at a time, as the model asks it to.

    It would batch them, and videos of different shapes would silently get wrong features.
    """
    llm.llm_engine.model_executor.driver_worker.model_runner.requires_sequential_video_encoding = True
