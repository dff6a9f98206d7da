"""Gives the routers their gradient on AutoModel 0.5, whose `torch` dispatcher drops it under expert parallelism."""

import inspect
from typing import Any

import torch
from nemo_automodel.components.moe.experts import GroupedExperts
from torch import Tensor
from torch.distributed.tensor import DTensor

DETACHES_ROUTERS = "weights.float(), differentiable=False" in inspect.getsource(GroupedExperts)


class ExpertsThatTrainRouters(GroupedExperts):
    """Sends the routers' weights to the other ranks as extra columns of the tokens, whose gather has a gradient."""

    def forward(self, x: Tensor, token_mask: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        if isinstance(self.down_projs, DTensor):
            x = torch.cat([x, weights.to(x.dtype)], dim=-1)
        return super().forward(x, token_mask, weights, indices)

    def _forward_loop(self, x: Tensor, weights: Tensor, *others: Any) -> Tensor:
        return super()._forward_loop(*self._apart(x, weights), *others)

    def _forward_grouped_mm(self, x: Tensor, token_mask: Tensor, weights: Tensor, *others: Any) -> Tensor:
        x, weights = self._apart(x, weights)
        return super()._forward_grouped_mm(x, token_mask, weights, *others)

    def _apart(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens alone, and weights that keep their values and take the extra columns' gradient."""
        if not isinstance(self.down_projs, DTensor):
            return x, weights
        x, extra = x.tensor_split([-weights.shape[-1]], dim=-1)
        return x, weights.detach() + (extra - extra.detach())
