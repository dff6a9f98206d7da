"""Checks the images of AutoModel's other vision models, and leaves their `forward` to do the rest.

AutoModel's own classes get a wrapper. What its loaders build gets a hook on that one model, which covers
transformers' classes without changing them, and outlives the `forward` that Liger or a pipeline puts in.
"""

import inspect
import pkgutil
import threading
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import settings
from ...activation import control
from ...activation.edits import Edits
from ...activation.table import PATCHES
from ...activation.wrapping import Call, required, wrap
from ...errors import AlignmentError
from ...families.family import CheckedFamily, UnknownForm, value_at
from ...insertion import certain
from ...insertion.check import MASK
from ...readback import Reading

LOADED = "loaded-models"
_WRAPPED = "_nemo_automodel_patch_edits"  # on our wrapper, and so on any that is made of it with `functools.wraps`
# Arguments that are as large as pixels, and hold no images.
_NO_IMAGES = {
    *("attention_mask", "past_key_values", "flash_attn_kwargs", "shared_kv_states", "per_layer_inputs"),
    *("pixel_values_videos", "second_per_grid_ts", "video_second_per_grid", "input_features", "position_ids"),
}

_sampling = threading.Event()

# Given the model, its arguments and the one reading of the device, returns a step to take once the check has passed.
Amendment = Callable[[Any, MutableMapping[str, Any], Reading], Callable[[], None] | None]


def expect_sampled_ids() -> None:
    """Says that this process trains on rollouts, where even a whole framed run may be the policy's own text."""
    _sampling.set()


def install(module: ModuleType, edits: Edits, amend: Amendment | None = None) -> None:
    patch = next(patch for patch in PATCHES if patch.checks and patch.target == module.__name__)
    cls, family = required(module, patch.model), pkgutil.resolve_name(patch.checks)

    def forward(call: Call) -> Any:
        _before_forward(patch.name, family, call["self"], call, amend)
        return call()

    signature = inspect.signature(required(cls, "forward"))
    wrap(edits, cls, "forward", forward, "self input_ids")
    # AutoModel's retrieval encoders pick arguments with `getfullargspec`, which does not look through a wrapper.
    vars(cls.forward).update({"__signature__": signature, _WRAPPED: edits})


def install_loader(module: ModuleType, edits: Edits) -> None:
    def build(call: Call) -> Any:
        built = call()
        for part in built if isinstance(built, tuple) else [built]:
            if isinstance(part, torch.nn.Module):
                _watch(part)
        return built

    wrap(edits, module, "_init_model", build)


def _watch(model: torch.nn.Module) -> None:
    config = {"model_type": value_at(model, "config.model_type")}
    family = next((each for each in control.checked_families() if each.is_named("", config)), None)
    if family is None:
        return
    composite = type(model).__name__.endswith("ForConditionalGeneration")  # some take their pixels as `**kwargs`
    if not composite and "pixel_values" not in inspect.signature(model.forward).parameters:
        return
    if not any(cls.__module__.startswith("transformers_modules") for cls in type(model).__mro__):
        model.register_forward_pre_hook(partial(_hook, family), with_kwargs=True)
    elif family.name not in settings.families_off():
        control.note_unchecked(LOADED, f"{type(model).__name__} is the checkpoint's own code, and is NOT checked")


@torch.compiler.disable
def _hook(family: type[CheckedFamily], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrapped = getattr(model.forward, _WRAPPED, None)
    if (wrapped and wrapped.active) or not control.is_live(LOADED):
        return None
    arguments = Call(model.forward, inspect.signature(model.forward), args, kwargs)
    _before_forward(LOADED, family, model, arguments)
    return args, {name: value for name, value in kwargs.items() if name in arguments}


@torch.compiler.disable  # host work on values: nothing to compile, and tracing numpy fails
def _before_forward(
    patch: str, family: type[CheckedFamily], model: Any, call: Call, amend: Amendment | None = None
) -> None:
    arguments = dict(call)
    if MASK not in call.parameters:
        call.pop(MASK, None)
    if family.name in settings.families_off():
        return
    control.announce(patch)
    reading = Reading()
    finish = amend(model, call, reading) if amend else None
    for step in filter(None, [partial(_check, family, model, arguments, reading), finish]):
        try:
            step()
        except UnknownForm as form:
            control.note_unchecked(patch, f"A batch of {type(model).__name__} ran as on stock, NOT checked: {form}")


def _check(family: type[CheckedFamily], model: Any, arguments: Mapping[str, Any], reading: Reading) -> None:
    ids: Any = arguments.get("input_ids")
    given = _not_empty({name: arguments.get(name) for name in family.media_arguments})
    if not are_token_ids(ids):  # embeddings, or what a pipeline's earlier stage made
        if "pixel_values" in given:
            raise UnknownForm("its pixels came without a plain tensor of `input_ids`")
        return
    staged = {} if "pixel_values" in given else _staged(family, model)
    if "pixel_values" not in given | staged and _need_no_pixels(ids, arguments):
        return

    given |= staged
    wanted = {name: _as_tensor(name, given[name]) for name in family.small_arguments if name in given}
    evidence = {name: arguments[name] for name in certain.EVIDENCE if is_like(arguments.get(name), ids)}
    instance = family.of_model(model)
    host = reading.ask({"ids": ids, **evidence, **wanted})()
    host |= {name: host[name].reshape(-1, ids.shape[-1]) for name in ("ids", *evidence)}
    if staged and instance.tokens["image"].placeholder not in host["ids"]:
        return  # the model leaves them for a later microbatch
    try:
        certain.check(instance, given, host, _other_carrier(arguments, family, ids))
    except AlignmentError:
        if _sampling.is_set() and "pixel_values" not in given:
            raise UnknownForm("its placeholders came without pixels, and the policy may have sampled them") from None
        raise


def are_token_ids(ids: Any) -> bool:
    """Whether these are ids with values, as [rows, length] or [length]."""
    return is_plain(ids) and ids.dim() in (1, 2) and ids.numel() > 0 and not ids.is_floating_point()


def is_plain(value: Any) -> bool:
    return type(value) is Tensor and not value.is_meta


def is_like(value: Any, ids: Tensor) -> bool:
    """Whether it has a value for each token. Packing may have flattened only one of the two."""
    return is_plain(value) and value.dim() <= 2 and value.numel() == ids.numel()


def _not_empty(media: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in media.items() if each is not None and 0 not in getattr(each, "shape", ())}


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        tensor = None
    if tensor is None or not is_plain(tensor):
        raise UnknownForm(f"`{name}` is neither a plain tensor nor a list of numbers")
    return tensor


def _staged(family: type[CheckedFamily], model: Any) -> dict[str, Any]:
    """A pipeline leaves each microbatch's pixels and grids on the first stage, whose `forward` takes the next."""
    index = getattr(model, "_vlm_chunk_idx", None) or 0
    lists = (getattr(model, f"_vlm_{name}_chunks", None) or () for name in ("pixel_values", "image_grid_hws"))
    chunks = [each[index] if index < len(each) else None for each in lists]
    return _not_empty(dict(zip(family.media_arguments, chunks, strict=False)))


def _need_no_pixels(ids: Tensor, arguments: Mapping[str, Any]) -> bool:
    """Whether the images may be in the embeddings or in the cache already."""
    if ids.shape[-1] == 1 or arguments.get("inputs_embeds") is not None:
        return True
    cached = getattr(arguments.get("past_key_values"), "get_seq_length", None)
    return cached is not None and bool(cached())


def _other_carrier(arguments: Mapping[str, Any], family: type[CheckedFamily], ids: Tensor) -> str:
    """The name of an argument that we do not know, and that could hold pixels or their features."""
    for name, value in arguments.items():
        floats = isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1
        large = (floats and value.shape != ids.shape) or (isinstance(value, Mapping | list | tuple) and len(value) > 0)
        if large and name not in (*_NO_IMAGES, *family.media_arguments):
            return name
    return ""
