"""Sends one image, video or sound through vLLM's front end, and generates nothing."""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...errors import UnsupportedUpstreamError
from .engine import PIXELS, tiler_of
from .grids import Tiler

_DTYPES = {name: getattr(torch, name) for name in ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32")}
_BARE_TEMPLATE = "{{ messages[0].content }}"  # vLLM puts the model's placeholder there itself


class Rendered(NamedTuple):
    """One item as vLLM's front end has processed it."""

    fields: Mapping[str, Any]  # those that would go to the engine
    ids: Sequence[int]  # the item's range of the prompt
    tokens: int  # of an image or a sound


class FrontEnd(NamedTuple):
    """A vLLM to send probes to. `render` takes vLLM's name for a modality, and a data URL."""

    render: Callable[[str, str], Rendered]
    max_model_len: int
    pruning_rate: float | None = None  # a server does not say
    tiler: Tiler | None = None  # what sizes images at dynamic resolution; a server's is out of reach
    one_grid: bool = False  # what a server says of its tiler


class Reader(NamedTuple):
    """How to learn from vLLM what it does with one modality."""

    name: str  # vLLM's name for the modality
    values: tuple[str, ...]  # the fields of a processed item that may hold its values
    configured: Callable[[Any], Any]  # the settings that an engine's `model_config` states
    observe: Callable[[FrontEnd, Any], Any]  # the stated settings, confirmed or corrected by probes
    # The record's entry, from an item's index and fields, the processor's `inputs`, and the processor's `info`.
    capture: Callable[[int, Mapping[str, Any], Any, Any], Any]


def first_match(what: str, why: str, matches: Callable[[Any], bool], options: Iterable[Any]) -> Any:
    """The first of `options` that `matches` what vLLM made of a probe. If none does, `cannot_reproduce` says `why`."""
    for settings in options:
        try:
            if matches(settings):
                return settings
        except ImportError as error:  # it may be the very library that this vLLM uses
            why += f" ({error})" * (str(error) not in why)
    cannot_reproduce(what, why)


def cannot_reproduce(what: str, why: str) -> NoReturn:
    raise UnsupportedUpstreamError(f"nemo-automodel-patch cannot reproduce this vLLM's {what}: {why}.")


def data_url(media_type: str, file: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def as_rounded(pixels: Tensor) -> Tensor:
    """`pixels` in bfloat16 if that holds them exactly, so that they are compared at the precision they were made in.

    vLLM's processor rounds to the dtype in the checkpoint's config, even for an engine that runs in float32.
    """
    return pixels.bfloat16() if torch.equal(pixels.bfloat16().to(pixels.dtype), pixels) else pixels


def of_engine(llm: Any) -> FrontEnd:
    """The front end of an `LLM` or an `AsyncLLM` in this process."""
    from vllm.renderers import ChatParams

    config = llm.model_config.get_multimodal_config()
    params = ChatParams(
        chat_template=_BARE_TEMPLATE, chat_template_content_format="string", media_io_kwargs=config.media_io_kwargs
    )

    def render(modality: str, url: str) -> Rendered:
        # The engine mirrors the front end's cache, so an item that it never receives must stay out of that cache.
        _, (prompt,) = llm.renderer.render_chat([_messages(modality, url)], params, skip_mm_cache=True)
        (item,), (place,) = prompt["mm_kwargs"][modality], prompt["mm_placeholders"][modality]
        ids = prompt["prompt_token_ids"][place.offset : place.offset + place.length]
        return Rendered(item.get_data(), ids, place.get_num_embeds())

    return FrontEnd(render, llm.model_config.max_model_len, config.video_pruning_rate, tiler_of(llm.renderer))


def _messages(modality: str, url: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": f"{modality}_url", f"{modality}_url": {"url": url}}]}]


def decode_item(index: int, item: str | None, modality: str = "image") -> dict[str, Any]:
    """Decodes one item of a render reply's `kwargs_data` into its fields. Raises `ValueError` if it is damaged."""
    try:
        import msgpack
    except ImportError:
        raise ImportError("reading a render reply needs msgpack: install nemo-automodel-patch[render]") from None
    try:
        packed = msgpack.unpackb(base64.b64decode(item), strict_map_key=False) if item else {}
        fields = {name: _value(field["data"]) for name, field in packed.items()}
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{modality} {index} of the reply is damaged: {type(error).__name__}: {error}") from None
    if not fields or (modality == "image" and PIXELS not in fields):
        raise ValueError(
            f"the reply holds no pixels for {modality} {index}: the server left them in its cache, sent a reference, "
            "or resizes on the GPU"
        )
    return fields


def _value(data: Any) -> Any:
    """A tensor is [dtype, shape, bytes]; anything else is a number or a list."""
    if not isinstance(data, list):
        return data
    if data and isinstance(data[0], str):
        dtype, shape, raw = data
        return torch.frombuffer(bytearray(raw.data), dtype=_DTYPES[dtype]).reshape(shape)
    return list(map(_value, data))
