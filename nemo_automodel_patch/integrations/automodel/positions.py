"""Gives Qwen's images and video their positions of time, height and width, where they would get those of text.

AutoModel's Qwen3.5 MoE drops the ids before it has computed them, a pipeline's later stages never see the ids, and
AutoModel 0.5's packing numbers every token as text. transformers' Qwen2.5-VL gives them other times than vLLM.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ... import reporting, settings
from ...activation import hook
from ...core.causes import TEXT_POSITIONS
from ...errors import AlignmentError
from ...families.family import UnknownForm, number, shaped, value_at
from ...families.qwen_vl import QwenVL
from ...insertion import packing
from ...readback import Reading, upload
from .arguments import are_token_ids, is_like, is_plain

# `position_ids` as [rows, axes, length]. A pipeline cuts every argument into microbatches along its first dimension.
BY_ROW = "_position_ids_by_row"
GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
_NUMBERED = ("_packed_seq_ids", "attention_mask")  # each token's document, counted from 1, and 0 for padding

# Returns the arguments of `forward` to replace. It is called late, so that the device is read only once.
Repair = Callable[[], dict[str, Tensor]]
# The flat indices of an image's or a video's tokens, and their offsets in time, height and width, as [3, tokens].
Picture = tuple[np.ndarray, np.ndarray]


def loses_positions(model: nn.Module) -> bool:
    """Whether the model numbers images as text unless it is given `position_ids`."""
    return any(
        cls.__module__.startswith("nemo_automodel.components.models.qwen3_5_moe.") for cls in type(model).__mro__
    )


def repair_of(model: nn.Module, arguments: Mapping[str, Any], reading: Reading) -> Repair:
    """Plans the repair of one `forward`'s positions. It raises `AlignmentError` if they are wrong beyond repair."""
    ids, given = arguments.get("input_ids"), arguments.get("position_ids")
    # 0.5 computes them itself when it only embeds, for context parallelism.
    if not are_token_ids(ids) or (given is None and arguments.get("_pre_embed_only")):
        return dict
    lacks_axes = given is None or (is_plain(given) and given.dim() < 3)
    if any(getattr(model, f"_vlm_{pixels}_chunks", None) for pixels in GRIDS):
        return partial(_refuse, "a pipeline's later stages never see the ids") if lacks_axes else dict
    grids = {name: arguments.get(name) for pixels, name in GRIDS.items() if arguments.get(pixels) is not None}
    if not grids:
        return dict  # text alone has the same positions on all three axes, which is what the models fall back on
    mesh = getattr(model, "cp_mesh", None)
    if mesh is not None and mesh.size() > 1 and not arguments.get("_pre_embed_only"):
        return partial(_refuse, "a context-parallel rank holds only a shard of them") if lacks_axes else dict
    if given is None and not loses_positions(model):
        if value_at(model, "config.audio_config") and arguments.get("attention_mask") is None:
            return lambda: {"attention_mask": torch.ones_like(ids)}  # the Omni models compute them only beside a mask
        return dict
    return from_grids(model.config, ids, grids, arguments, reading)


def from_grids(
    config: object, ids: Tensor, grids: Mapping[str, object], arguments: Mapping[str, Any], reading: Reading
) -> Repair:
    """Plans new `position_ids`, if the `arguments` have none or if theirs number an image or a frame as text."""
    config = value_at(config, "thinker_config") or config
    given = arguments.get("position_ids")
    axes = None if given is None else _as_axes(given, ids)
    if given is not None and axes is None:
        return dict
    wanted = {name: grid for name, grid in grids.items() if is_plain(grid)} | {"ids": ids}
    wanted |= {name: arguments[name] for name in _NUMBERED if is_like(arguments.get(name), ids)}
    wanted |= {} if axes is None else {"axes": axes}
    offsets = {name: value for name, value in arguments.items() if name not in (*_NUMBERED, "position_ids")}
    answer, described = reading.ask(wanted), reading.ask(packing.describe_documents(offsets, ids.numel()))

    def repair() -> dict[str, Tensor]:
        host = answer()
        rows = host["ids"].reshape(-1, ids.shape[-1])
        kept, starts = _documents(host, packing.document_starts(described(), rows.shape), rows.shape)
        slots = {name: rows.reshape(-1) == _placeholder(config, name) for name in grids}
        if axes is not None and not _counts_as_text(host["axes"], np.any(list(slots.values()), axis=0) & kept):
            return {}
        if axes is not None and arguments.get("past_key_values") is not None:
            _refuse("the tokens generated after them would go on from the old numbers")
        pictures = []
        for name, found in slots.items():
            pictures += _pictures(config, name, np.flatnonzero(found), host)
        made = positions(pictures, kept, starts)
        if axes is not None and len(axes) != 3:  # transformers tells packed documents apart by the text's own axis
            made = np.concatenate([host["axes"][:1], made])
        return {"position_ids": upload(made.reshape(-1, *rows.shape), ids.device)}

    return repair


def correct_times(model: nn.Module) -> None:
    """Has this one model's `get_rope_index` give vLLM's positions, if it numbers frames by their times."""
    base = getattr(model, "base_model", model)
    own = getattr(base, "get_rope_index", None)
    if inspect.ismethod(own) and {"mm_token_type_ids", "second_per_grid_ts"} <= set(inspect.signature(own).parameters):
        vars(base)["get_rope_index"] = _TimedRopeIndex(base)


class _TimedRopeIndex:
    """Stands in for Qwen2.5-VL's `get_rope_index`, which `forward`, `generate` and AutoModel's packing all call.

    transformers 5.5 multiplies an image's place in the row by `tokens_per_second`. Later releases round a frame's
    seconds down, or start the text after a video before the video's last time.
    """

    def __init__(self, model: nn.Module) -> None:
        self.__self__ = model  # AutoModel's packing finds the config here
        # One image between two tokens of text shows whether images need us, so most batches cost no read of the device.
        merge = number(model.config, "vision_config.spatial_merge_size")
        types, grid = torch.tensor([[0, 1, 0]], device="cpu"), torch.tensor([[1, merge, merge]], device="cpu")
        own, _ = self.__wrapped__(torch.zeros_like(types), mm_token_type_ids=types, image_grid_thw=grid)
        self._places_images = own[0, 0].tolist() == [0, 1, 2]

    @property
    def __wrapped__(self) -> MethodType:
        """The model's own method. AutoModel's packing picks the arguments by its signature."""
        return MethodType(inspect.getattr_static(type(self.__self__), "get_rope_index"), self.__self__)

    @torch.compiler.disable
    def __call__(self, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        own, deltas = self.__wrapped__(*args, **kwargs)
        if not hook.installed() or QwenVL.name in settings.families_off():
            return own, deltas
        with reporting.guard("forward"):
            arguments = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
            if self._places_images and arguments.get("video_grid_thw") is None:
                return own, deltas
            made = _timed_positions(self.__self__.config, arguments, own)
            if made is not None and settings.reporting():
                reporting.would("repair", "forward", "positions", "transformers gives images or video the wrong times")
            elif made is not None:
                # A row's delta is how far its last position is ahead of its length.
                return made, deltas + (made.amax(dim=(0, 2)) - own.amax(dim=(0, 2)))[:, None]
        return own, deltas


def _timed_positions(config: object, arguments: Mapping[str, Any], own: Tensor) -> Tensor | None:
    """vLLM's positions for the arguments of `get_rope_index`, or None if the model's `own` are the same."""
    names = ("mm_token_type_ids", "attention_mask", *GRIDS.values())
    given = {name: torch.as_tensor(arguments[name]) for name in names if arguments.get(name) is not None}
    host = Reading().ask(given | {"own": own})()
    types = host["mm_token_type_ids"].reshape(-1)
    kept = host.get("attention_mask", np.ones_like(types)).reshape(-1) != 0
    merge, rate = (
        number(config, "vision_config.spatial_merge_size"),
        value_at(config, "vision_config.tokens_per_second"),
    )
    pictures = []
    for kind, name in enumerate(GRIDS.values(), 1):  # as `mm_token_type_ids` numbers them
        slots, grids = np.flatnonzero((types == kind) & kept), host.get(name, np.empty(0)).tolist()
        seconds = [1.0] * len(grids)
        if name == "video_grid_thw" and arguments.get("second_per_grid_ts") is not None:
            seconds = list(map(float, arguments["second_per_grid_ts"]))
        for (frames, height, width), step in zip(grids, seconds, strict=False):
            offsets = offsets_of(height // merge, width // merge, frames, step * rate)
            taken, slots = np.split(slots, [offsets.shape[1]])
            if len(taken):  # a dummy image has a grid and no slots
                pictures.append((taken, offsets))
    made = positions(pictures, kept, np.arange(0, kept.size, own.shape[-1])).reshape(own.shape)
    return None if np.array_equal(made, host["own"]) else upload(made, own.device).to(own.dtype)


def _refuse(why: str) -> NoReturn:
    summary = f"This batch's images or video have the positions of text, which cannot be repaired here: {why}."
    raise AlignmentError(summary, cause=TEXT_POSITIONS)


def _as_axes(given: object, ids: Tensor) -> Tensor | None:
    """Positions of one axis, of three, or of the text's and those three, as [axes, tokens]. None for any other."""
    if not is_plain(given):
        return None
    if is_like(given, ids):
        return given.reshape(1, -1)
    if given.shape == (1, ids.shape[-1]):  # one numbering for all rows
        return given.expand(ids.shape).reshape(1, -1)
    if given.shape[:1] in ((3,), (4,)) and is_like(given[-1], ids):
        return given.reshape(len(given), -1)
    return None


def _counts_as_text(axes: np.ndarray, slots: np.ndarray) -> bool:
    """Whether all axes step on by one from some slot to the next. Within a picture they never do."""
    return bool(((np.diff(axes[-3:]) == 1).all(axis=0) & slots[1:] & slots[:-1]).any())


def _placeholder(config: object, grid: str) -> int:
    kind = grid.partition("_")[0]
    return number(config, f"{kind}_token_id", f"{kind}_token_index")


def _pictures(config: object, name: str, slots: np.ndarray, host: Mapping[str, np.ndarray]) -> list[Picture]:
    """One for each image or frame of the grid `name`."""
    if not len(slots):  # a dummy image
        return []
    timed = value_at(config, "vision_config.tokens_per_second") or value_at(config, "audio_config")
    if name == GRIDS["pixel_values_videos"] and timed:
        _refuse("this model numbers a video's frames by their times")
    merge, grids = number(config, "vision_config.spatial_merge_size"), shaped(host, name, None, 3).tolist()
    shapes = [(height // merge, width // merge) for frames, height, width in grids for _ in range(frames)]
    ends = np.cumsum([height * width for height, width in shapes], dtype=np.int64)
    if len(slots) != ends.max(initial=0):  # the model compares these totals too, and raises
        raise UnknownForm(f"its placeholders are not those of `{name}`, so it has no 3-D positions")
    return list(zip(np.split(slots, ends[:-1]), [offsets_of(*shape) for shape in shapes], strict=True))


def _documents(
    host: Mapping[str, np.ndarray], starts: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the flattened tokens are not padding, and where rows and documents start."""
    numbered = [host[name].reshape(-1) for name in _NUMBERED if name in host]
    kept = np.ones(np.prod(shape), dtype=bool)
    found = [np.arange(0, kept.size, shape[-1])]
    if all((numbers == 1).all() for numbers in numbered):
        found.append(starts)  # beside a mask that says more, offsets count only the tokens that are not padding
    for numbers in numbered:
        real = np.flatnonzero(numbers)
        found.append(real[1:][np.diff(numbers[real]) != 0])
        kept &= numbers != 0
    if "axes" in host:
        real = np.flatnonzero(kept)
        found.append(real[1:][np.diff(host["axes"][0, real]) < 0])
    return kept, np.unique(np.concatenate(found))


def offsets_of(height: int, width: int, frames: int = 1, interval: float = 1.0) -> np.ndarray:
    """The offsets of a grid of features whose frames are `interval` positions apart."""
    offsets = np.indices((frames, height, width)).reshape(3, -1)
    offsets[0] = offsets[0] * interval  # rounds down
    return offsets


def positions(pictures: list[Picture], kept: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Time, height and width for each token, as [3, tokens].

    A picture's tokens spread over the three axes from where it stands, and the text goes on after its longest side.
    Each document counts from 0. Tokens that are not `kept` count for nothing and get 0, as a dummy image's do.
    """
    steps, offsets = np.ones(kept.size, dtype=np.int64), np.zeros((3, kept.size), dtype=np.int64)
    for slots, spread in pictures:
        offsets[:, slots] = spread
        steps[slots] = 0
        steps[slots[-1:]] = spread.max() + 1
    steps *= kept
    counted = np.cumsum(steps) - steps
    counted -= np.repeat(counted[starts], np.diff(starts, append=kept.size))
    return (counted + offsets) * kept
