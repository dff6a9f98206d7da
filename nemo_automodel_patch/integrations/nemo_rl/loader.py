"""Wraps NeMo-RL's data processors, so that a prompt's ids are those that vLLM will give its media."""

import copy
import functools
import importlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ... import reporting, settings
from ...activation.edits import Edits
from ...activation.wrapping import Call, Handler, required, wrap
from ...core.causes import PROCESSED_DIFFERENTLY
from ...core.runs import Tokens, find_runs
from ...families.family import Family
from ...families.registry import family_named
from ...media.image import sources
from ...media.image.geometry import plan
from ...media.pixels import padded
from ...media.sound import sources as sounds
from ...media.sound.geometry import SoundHeader, SoundSettings, plan_sound
from ..served import is_served, padded_sounds, with_served_pictures
from .batches import Message, can_patchify, is_packed
from .job import Job, Processor, family_of
from .sources import carry

Datum = dict[str, Any]
_PICTURES = "_nemo_automodel_patch_pictures"  # on one sample's copy of the processor
_UNLIMITED = 2**30  # a context that shrinks nothing, so that NeMo-RL masks a prompt that fits only once shrunk


def install(module: ModuleType, edits: Edits) -> None:
    def wrap_processor(name: str, handler: Handler, needs: str) -> None:
        original = required(module, name)
        wrap(edits, module, name, handler, needs, report=handler)
        for key, function in getattr(module, "PROCESSOR_REGISTRY", {}).items():  # where recipes find it
            if function is original:
                edits.set_item(module.PROCESSOR_REGISTRY, key, getattr(module, name))

    wrap_processor("vlm_hf_data_processor", _for_rollouts, "processor")
    if hasattr(module, "sft_processor"):
        wrap_processor("sft_processor", _for_fine_tuning, "datum_dict tokenizer")


class _Pictures:
    """One sample's images as vLLM takes them: rotated by their EXIF tag, and over white where they are transparent."""

    def __init__(self) -> None:
        self.taken: list[Image.Image] = []
        self.repairs: dict[tuple[str, int], str] = {}

    def take(self, image: Image.Image, own: Image.Image) -> Image.Image:
        """Returns what the processor must get, given vLLM's `image` and the processor's `own` decoding of its file."""
        self.taken.append(sources.as_vllm_takes(image))
        if sources.shows_as_stored(self.taken[-1], own):
            return own
        self.repairs["image", len(self.taken) - 1] = PROCESSED_DIFFERENTLY.code
        return own if settings.reporting() else self.taken[-1]


def _for_rollouts(call: Call) -> Datum:
    job, original = Job.current(), call["processor"]
    family = job.family
    if family is None or not job.route.repairs or (family.strict and not job.protected_family(original)):
        return call()
    pictures = _Pictures()
    call["processor"] = processor = copy.copy(original)  # no proxy, since NeMo-RL knows a processor by its class
    if family.strict:
        processor.__class__ = _with_vllms_pictures(cast(type, type(original)))
        setattr(processor, _PICTURES, pictures)
        rate = getattr(processor, "audio_sampling_rate", None)
        if rate and job.route.takes_sound and not settings.reporting() and not hasattr(processor, "feature_extractor"):
            # The released processor has none, and NeMo-RL asks it only for the rate.
            processor.feature_extractor = SimpleNamespace(sampling_rate=rate, model_input_names=[])
    else:
        processor.apply_chat_template = functools.partial(_apply_chat_template, original, pictures)
    with padded_sounds(family, processor):
        datum = call()

    message = datum["message_log"][0]
    carry(message, {"repairs": pictures.repairs})
    if settings.reporting():
        return datum
    if family.strict:
        _count_sounds(datum, family, job)
        for value in filter(is_packed, message.values()):  # the prompt's rollouts then share its pixels
            value.enable_deduplication()
    else:  # vLLM's releases disagree about an RGB file's transparent colour, so it gets pictures that have none
        later = datum.get("vllm_multi_modal_data")
        holder, key = (datum, "vllm_images") if later is None else (later, "image")
        if holder.get(key) and pictures.taken:
            holder[key] = pictures.taken if isinstance(holder[key], list) else pictures.taken[0]
    return datum


def _apply_chat_template(processor: Processor, pictures: _Pictures, messages: list[Message], **options: Any) -> object:
    """A checked family's processor gets the dataset's own values here, and decodes them with another library."""
    resolve = importlib.import_module("nemo_rl.data.multimodal_utils").resolve_to_image
    with reporting.guard("apply_chat_template"):
        replaced = copy.copy(messages)
        for index, message in enumerate(messages):
            if not options.get("tokenize") or not isinstance(message["content"], list):
                continue
            replaced[index] = message | {"content": [dict(part) for part in message["content"]]}
            for part in replaced[index]["content"]:
                if isinstance(part.get("image"), str | Image.Image):
                    own = _as_image(processor.image_processor.fetch_images(part["image"]))
                    part["image"] = pictures.take(resolve(part["image"]), own)
        if not settings.reporting():
            messages = replaced
    return processor.apply_chat_template(messages, **options)


def _as_image(decoded: Image.Image | Tensor) -> Image.Image:
    if not isinstance(decoded, Tensor):
        return decoded
    # The values of a 16-bit file wrap around here, so it differs from vLLM's picture and is replaced.
    return Image.fromarray(decoded.movedim(-3, -1).numpy().astype(np.uint8))


@functools.cache
def _with_vllms_pictures(cls: type) -> type:
    """Subclasses a strict family's processor. The subclass keeps the name, by which NeMo-RL recognises it."""

    def process(self: Processor, *, images: Sequence[Image.Image] | None = None, **options: Any) -> dict[str, Any]:
        stock, job = functools.partial(cls.__call__, self, **options), Job.current()
        if not images or job.images is None or job.family is None:
            return stock(images=images)
        with reporting.guard("vlm_hf_data_processor"):
            images = [getattr(self, _PICTURES).take(image, image) for image in images]
        if settings.reporting():
            return stock(images=images)
        made = stock(images=images) if len(images) == 1 else _of_mixed_sizes(stock, images)
        grids = plan([(image.height, image.width) for image in images], replace(job.images, max_model_len=_UNLIMITED))
        _set_runs(made, "input_ids", job.family.tokens["image"], [grid.tokens for grid in grids])
        return made

    return type(cls.__name__, (cls,), {"__call__": process, "__module__": cls.__module__})


def _of_mixed_sizes(process: Callable[..., Mapping[str, Any]], images: Sequence[Image.Image]) -> dict[str, Any]:
    """Runs a processor on images that it may not be able to stack, and gives them the form that NeMo-RL takes."""
    made = dict(process(images=images, return_tensors=None))
    pixels = made.pop("pixel_values")
    if isinstance(pixels, list):
        tiles = list(map(torch.as_tensor, pixels))
        made.setdefault("imgs_sizes", [tile.shape[1:] for tile in tiles])
        if can_patchify() and len({tile.shape for tile in tiles}) > 1:
            pixels = [tile[None] for tile in tiles]  # later releases refuse padding
        else:
            pixels = padded(tiles)  # the model crops by `imgs_sizes`
    made = {name: torch.as_tensor(np.asarray(value)) for name, value in made.items()}
    return made | {"pixel_values": pixels if isinstance(pixels, list) else torch.as_tensor(pixels)}


def _set_runs(fields: MutableMapping[str, Any], key: str, tokens: Tokens, lengths: list[int]) -> None:
    """Gives the runs in the ids under `key` these lengths, in every field that has a value for each token."""
    ids = fields[key]
    runs = find_runs(ids, tokens, has_media=True)
    if len(runs) != len(lengths) or [run.length for run in runs] == lengths:
        return
    repeats = torch.ones(ids.shape[-1], dtype=torch.int64)
    for run, length in zip(runs, lengths, strict=True):
        repeats[run.start : run.start + run.length] = 0
        repeats[run.start] = length
    for name, value in fields.items():
        if isinstance(value, Tensor) and value.shape == ids.shape:
            fields[name] = value.repeat_interleave(repeats, dim=-1)


def _count_sounds(datum: Datum, family: Family, job: Job) -> None:
    """Gives each sound as many placeholders as vLLM does. The processor may count one more, and never fewer."""
    if not (family.hears and job.route.takes_sound and datum["loss_multiplier"]):
        return
    known = job.sound or SoundSettings()
    for message in datum["message_log"]:
        parts = message["content"] if isinstance(message["content"], list) else []
        found = [part["audio"] for part in parts if part.get("type") == "audio"]
        if found:
            samples = [len(sounds.load(index, sound, known)) for index, sound in enumerate(found)]
            counts = [plan_sound(SoundHeader(length, known.rate), known).tokens for length in samples]
            _set_runs(message, "token_ids", family.tokens["clip"], counts)
            if job.route.generator is None:  # a rollout gets its sources once vLLM has had them
                carry(message, {"sounds": found})
    datum["length"] = sum(len(message["token_ids"]) for message in datum["message_log"])


def _for_fine_tuning(call: Call) -> Datum:
    """Gives a row the media that vLLM will serve, and its index, so that the driver can name it."""
    job, processor = Job.current(), call["tokenizer"]
    family = family_of(processor)
    known = family or family_named(type(processor).__name__, {})
    if is_served(known):
        call["datum_dict"] = with_served_pictures(call["datum_dict"], "messages")
    with padded_sounds(known, processor):
        datum = call()
    if job.family and "idx" in datum:
        carry(datum["message_log"][0], {"index": int(datum["idx"])})
    if family and job.family and not settings.reporting():
        _count_sounds(datum, family, job)
    return datum
