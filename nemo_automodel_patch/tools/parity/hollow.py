"""Builds the learner's Nemotron Omni without its weights, and lends one part at a time its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nemo_automodel
import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from nemo_automodel._transformers.registry import ModelRegistry
from nemo_automodel.components.models.common import BackendConfig
from torch import Tensor, nn
from transformers import AutoConfig

from ...checkpoint.catalogue import stays_float32
from ...checkpoint.folder import Checkpoint
from ...checkpoint.model_io import readers_for
from ...checkpoint.state import weights_of
from ...errors import printable
from ...families.nemotron_omni import NANO, NemotronOmni
from ...integrations.automodel.probe import as_loaded
from ...model import pretrained
from ...model.mamba import PortableMamba
from .asked import BACKEND


class Hollow:
    """The model that AutoModel's loader would build for `folder`, or else the composite. `note` then says why.

    Raises:
        ValueError: the installed AutoModel can build neither.
    """

    def __init__(
        self, folder: Path, weights: Path | Checkpoint, dtype: torch.dtype, device: torch.device, trust: bool
    ) -> None:
        self._weights, self._device, self.note = weights, device, ""
        config, classes = pretrained.load_config(folder), ModelRegistry.model_arch_name_to_cls
        architecture, composite = config.architectures[0], _composite()
        is_own = architecture in classes and classes[architecture].__name__ == NemotronOmni.model_classes[0]
        if is_own or composite is None:
            why = self._build_own(classes[NANO], folder, dtype, trust)
            if not why:
                if not is_own:  # every tensor fits it, or it would not have been built
                    self.note = f"This AutoModel has no class for {architecture}, so Nano Omni's took its place."
                return
            if composite is None:
                raise ValueError(
                    f"AutoModel's own class {why}. The composite cannot take its place, since it needs AutoModel 0.5 "
                    f"or later, and this is {nemo_automodel.__version__}."
                )
            self.note = f"A job would train AutoModel's own class. That {why}, so the composite took its place."
        config.dtype = dtype
        self._build(composite, config, dtype)

    def _build_own(self, cls: type, folder: Path, dtype: torch.dtype, trust: bool) -> str:
        """Builds AutoModel's own class. Returns why that cannot be done, or an empty string."""
        if dtype != torch.bfloat16:
            return "rounds its features to bfloat16, which needs --dtype bfloat16"
        if not trust:
            return "runs the checkpoint's code, which needs --trust-remote-code"
        try:
            self._build(cls, AutoConfig.from_pretrained(folder, trust_remote_code=True), dtype)
        except Exception as error:  # the checkpoint's code may raise anything
            return f"cannot be built from this checkpoint ({printable(' '.join(str(error).split()))[:200]})"
        return ""

    def _build(self, cls: Any, config: Any, dtype: torch.dtype) -> None:
        config.llm_config.dtype = dtype
        with init_empty_weights(include_buffers=False):
            self.model = cls(config, backend=BackendConfig(**BACKEND), num_nextn_predict_layers=0).eval()
        slots = weights_of(self.model.state_dict())
        self._readers = readers_for(slots, self._weights, unused=(pretrained.MTP,))
        self._floats = {name for name, tensor in slots.items() if tensor.is_floating_point()}
        as_loaded(self.model.vision_model)
        for name, _ in list(self.model.named_buffers()):
            set_module_tensor_to_device(self.model, name, "meta" if name in self._readers else self._device)
        for module in self.model.modules():
            if type(module) is PortableMamba.__base__:
                module.__class__ = PortableMamba
        for projector in filter(None, (self.model.vision_projector, self.model.sound_projection)):
            projector.register_forward_pre_hook(_in_own_dtype)

    @contextlib.contextmanager
    def holding(self, dtype: torch.dtype, *parts: nn.Module | None) -> Iterator[None]:
        """Within the block, these parts of the model have their weights."""
        paths = tuple(f"{path}." for path, module in self.model.named_modules() if any(module is p for p in parts))
        names = [name for name in self._readers if name.startswith(paths)]
        try:
            for name in names:
                exact = stays_float32(name.replace("._fp32_params", ""))
                value = self._readers[name](
                    (torch.float32 if exact else dtype) if name in self._floats else torch.int64
                )
                set_module_tensor_to_device(self.model, name, self._device, value, value.dtype)
            yield
        finally:
            for name in names:
                set_module_tensor_to_device(self.model, name, "meta")


def _composite() -> type | None:
    """The composite's class, or None on an AutoModel that is too old for it, as in NVIDIA's container for NeMo-RL."""
    try:
        from ...model.composite import NemotronHOmniForCausalLM
    except ImportError:
        return None
    return NemotronHOmniForCausalLM


def _in_own_dtype(projector: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """AutoModel's class hands its projectors bfloat16, which their float32 run could not take."""
    return args[0].to(next(projector.parameters()).dtype), *args[1:]
