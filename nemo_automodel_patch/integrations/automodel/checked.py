"""Checks the images of AutoModel's other vision models, and leaves their `forward` to do the rest.

AutoModel's own classes get a wrapper. What its loaders build gets a hook on that one model, which covers
transformers' classes without changing them, and outlives the `forward` that Liger or a pipeline puts in.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import reporting, settings
from ...activation import control, installing
from ...activation.edits import Edits
from ...activation.table import CHECKED_FAMILIES, LOADED_MODELS, forward_patch
from ...activation.wrapping import Call, required, wrap
from ...errors import AlignmentError
from ...families.family import Family, UnknownForm, value_at
from ...families.registry import family_named, family_of_class
from ...insertion import certain
from ...insertion.check import MASK
from ...readback import Reading
from . import dead_lora, positions
from .arguments import are_token_ids, is_like, is_plain

SAMPLED_IDS = "_sampled_ids"  # an argument for the check alone: even a whole framed run may be a policy's own text
_WRAPPED = "_nemo_automodel_patch_edits"  # on our wrapper, and so on any that is made of it with `functools.wraps`
# Arguments that are as large as pixels, and hold no images.
_NO_IMAGES = {
    *("attention_mask", "past_key_values", "flash_attn_kwargs", "shared_kv_states", "per_layer_inputs"),
    *("pixel_values_videos", "second_per_grid_ts", "video_second_per_grid", "input_features", "position_ids"),
}


def is_checked(model: Any) -> bool:
    """Whether a call of this model passes through the check, which takes `SAMPLED_IDS` out of its arguments."""
    hooks = getattr(model, "_forward_pre_hooks", {}).values()
    watched = any(getattr(hook, "func", None) is _hook for hook in hooks)
    return _is_wrapped(model) or (watched and control.is_live(LOADED_MODELS))


def install(module: ModuleType, edits: Edits) -> None:
    """Wraps the `forward` of a checked family's class in `module`."""
    patch = forward_patch(module.__name__)
    cls, family = required(module, patch.model), family_of_class(patch.model)

    def forward(call: Call) -> Any:
        _before_forward(patch.name, family, call["self"], call)
        return call()

    signature = inspect.signature(required(cls, "forward"))
    wrap(edits, cls, "forward", forward, "self input_ids", report=forward)
    # AutoModel's retrieval encoders pick arguments with `getfullargspec`, which does not look through a wrapper.
    vars(cls.forward).update({"__signature__": signature, _WRAPPED: edits})


def install_loader(module: ModuleType, edits: Edits) -> None:
    def build(call: Call) -> Any:
        built = call()
        for part in built if isinstance(built, tuple) else [built]:
            if isinstance(part, torch.nn.Module):
                _watch(part)
        return built

    wrap(edits, module, "_init_model", build, report=build)


def _watch(model: torch.nn.Module) -> None:
    """Hooks the check onto one model that a loader has built, if it is a vision model of a checked family."""
    family = family_named("", {"model_type": value_at(model, "config.model_type")})
    if family is None or family.name not in CHECKED_FAMILIES:
        return
    composite = type(model).__name__.endswith("ForConditionalGeneration")  # some take their pixels as `**kwargs`
    if not composite and "pixel_values" not in inspect.signature(model.forward).parameters:
        return
    if not any(cls.__module__.startswith("transformers_modules") for cls in type(model).__mro__):
        model.register_forward_pre_hook(partial(_hook, family), with_kwargs=True)
        positions.correct_times(model)
    elif family.name not in settings.families_off():
        installing.note_unchecked(
            LOADED_MODELS, f"{type(model).__name__} is the checkpoint's own code, and is NOT checked"
        )


def _is_wrapped(model: Any) -> bool:
    edits = getattr(getattr(model, "forward", None), _WRAPPED, None)
    return edits is not None and edits.active


@torch.compiler.disable
def _hook(family: type[Family], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_wrapped(model) or not control.is_live(LOADED_MODELS):
        return None
    arguments = Call(lambda *args, **kwargs: (args, kwargs), inspect.signature(model.forward), args, kwargs)
    with reporting.guard("forward"):
        _before_forward(LOADED_MODELS, family, model, arguments)
    return arguments()


@torch.compiler.disable  # host work on values: nothing to compile, and tracing numpy fails
def _before_forward(patch: str, family: type[Family], model: Any, call: Call) -> None:
    if positions.BY_ROW in call:
        call["position_ids"] = call.pop(positions.BY_ROW).movedim(0, 1).contiguous()
    arguments, reports = dict(call), settings.reporting()
    call.pop(SAMPLED_IDS, None)
    if MASK not in call.parameters and not reports:
        call.pop(MASK, None)
    if family.name in settings.families_off():
        return
    installing.announce(patch)
    with reporting.guard("forward"):
        dead_lora.refuse_in_model(model)
    reading = Reading()
    repair = positions.repair_of(model, arguments, reading) if family.has_axes else dict
    if not (reports and settings.job()):  # else NeMo-RL's driver counts, since only it has the loss masks
        # The model does not go by the types if its `forward` takes none, or if we work its positions out.
        has_types = certain.TYPES in call.parameters or arguments.get(certain.TYPES) is not None
        with reporting.guard("forward"), _noting(patch, model):
            _check(family, model, arguments, reading, has_types and not positions.loses_positions(model))
    with _noting(patch, model):
        repaired = repair()
        if not reports:
            call.update(repaired)
        elif repaired:
            why = f"{type(model).__name__} gives images the positions of text"
            reporting.would("repair", "forward", "positions", why)


@contextmanager
def _noting(patch: str, model: Any) -> Iterator[None]:
    """Lets a batch that we cannot read run as on stock, and says so once."""
    try:
        yield
    except UnknownForm as form:
        installing.note_unchecked(patch, f"A batch of {type(model).__name__} ran as on stock, NOT checked: {form}")


def _check(family: type[Family], model: Any, arguments: Mapping[str, Any], reading: Reading, takes_types: bool) -> None:
    ids = arguments.get("input_ids")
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
    made = arguments.get(instance.made_from_types)  # a mask of the ids' shape says nothing of the images
    needs_types = made is None or (instance.made_from_types == "attention_mask" and is_like(made, ids))
    readable = certain.TYPES in evidence or arguments.get(certain.TYPES) is None
    typed = bool(takes_types and instance.made_from_types and needs_types and readable)
    host = reading.ask({"ids": ids, **evidence, **wanted})()
    host |= {name: host[name].reshape(-1, ids.shape[-1]) for name in ("ids", *evidence)}
    if staged and instance.tokens["image"].placeholder not in host["ids"]:
        return  # the model leaves them for a later microbatch
    try:
        certain.check(instance, given, host, _other_carrier(arguments, family, ids), typed)
    except AlignmentError:
        if arguments.get(SAMPLED_IDS) and "pixel_values" not in given:
            raise UnknownForm("its placeholders came without pixels, and the policy may have sampled them") from None
        raise
    reporting.performed[reporting.INSERTION] += "pixel_values" in given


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


def _staged(family: type[Family], model: Any) -> dict[str, Any]:
    """Returns this microbatch's pixels and grids if a pipeline has stored them on its first stage, or else {}."""
    index = getattr(model, "_vlm_chunk_idx", None) or 0
    lists = (getattr(model, f"_vlm_{name}_chunks", None) or () for name in ("pixel_values", "image_grid_hws"))
    chunks = [each[index] if index < len(each) else None for each in lists]
    return _not_empty(dict(zip(family.media_arguments, chunks, strict=False)))


def _need_no_pixels(ids: Tensor, arguments: Mapping[str, Any]) -> bool:
    """Whether the images may be in `inputs_embeds` or in the key-value cache, or the call is one of `generate`."""
    if ids.shape[-1] == 1 or arguments.get("inputs_embeds") is not None:
        return True
    if arguments.get("use_cache") is True and not torch.is_grad_enabled():  # `generate` scores a negative prompt so
        return arguments.get("labels") is None
    cached = getattr(arguments.get("past_key_values"), "get_seq_length", None)
    return cached is not None and bool(cached())


def _other_carrier(arguments: Mapping[str, Any], family: type[Family], ids: Tensor) -> str:
    """The name of an argument that we do not know, and that could hold pixels or their features."""
    for name, value in arguments.items():
        floats = isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1
        large = (floats and value.shape != ids.shape) or (isinstance(value, Mapping | list | tuple) and len(value) > 0)
        if large and name not in (*_NO_IMAGES, *family.media_arguments):
            return name
    return ""
