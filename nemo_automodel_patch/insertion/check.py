"""The check at the top of `forward`: one read of the device, then integer work on the host."""

from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import AlignmentError, UnsupportedUpstreamError
from . import media, packing, record
from .causes import NO_SOUND_ENCODER
from .match import Item, Span, infer_tiles, match, spans
from .media import Spec, integers, malformed
from .runs import Run, Tokens, find_runs

GLOBAL_IDS = "_nemotron_omni_global_input_ids"

# What `check` takes out of the arguments, so that none of it reaches the language model.
ARGUMENTS = (
    "pixel_values",
    "imgs_sizes",
    "image_flags",
    "num_patches",
    "num_tokens",  # implied by the sizes; processors send it all the same
    "image_record",
    "pixel_values_videos",
    "sound_features",
    "sound_attention_mask",
    "media_token_validity_mask",
)


class Shard(NamedTuple):
    """Under packed context parallelism `input_ids` is one rank's part of `global_ids`."""

    global_ids: Tensor
    ranks: int
    rank: int

    @classmethod
    def take(cls, arguments: MutableMapping[str, Any]) -> "Shard | None":
        """Removes the ids that were kept under `GLOBAL_IDS` before the batch was sharded."""
        ids, ranks = arguments.pop(GLOBAL_IDS, None), int(arguments.get("cp_size") or 1)
        return cls(ids, ranks, int(arguments["cp_rank"])) if ids is not None and ranks > 1 else None


class Placement(NamedTuple):
    """One encoder call, and where its output goes."""

    method: str  # of the `Encoder`: "images", "videos" or "sound"
    inputs: tuple[Any, ...]
    features: int  # how many rows it must return
    spans: list[Span]


def take_media(arguments: MutableMapping[str, Any]) -> dict[str, Any]:
    """Removes ours from a forward's keyword arguments, and returns those that hold something."""
    taken = {name: arguments.pop(name) for name in ARGUMENTS if name in arguments}
    for name in ("pixel_values", "pixel_values_videos", "sound_features"):
        if taken.get(name) is not None and len(taken[name]) == 0:
            del taken[name]
    return {name: value for name, value in taken.items() if value is not None}


@torch.compiler.disable  # host work on values: nothing to compile, and tracing numpy fails
def check(
    input_ids: Tensor, arguments: MutableMapping[str, Any], spec: Spec, shard: Shard | None = None
) -> list[Placement]:
    """Takes the media out of `arguments` and places them in `input_ids`, or raises `AlignmentError`.

    The arguments that describe packing are read and left in.
    """
    given = take_media(arguments)
    if "pixel_values" in given and "pixel_values_videos" in given:
        malformed("Images and video share one placeholder, so a batch can hold only one of the two.")
    ids = shard.global_ids if shard else input_ids
    wanted = {"ids": ids, **_small_tensors(given, ids), **packing.describe_documents(arguments, ids.numel())}
    host = read(wanted | {"local_ids": input_ids} if shard else wanted)
    starts = packing.document_starts(host, ids.shape)

    def runs(tokens: Tokens, has_media: bool) -> list[Run]:
        valid = host.get("media_token_validity_mask")
        return find_runs(host["ids"], tokens, has_media=has_media, valid=valid, document_starts=starts)

    width = ids.shape[-1]
    placements = []
    if "pixel_values" in given:
        placements.append(_images(given["pixel_values"], host, runs(spec.image, True), spec, width))
    elif "pixel_values_videos" in given:
        placements.append(_videos(given["pixel_values_videos"], runs(spec.image, True), spec, width))
    else:
        match("image", runs(spec.image, False), [])
        if len(host.get("image_record", ())):
            malformed(f"`image_record` describes {len(host['image_record'])} images, but there are no `pixel_values`.")

    if spec.sound is not None:
        if "sound_features" in given and spec.sound_features is not None:
            placements.append(_sound(given, host, runs(spec.sound, True), spec.sound_features, width))
        elif (unheard := runs(spec.sound, False)) and "sound_features" in given:
            raise AlignmentError("The batch holds sound, which this model cannot encode.", cause=NO_SOUND_ENCODER)
        else:
            match("clip", unheard, [])

    return _on_shard(placements, host, starts, shard, spec) if shard else placements


def read(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Copies integer tensors to the host, in one transfer from each device."""
    by_device = defaultdict(list)
    for name, tensor in tensors.items():
        by_device[tensor.device].append(name)
    host: dict[str, np.ndarray] = {}
    for names in by_device.values():
        flat = torch.cat([tensors[name].detach().reshape(-1).long() for name in names]).cpu().numpy()
        parts = np.split(flat, np.cumsum([tensors[name].numel() for name in names[:-1]], dtype=np.int64))
        host |= {name: part.reshape(tensors[name].shape) for name, part in zip(names, parts, strict=True)}
    return host


def _small_tensors(given: Mapping[str, Any], ids: Tensor) -> dict[str, Tensor]:
    """What the host needs to see of the media arguments."""
    names = ("imgs_sizes", "image_flags", "num_patches", "image_record", "media_token_validity_mask")
    small = {name: integers(name, given[name]) for name in names if name in given}

    sizes, valid = small.get("imgs_sizes"), small.get("media_token_validity_mask")
    if sizes is not None and "pixel_values" in given and (sizes.dim() != 2 or sizes.shape[1] != 2):
        malformed(f"`imgs_sizes` must be shaped [images, 2], not {list(sizes.shape)}.")
    # Packing flattens the ids and leaves the mask as it was.
    if valid is not None and valid.shape != ids.shape and (ids.dim(), ids.numel()) != (1, valid.numel()):
        malformed(f"`media_token_validity_mask` is shaped {list(valid.shape)}, but `input_ids` {list(ids.shape)}.")
    if "image_record" in small and "pixel_values" in given:
        small["measured"] = record.measure(small["image_record"], given["pixel_values"], sizes)

    if (sound := given.get("sound_features")) is not None:
        mask = given.get("sound_attention_mask")
        if not isinstance(sound, Tensor) or sound.dim() != 3 or (mask is not None and mask.shape != sound.shape[:2]):
            malformed("`sound_features` must be shaped [clips, frames, bins], and its mask [clips, frames].")
        if mask is not None:
            small["real_frames"] = (mask != 0).sum(dim=1)
    return small


def _images(
    pixel_values: media.Pixels, host: Mapping[str, np.ndarray], runs: list[Run], spec: Spec, width: int
) -> Placement:
    sizes = [(height, width) for height, width in host["imgs_sizes"].tolist()] if "imgs_sizes" in host else None
    images = media.read_images(pixel_values, sizes)
    entries = media.grid_entries("image", images.sizes, spec)
    real = media.real_tiles(images, _listed(host, "image_flags"))

    tiles = record.tiles(host["image_record"]) if "image_record" in host else _listed(host, "num_patches")
    if tiles is None:
        items = infer_tiles(runs, [entry for entry, flag in zip(entries, real, strict=True) if flag])
    else:
        items = media.group_tiles(entries, real, tiles)
    placement = _place("images", "image", (images,), sum(entry.features for entry in entries), runs, items, width)
    if "image_record" in host:
        record.verify(host["image_record"], host["measured"], runs, items)
    return placement


def _videos(pixel_values_videos: media.Pixels, runs: list[Run], spec: Spec, width: int) -> Placement:
    videos, entries = media.read_videos(pixel_values_videos, spec)
    features = sum(entry.features for entry in entries)
    return _place("videos", "tubelet", (videos,), features, runs, [[entry] for entry in entries], width)


def _sound(
    given: Mapping[str, Any], host: Mapping[str, np.ndarray], runs: list[Run], length: Callable[[int], int], width: int
) -> Placement:
    entries, features = media.clip_entries(given["sound_features"], _listed(host, "real_frames"), length)
    inputs = given["sound_features"], given.get("sound_attention_mask")
    return _place("sound", "clip", inputs, features, runs, [[entry] for entry in entries], width)


def _place(
    method: str, kind: str, inputs: tuple[Any, ...], features: int, runs: list[Run], items: list[Item], width: int
) -> Placement:
    match(kind, runs, items)
    return Placement(method, inputs, features, list(spans(runs, items, width)))


def _on_shard(
    placements: list[Placement], host: Mapping[str, np.ndarray], starts: np.ndarray, shard: Shard, spec: Spec
) -> list[Placement]:
    held = packing.partition(starts, host["ids"].size, shard.ranks, shard.rank)
    expected, found = host["ids"].reshape(-1)[held], host["local_ids"].reshape(-1)
    placeholders = [tokens.placeholder for tokens in (spec.image, spec.sound) if tokens]
    if not all(np.array_equal(expected == token, found == token) for token in placeholders):
        raise UnsupportedUpstreamError(
            f"Context-parallel rank {shard.rank} does not hold the tokens that Transformer Engine's partition of "
            "`cu_seqlens` gives it, so its media cannot be placed."
        )
    return [placement._replace(spans=packing.localise(placement.spans, held)) for placement in placements]


def _listed(host: Mapping[str, np.ndarray], name: str) -> list[int] | None:
    return host[name].reshape(-1).tolist() if name in host else None
