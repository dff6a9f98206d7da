"""Runs AutoModel's vision tower on all of a batch's images in one packed pass, where stock takes one for each.

The tower keeps its classes and its parameters. Its modules learn one more argument, `sequences`, and are still called
one by one, so FSDP, activation checkpointing and LoRA act on them as before. A call without that argument is stock's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import warn_once
from ...model.attention import Sequences, attend_within

Encoder = Callable[[list[Tensor]], Sequence[Tensor]]

_GROUP = 13_312  # tokens at a time on a GPU: as many as the largest single image has
_IMAGES = object()  # passed as `sequences` to select the tower's packed forward, which finds the lengths itself
_BLOCKS = ("Block", "RadioLayer", "Dinov2Layer")  # timm's, transformers', and that of a checkpoint's own RADIO
_IN_A_BLOCK = {
    *("norm1", "attn", "ls1", "drop_path1", "norm2", "mlp", "ls2", "drop_path2"),
    *("attention", "layer_scale1", "layer_scale2", "drop_path"),
}
_IN_ATTENTION = {
    *("qkv", "q_norm", "k_norm", "attn_drop", "norm", "proj", "proj_drop"),
    *("q_proj", "k_proj", "v_proj", "o_proj", "attention", "output"),
}


class _Parts(NamedTuple):
    before: list[nn.Module]  # from pixels to tokens
    blocks: Sequence[nn.Module]
    after: list[nn.Module]
    skipped: list[nn.Module]  # containers that the packed pass does not call
    patch_size: int
    checkpointed: bool = False  # timm's switch for activation checkpointing; the other kinds need no help from us


def fast_encoder(tower: nn.Module) -> Encoder | None:
    """Returns a function from images of any sizes, [channels, height, width], to their features, [patches, width].

    For a tower that is not recognised, it warns and returns None. Ordinary calls of the tower are unchanged.
    """
    try:
        parts = _parts(tower)
        blocks = list(map(_inner, parts.blocks))
        forwards: list[tuple[nn.Module, Callable[..., Any]]] = [(tower, _tower), *((each, _block) for each in blocks)]
        forwards += [(_attention_of(block), _attention) for block in blocks]
        if any(map(_has_foreign_forward, [*parts.skipped, *dict(forwards)])):
            raise AttributeError("something else has replaced a `forward` in it")
        if any(module._forward_pre_hooks or module._forward_hooks for module in parts.skipped):
            raise AttributeError("a hook or an FSDP unit lies between it and its blocks")
    except AttributeError as error:
        warn_once(f"The vision tower {type(tower).__name__} runs as on stock, since it is not one we know: {error}.")
        return None
    for module, packed in forwards:
        vars(module).setdefault("forward", partial(_either, module, packed))
    return partial(tower, sequences=_IMAGES)


def _has_foreign_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and getattr(module.forward, "func", None) is not _either


def _either(module: nn.Module, packed: Callable[..., Any], *args: Any, sequences: Any = None, **kwargs: Any) -> Any:
    """Runs `packed` if the call has `sequences`, and otherwise the module's own forward."""
    return type(module).forward(module, *args, **kwargs) if sequences is None else packed(module, *args, sequences)


def _inner(module: Any) -> Any:
    """Returns the module inside the wrappers of activation checkpointing and `torch.compile`."""
    for name in ("_checkpoint_wrapped_module", "_orig_mod"):
        if name in module._modules:
            return _inner(module._modules[name])
    return module


def _parts(tower: Any) -> _Parts:
    """Takes a RADIO tower apart. Raises `AttributeError` unless it is built on timm or on transformers."""
    if not hasattr(tower, "radio_model"):
        before = [tower.input_conditioner, tower.embeddings]
        return _Parts(before, tower.encoder.layer, [], [tower.encoder], tower.config.patch_size)
    radio, vit = tower.radio_model, tower.radio_model.model
    if getattr(radio, "adaptors", None) or getattr(radio, "_window_size", None):
        raise AttributeError("it has adaptors or windowed attention")
    before = [getattr(radio, "input_conditioner", None), vit.patch_generator]
    after = [getattr(vit, "norm", None), getattr(radio, "feature_normalizer", None)]
    before, after = ([each for each in modules if each is not None] for modules in (before, after))
    checkpointed = getattr(vit, "grad_checkpointing", False)
    return _Parts(before, vit.blocks, after, [radio, vit, vit.blocks], vit.patch_generator.patch_size, checkpointed)


def _attention_of(block: Any) -> nn.Module:
    """Returns a block's attention. Raises `AttributeError` if the block may compute other than `_group` does."""
    attention = _inner(block.attn if hasattr(block, "attn") else block.attention)
    scaled = hasattr(block, "ls1") or hasattr(block, "layer_scale1")
    if not scaled or not any(cls.__name__ in _BLOCKS for cls in type(block).__mro__):
        raise AttributeError(f"its blocks are of the class {type(block).__name__}")
    for module, known in ((block, _IN_A_BLOCK), (attention, _IN_ATTENTION)):
        if unknown := sorted(dict(module.named_children()).keys() - known):
            raise AttributeError(f"its {type(module).__name__} has a `{unknown[0]}`")
    return attention


def _tower(tower: nn.Module, images: list[Tensor], _: object) -> list[Tensor]:
    """The tower's packed forward. It has no dropout, because AutoModel runs its tower in evaluation mode."""
    parts, embedded = _parts(tower), []
    for image in images:
        tokens = image[None]
        for module in parts.before:
            tokens = module(tokens)
        embedded.append(tokens)
    tokens = torch.cat(embedded, dim=1)
    sequences = Sequences([each.shape[1] for each in embedded], tokens.device)
    embedded.clear()
    for block in parts.blocks:
        if parts.checkpointed and torch.is_grad_enabled():
            tokens = checkpoint(block, tokens, sequences=sequences, use_reentrant=False)
        else:
            tokens = block(tokens, sequences=sequences)
    for module in parts.after:
        tokens = module(tokens)
    patches = [image.shape[1] // parts.patch_size * (image.shape[2] // parts.patch_size) for image in images]
    # Each sequence starts with the prefix tokens. A copy, because FSDP's hooks do not hold on a view.
    return [each[-count:].clone() for each, count in zip(tokens[0].split(sequences.lengths), patches, strict=True)]


def _block(block: Any, tokens: Tensor, sequences: Sequences) -> Tensor:
    """A block's packed forward. Without gradients it works through the images in groups, in place, to bound memory."""
    if torch.is_grad_enabled() and (tokens.requires_grad or any(each.requires_grad for each in block.parameters())):
        return _group(block, tokens, sequences)
    groups = sequences.groups(0 if tokens.is_cpu else _GROUP)  # a CPU gains nothing from several images at once
    if len(groups) == 1:
        return _group(block, tokens, sequences)
    for part, group in zip(tokens.split([sum(each.lengths) for each in groups], dim=1), groups, strict=True):
        part.copy_(_group(block, part, group))
    return tokens


def _group(block: Any, tokens: Tensor, sequences: Sequences) -> Tensor:
    if hasattr(block, "attn"):
        attention, first_scale, second_scale = block.attn, block.ls1, block.ls2
    else:
        attention, first_scale, second_scale = block.attention, block.layer_scale1, block.layer_scale2
    tokens = tokens + first_scale(attention(block.norm1(tokens), sequences=sequences))
    return tokens + second_scale(block.mlp(block.norm2(tokens)))


def _attention(attention: Any, tokens: Tensor, sequences: Sequences) -> Tensor:
    if hasattr(attention, "qkv"):  # timm's
        q, k, v = attention.qkv(tokens)[0].unflatten(1, (3, attention.num_heads, -1)).unbind(1)
        mixed = attend_within(attention.q_norm(q), attention.k_norm(k), v, sequences, scale=attention.scale)
        mixed = mixed.flatten(1)[None]
        return attention.proj(attention.norm(mixed) if hasattr(attention, "norm") else mixed)
    if hasattr(attention, "q_proj"):
        own, output = attention, attention.o_proj
        projections = own.q_proj, own.k_proj, own.v_proj
    else:
        own, output = attention.attention, attention.output.dense
        projections = own.query, own.key, own.value
    q, k, v = (projection(tokens)[0].unflatten(1, (own.num_attention_heads, -1)) for projection in projections)
    return output(attend_within(q, k, v, sequences).flatten(1)[None])
