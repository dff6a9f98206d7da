"""Strict insertion for a family's model class in AutoModel.

Upstream's `forward` is called with its media removed, so its truncating branches are never entered, and the features
are scattered on the output of its token embedding. Its sharding, packing, MTP and loss then run as they are.
Copying `forward` would mean a copy for each release, and passing `inputs_embeds` makes it skip context parallelism.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.table import forward_patch
from ...activation.wrapping import Call, wrap
from ...core.fit import Media
from ...errors import UnsupportedUpstreamError, refusal
from ...families.family import Family
from ...families.registry import family_of_class
from ...fsdp.opt_in import register
from ...insertion.cache import Lookup
from ...insertion.check import GLOBAL_IDS, RECORD, check
from ...insertion.scatter import insert
from ...model import replay
from ...readback import Reading
from .dead_lora import revive_mamba
from .tower_view import with_cached_tower

# Arguments of `forward` that carry no media. Any other that a release adds is refused on use, and harmless until then.
_HARMLESS = {
    *("self", "input_ids", "inputs_embeds", "attention_mask", "labels", "logits_to_keep", "position_ids"),
    *("output_attentions", "output_hidden_states", "past_key_values", "return_dict", "use_cache", "_pre_embed_only"),
}
ROUTES = "routed_experts"  # as the composite takes them
# The model whose media are being inserted. 0.5's forward calls its other wrapped method, which must not check again.
_inserting: ContextVar[nn.Module | None] = ContextVar("inserting", default=None)


def install(module: ModuleType, edits: Edits) -> None:
    family = family_of_class(forward_patch(module.__name__).model)
    cls: Any = getattr(module, family.model_classes[0], None)
    if not isinstance(cls, type):
        raise UnsupportedUpstreamError(f"it has no class {family.model_classes[0]}")
    suspend = getattr(module, "cp_dispatcher_suspended", None)  # ring attention must not intercept the encoders
    changes = family.changes(module)
    if hasattr(cls, "cp_mesh") != (suspend is not None):
        changes.append("it has only one of `cp_mesh` and `cp_dispatcher_suspended`")
    if changes:
        raise UnsupportedUpstreamError("; ".join(changes))

    wrap(edits, cls, "__init__", _construct, "self")
    # A method that takes ids and pixels inserts them, whatever its name: 0.5 has a second copy for context parallelism.
    for name, method in inspect.getmembers_static(cls, inspect.isfunction):
        named = {each.name for each in inspect.signature(method).parameters.values() if each.kind != each.VAR_KEYWORD}
        if name == "forward" or {"input_ids", family.media_arguments[0]} <= named:
            unknown = named - _HARMLESS - set(family.media_arguments)
            strict, report = functools.partial(_strict, family, unknown, suspend), functools.partial(_report, family)
            wrap(edits, cls, name, strict, "self input_ids", report)
        elif name == "prepare_model_inputs_for_cp":
            wrap(edits, cls, name, _keep_global_ids, "self batch")


def _construct(call: Call) -> None:
    settings.validate()
    call()
    register(call["self"], opted_in=False)
    if settings.fast_vision():
        _fuse_attention(call["self"])


def _fuse_attention(model: nn.Module) -> None:
    """Switches on timm's fused attention, which the constructor turns off and only AutoModel 0.5 on turns on again."""
    for module in model.modules():
        if vars(module).get("fused_attn") is False:
            vars(module)["fused_attn"] = True


def _strict(family_class: type[Family], unknown: set[str], suspend: Any, call: Call) -> Any:
    """Runs one `forward`: checks its media, takes them out of its arguments, and inserts their features."""
    model = call["self"]
    if _inserting.get() is model:
        return call()
    if used := [name for name in unknown if call.get(name) is not None]:
        raise refusal(type(model).__name__, f"it was given `{used[0]}`, an argument that is new and may carry media")
    revive_mamba(model)
    family = family_class.of_model(model)
    embedded = call.get("inputs_embeds") is not None or call.get("input_ids") is None
    reading, routes = Reading(), call.pop(ROUTES, None)
    highest = reading.ask({} if routes is None else {ROUTES: replay.highest_experts(routes)})
    lookup = None
    if family.tower and not embedded and settings.feature_cache_bytes():  # before `check` takes the pixels away
        tower = getattr(model, family.tower)
        lookup = Lookup(tower, call.get("pixel_values"), call.get("imgs_sizes"), reading, evaluated=True)
    placements = check(family, call.get("input_ids"), call, reading, embedded=embedded)
    replaying: Any = nullcontext()
    if routes is not None:
        shape = call["inputs_embeds"].shape[:-1] if embedded else call["input_ids"].shape
        replaying = replay.replaying(family.backbone(model), routes, highest()[ROUTES], tuple(shape))
    if embedded:
        with replaying:
            return call()

    def fill(embeds: Tensor) -> Tensor:
        def encode(media: Media) -> Sequence[Tensor]:
            encoder = model
            if family.tower and lookup is not None and lookup.is_on and media.kind == "image":
                encoder = with_cached_tower(model, family.tower, media, lookup)
            with suspend(model.cp_mesh) if suspend else nullcontext():
                return family.encode(encoder, media, embeds)

        return insert(model, embeds, placements, encode)

    with replaying, _after_embedding(model, family.embedding(model), fill):
        return call()


def _report(family_class: type[Family], call: Call) -> None:
    """Counts the faults of one `forward`'s media, and then runs it as on stock."""
    model, arguments = call["self"], dict(call)
    call.pop(RECORD, None)
    revive_mamba(model)
    if _inserting.get() is model or settings.job():  # NeMo-RL's driver counts, since only it has the loss masks
        return
    with reporting.guard("forward"):
        embedded = call.get("inputs_embeds") is not None or call.get("input_ids") is None
        for media, _ in check(family_class.of_model(model), call.get("input_ids"), arguments, embedded=embedded):
            if media.kind == "clip":
                why = "AutoModel does not run its sound encoder as vLLM does"
                reporting.would("repair", media.kind, reporting.SOUND_ENCODER, why, len(media.items))
    token = _inserting.set(model)
    try:
        call()
    finally:
        _inserting.reset(token)


@contextmanager
def _after_embedding(model: nn.Module, embedding: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Applies `change` to this thread's first token embedding only, because MTP embeds shifted ids later."""
    pending, thread = [change], threading.get_ident()

    def hook(module: nn.Module, args: object, output: Tensor) -> Tensor | None:
        return pending.pop()(output) if pending and threading.get_ident() == thread else None

    handle, token = embedding.register_forward_hook(hook), _inserting.set(model)
    try:
        yield
    finally:
        _inserting.reset(token)
        handle.remove()
    if pending:
        raise refusal(type(model).__name__, "its forward did not call the token embedding, so no media were inserted")


def _keep_global_ids(call: Call) -> dict[str, Any]:
    """Adds the whole batch's ids before AutoModel 0.7 shards them. Its own masks do not show a run's frame."""
    prepared = call()
    if prepared and "cp_sharder" not in prepared:
        prepared[GLOBAL_IDS] = call["batch"]["input_ids"].reshape(-1)
    return prepared
