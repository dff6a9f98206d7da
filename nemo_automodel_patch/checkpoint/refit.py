"""The learner's weights as a stream of HF-named tensors, for a generator to load."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError
from . import plan, validate
from .catalogue import is_lora, stays_float32
from .folder import spellings_in
from .layouts import HF
from .problems import refuse
from .state import assemble, gathered, unwrapped, weights_of

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn

_EXPERT_LORAS = {"gate_and_up_projs": "lora_gate_and_up", "down_projs": "lora_down"}


def refit_stream(
    source: "nn.Module | Mapping[str, Tensor]", *, dtype: "dtype | None" = None, like: Iterable[str] | None = None
) -> "Iterator[tuple[str, Tensor]]":
    """Yields contiguous HF-named tensors: first those outside the language model's layers, then layer by layer.

    One stored tensor is gathered at a time, so with a sharded model every rank must read the stream to its end.
    Errors are raised here, before the first collective. A tensor may share memory with the model.

    Args:
        source: a model, whose LoRAs are merged into the weights; or a whole or partial state dict of any layout.
        dtype: casts floating-point tensors, but for the router's bias and Mamba's `A_log`, `D` and `dt_bias`.
        like: HF names whose spelling to follow. A model follows the local checkpoint that it came from.
    """
    if isinstance(source, Mapping):
        tensors, loras = weights_of(source), {}
    else:
        tensors = weights_of(source.state_dict())
        loras = _take_loras(source, tensors)
        if like is None:
            like = spellings_in(getattr(getattr(source, "config", None), "name_or_path", None))
    groups = plan.group(tensors)
    validate.check_unquantised_dtypes(groups)
    plan.check_values(groups, HF, lambda name: gathered(tensors[name]).flatten().tolist())
    names = plan.spellings(like or ()) + plan.spellings(tensors)
    return _stream([(found, plan.plan([found], HF, names)) for found in groups], tensors, loras, dtype)


def _stream(
    steps: list[tuple[plan.Group, list[plan.Output]]],
    tensors: "Mapping[str, Tensor]",
    loras: "Mapping[str, tuple[Tensor, Tensor, float]]",
    dtype: "dtype | None",
) -> "Iterator[tuple[str, Tensor]]":
    for found, outputs in steps:
        whole = {name: _merged(tensors[name], loras.get(name)) for name in found.names.values()}
        for output in outputs:
            tensor = assemble(output, whole)
            if dtype is not None and tensor.is_floating_point() and not stays_float32(output.name):
                tensor = tensor.to(dtype)
            yield output.name, tensor.contiguous()
        del whole, tensor  # or two stacks of experts would be alive during the next gather


def _merged(weight: "Tensor", lora: "tuple[Tensor, Tensor, float] | None") -> "Tensor":
    weight = gathered(weight.detach())
    if lora is None:
        return weight
    left, right = (gathered(factor.detach()).to(weight) for factor in lora[:2])
    return (weight.baddbmm if weight.dim() == 3 else weight.addmm)(left, right, alpha=lora[2])


def _take_loras(model: "nn.Module", tensors: "dict[str, Tensor]") -> "dict[str, tuple[Tensor, Tensor, float]]":
    """Moves AutoModel's LoRAs out of `tensors`. Each is (left, right, scale): the weight gains scale · left @ right."""
    modules: dict[str, Any] = {}
    for name, module in model.named_modules():  # a wrapper and its module share a name, and the module comes last
        modules[unwrapped(name)] = module
    loras = {}
    for name in list(tensors):
        path, _, leaf = name.rpartition(".")
        if leaf in _EXPERT_LORAS:
            left, right = (f"{path}.{_EXPERT_LORAS[leaf]}_{side}" for side in "AB")
        else:
            left, right = f"{path}.lora_B.{leaf}", f"{path}.lora_A.{leaf}"
        if left in tensors and right in tensors:
            if not isinstance(scale := getattr(modules[path], "scale", None), int | float):
                raise CheckpointError(f"{path} has a LoRA but no `scale`, so it cannot be merged")
            loras[name] = (tensors.pop(left), tensors.pop(right), float(scale))
    remedy = "merge the adapter into the model first."
    refuse([name for name in tensors if is_lora(name)], "adapter tensor", "of a kind other than plain LoRA", remedy)
    return loras
