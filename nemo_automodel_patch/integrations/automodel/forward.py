"""Strict insertion for AutoModel's `NemotronOmniForConditionalGeneration`.

Upstream's `forward` is called with its media removed, so its truncating branches are never entered, and the features
are scattered on the output of its token embedding. Its sharding, packing, MTP and loss then run as they are.
Copying `forward` would mean a copy for each release, and passing `inputs_embeds` makes it skip context parallelism.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...activation.edits import Edits
from ...errors import refusal
from ...insertion import sharding
from ...insertion.check import GLOBAL_IDS, Shard, check, take_media
from ...insertion.media import Spec
from ...insertion.scatter import insert
from . import shape
from .encoder import OmniEncoder

# The model whose media are being inserted. 0.5's forward calls its other wrapped method, which must not check again.
_inserting: ContextVar[nn.Module | None] = ContextVar("inserting", default=None)


def install(module: ModuleType, edits: Edits) -> None:
    cls = shape.recognise(module)
    edits.set(cls, "__init__", _registering(cls.__init__))
    edits.set(cls, "forward", _strict(cls.forward, module, edits))
    if (prepare := getattr(cls, "prepare_model_inputs_for_cp", None)) is None:
        return
    if "pixel_values" in inspect.signature(prepare).parameters:  # 0.5 has a second copy of the insertion there
        edits.set(cls, "prepare_model_inputs_for_cp", _strict(prepare, module, edits))
    else:
        edits.set(cls, "prepare_model_inputs_for_cp", _keeping_global_ids(prepare, edits))


def _registering(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def registering(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        sharding.register(self, opted_in=False)

    return registering


def _strict(method: Callable[..., Any], module: ModuleType, edits: Edits) -> Callable[..., Any]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    unknown = shape.unknown_parameters(method)

    @functools.wraps(method)
    def strict(self: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(positional, args, strict=False))
        miscalled = len(named) < len(args) or not named.keys().isdisjoint(kwargs)  # upstream raises the TypeError
        if miscalled or not edits.active or _inserting.get() is self:
            return method(self, *args, **kwargs)
        arguments = named | kwargs
        if used := [name for name in unknown if arguments.get(name) is not None]:
            raise refusal(shape.CLASS, f"it was given `{used[0]}`, an argument that is new and may carry media")

        shard = _shard(self, arguments)
        if arguments.get("inputs_embeds") is not None or arguments.get("input_ids") is None:
            take_media(arguments)  # as upstream: ready embeddings hold the media already
            return method(self, **arguments)

        placements = check(arguments["input_ids"], arguments, Spec.of(self), shard)
        suspend = getattr(module, "cp_dispatcher_suspended", None)
        with _after_embedding(self, lambda text: insert(self, text, placements, OmniEncoder(self, text, suspend))):
            return method(self, **arguments)

    return strict


@contextmanager
def _after_embedding(model: Any, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Changes the output of this thread's first token embedding only: MTP embeds its shifted ids later."""
    pending, thread = [change], threading.get_ident()

    def hook(module: nn.Module, args: object, output: Tensor) -> Tensor | None:
        return pending.pop()(output) if pending and threading.get_ident() == thread else None

    handle = model.language_model.get_input_embeddings().register_forward_hook(hook)
    token = _inserting.set(model)
    try:
        yield
    finally:
        _inserting.reset(token)
        handle.remove()
    if pending:
        raise refusal(shape.CLASS, "its forward did not call the token embedding, so no media were inserted")


def _keeping_global_ids(prepare: Callable[..., dict[str, Any]], edits: Edits) -> Callable[..., dict[str, Any]]:
    """0.7 keeps masks of the global placeholders before it shards packed ids. We need their frames too."""

    @functools.wraps(prepare)
    def keeping(self: Any, batch: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        prepared = prepare(self, batch, *args, **kwargs)
        if edits.active and "_nemotron_omni_global_image_mask" in prepared:
            prepared[GLOBAL_IDS] = batch["input_ids"].reshape(-1)
        return prepared

    return keeping


def _shard(model: Any, arguments: dict[str, Any]) -> Shard | None:
    """A batch that was prepared without us has upstream's masks alone, which say where the placeholders are."""
    if GLOBAL_IDS not in arguments and (images := arguments.get("_nemotron_omni_global_image_mask")) is not None:
        ids = torch.where(images, model.img_context_token_id, -1).reshape(-1)
        if (sound := arguments.get("_nemotron_omni_global_sound_mask")) is not None:
            ids = torch.where(sound.reshape(-1), model.sound_context_token_id, ids)
        arguments[GLOBAL_IDS] = ids
    return Shard.take(arguments)
