"""Computes Qwen3.5 MoE's 3-D positions, which AutoModel's class loses by dropping the ids too early."""

from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any

import numpy as np

from ...activation.edits import Edits
from ...families.family import UnknownForm, number, shaped
from ...insertion import packing
from ...readback import Reading, upload
from . import checked

_KINDS = {"image": "pixel_values", "video": "pixel_values_videos"}
_NUMBERED = ("_packed_seq_ids", "attention_mask")  # each token's document, counted from 1, and 0 for padding


def install(module: ModuleType, edits: Edits) -> None:
    checked.install(module, edits, _give_positions)


def _give_positions(model: Any, arguments: MutableMapping[str, Any], reading: Reading) -> Callable[[], None] | None:
    """The `checked.Amendment` that sets `position_ids` for a batch that has media and no positions."""
    ids: Any = arguments.get("input_ids")
    # 0.5 computes them itself when it only embeds, for context parallelism.
    if arguments.get("position_ids") is not None or arguments.get("_pre_embed_only") or not checked.are_token_ids(ids):
        return None
    if getattr(model, "_vlm_pixel_values_chunks", None) or getattr(model, "_vlm_pixel_values_videos_chunks", None):
        return _split_up
    names = [f"{kind}_grid_thw" for kind, pixels in _KINDS.items() if arguments.get(pixels) is not None]
    if not names:
        return None  # text alone has the same positions on all three axes, which is what the model falls back on
    if getattr(model, "cp_mesh", None) is not None and model.cp_mesh.size() > 1:
        return _split_up

    grids = {name: arguments[name] for name in names if checked.is_plain(arguments.get(name))}
    numbered = {name: arguments[name] for name in _NUMBERED if checked.is_like(arguments.get(name), ids)}
    others = {name: value for name, value in arguments.items() if name not in _NUMBERED}
    answer = reading.ask({"ids": ids, **grids, **packing.describe_documents(others, ids.numel())})
    documents = reading.ask(numbered)

    def finish() -> None:
        host = answer()
        rows = host["ids"].reshape(-1, ids.shape[-1])
        merge = number(model.config, "vision_config.spatial_merge_size")
        pictures = [each for name in names for each in _pictures(model.config, name, rows, host, merge)]
        kept, starts = _documents(documents(), packing.document_starts(host, rows.shape), rows.shape)
        arguments["position_ids"] = upload(positions(pictures, kept, starts).reshape(3, *rows.shape), ids.device)

    return finish


def _split_up() -> None:
    """Raises `UnknownForm`: a pipeline's later stages lack the ids, and a context-parallel rank has only a shard."""
    raise UnknownForm("its images get the positions of text; pass `position_ids` to a pipeline or a sharded context")


def _pictures(
    config: Any, name: str, ids: np.ndarray, host: Mapping[str, np.ndarray], merge: int
) -> list[tuple[np.ndarray, tuple[int, int]]]:
    """For each image or frame, the flat indices of its tokens, and its features down and across."""
    kind, grids = name.partition("_")[0], shaped(host, name, None, 3).tolist()
    shapes = [(height // merge, width // merge) for frames, height, width in grids for _ in range(frames)]
    ends = np.cumsum([height * width for height, width in shapes], dtype=np.int64)
    slots = np.flatnonzero(ids == number(config, f"{kind}_token_id"))
    if len(slots) != ends.max(initial=0):
        raise UnknownForm(f"its placeholders are not those of `{name}`, so it has no 3-D positions")
    return list(zip(np.split(slots, ends[:-1]), shapes, strict=False))


def _documents(
    numbered: Mapping[str, np.ndarray], starts: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the flattened tokens are not padding, and where rows and documents start."""
    kept = np.ones(np.prod(shape), dtype=bool)
    found = [np.arange(0, kept.size, shape[-1])]
    if all((numbers == 1).all() for numbers in numbered.values()):
        found.append(starts)  # beside a mask that says more, offsets count only the tokens that are not padding
    for numbers in numbered.values():
        real = np.flatnonzero(numbers)
        found.append(real[1:][np.diff(numbers.reshape(-1)[real]) != 0])
        kept &= numbers.reshape(-1) != 0
    return kept, np.unique(np.concatenate(found))


def positions(pictures: list[tuple[np.ndarray, tuple[int, int]]], kept: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Time, height and width for each token, as [3, tokens].

    A picture's tokens spread over height and width from where it stands, and the text goes on after its longer side.
    Each document counts from 0. Tokens that are not `kept` count for nothing and get 0, as a dummy image's do.
    """
    steps, offsets = np.ones(kept.size, dtype=np.int64), np.zeros((3, kept.size), dtype=np.int64)
    for slots, shape in pictures:
        offsets[1:, slots] = np.indices(shape).reshape(2, -1)
        steps[slots] = 0
        steps[slots[-1:]] = max(shape)
    steps *= kept
    counted = np.cumsum(steps) - steps
    counted -= np.repeat(counted[starts], np.diff(starts, append=kept.size))
    return (counted + offsets) * kept
