"""The vision tensors that some releases of vLLM drop: the layer scales, Super 3.5's final norm and the projector."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ... import reporting, settings
from ...readback import upload

NORM = "vision_final_layernorm"
NORM_TENSORS = frozenset({f"{NORM}.weight", f"{NORM}.bias"})
SCALE = re.compile(r"\.(\d+)\.(?:ls|layer_scale)([12])(?:\.\w+)?$")


class Supplies:
    """Keeps the values that those tensors should have, and writes them where vLLM's loader has left others.

    Attributes:
        norm: vLLM's final norm, or ours if `lends_norm`. Ours is no part of the model, whose tensors trainers list.
        lasting: the names of the layer scales and of the norm's tensors, which a refit need not send.
    """

    def __init__(self, model: Any) -> None:
        self.lends_norm = getattr(model, NORM, None) is None
        if self.lends_norm:
            epsilon = getattr(model.config.vision_config, "layer_norm_eps", 1e-6)
            self.norm = nn.LayerNorm(model.config.vit_hidden_size, epsilon, device="cpu", dtype=model.llm_dtype)
        else:
            self.norm = getattr(model, NORM)
        names = (name for name, _ in model.vision_model.named_parameters("vision_model"))
        self._scales = {found.groups(): name for name in names if (found := SCALE.search(name))}
        self.lasting = NORM_TENSORS | set(self._scales.values())
        self._wanted: dict[str, Tensor] = {}

    def place_of(self, name: str) -> str | None:
        """The model's name for a tensor that is sent as `name`, if it is of the kinds that may be dropped."""
        if scale := SCALE.search(name):
            return self._scales.get(scale.groups())
        if (leaf := name.removeprefix("vision_projector.")) in NORM_TENSORS:
            return leaf
        return name if name.startswith("mlp1.") else None

    def want(self, place: str, values: Tensor) -> None:
        """Copies the values, since a sender may reuse its buffer. Lasting ones go where no sleep discards them."""
        self._wanted[place] = values.detach().to("cpu" if place in self.lasting else values.device, copy=True)

    def forget(self, place: str) -> None:
        self._wanted.pop(place, None)

    def adopt(self, tensors: dict[str, Tensor], places: Iterable[str]) -> None:
        """Takes the model's present values as the right ones."""
        for place in places:
            if not tensors[place].is_meta:
                self.want(place, tensors[place])

    def supply(self, tensors: dict[str, Tensor], *, counts: bool) -> None:
        """Writes each wanted tensor that the model does not hold. Report mode only counts them, if `counts`."""
        for place, values in self._wanted.items():
            if torch.equal(tensors[place], values.to(tensors[place])):
                continue
            if not settings.reporting():
                tensors[place].data.copy_(values)
            elif counts:
                reporting.would("repair", "tensor", self._cause(place), f"vLLM has not loaded {place}")
        self._wanted = {place: values for place, values in self._wanted.items() if place in self.lasting}
        self.adopt(tensors, self.lasting - self._wanted.keys())

    def normalise(self, features: Tensor) -> Tensor:
        weight, bias = (upload(tensor.detach(), features.device, features.dtype) for tensor in self.norm.parameters())
        return torch.layer_norm(features, weight.shape, weight, bias, self.norm.eps)

    def _cause(self, place: str) -> str:
        if place in NORM_TENSORS:
            return "final-norm"
        return "layer-scale" if place in self.lasting else "layerwise-reload"
