"""On the Gym path, puts each image's file on its message in place of pixels. Nothing is decoded here."""

import base64
import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

import torch
from PIL import Image

from ... import settings, web
from ...activation.edits import Edits
from ...activation.wrapping import Call, required, wrap
from ...core import causes
from ...errors import AlignmentError, printable
from ...media.files import is_inline
from . import video
from .batches import FIELDS, MEGATRON_SOUND, PROMPT_SOURCES, SEALS, SLOTS, SOUND, json_tensor, pack
from .job import Job, route_of
from .sources import NO_PIXELS, VERSION, Sources, carry, to_refusal

_SOURCE = "_nemo_automodel_patch_source"  # on an image: its data URL or path, or None if it came opened
_DOWNLOAD_SECONDS = 60


class _Undecoded(Image.Image):
    """An image that is decoded only if someone looks at it."""

    def __init__(self, source: str, decode: Callable[[], Image.Image]) -> None:
        vars(self).update({_SOURCE: source, "_decode": decode})

    def __getattr__(self, name: str) -> object:
        if "_decode" not in vars(self):
            raise AttributeError(name)
        vars(self).update(vars(vars(self).pop("_decode")()))
        return getattr(self, name)


def install(module: ModuleType, edits: Edits) -> None:
    def uses_placeholder(call: Call) -> bool:
        """Every sample passes here, so a patch that does not fit stops the job at its first image."""
        return Job.current().protected_family(call["processor"]) is not None or call()

    def attach(call: Call) -> None:
        _attach(call, module.image_to_data_url)

    wrap(edits, module, "uses_image_placeholder", uses_placeholder, "processor")
    wrap(edits, module, "resolve_to_image", _resolve, "image_path_or_image", report=_resolve)
    wrap(edits, module, "attach_image_model_inputs_to_message", attach, "message images processor", report=attach)
    wrap(edits, module, "extract_multimodal_model_inputs", video.extract, "processed", report=video.extract)
    for name in ("iter_logical_segments", "enable_deduplication"):
        required(required(module, "PackedTensor"), name)
    for name in ("PACKED_MULTIMODAL_FIELDS", "WIRE_MULTIMODAL_FIELDS"):  # later releases refuse any other field
        if hasattr(module, name):
            edits.set(module, name, getattr(module, name) | {*FIELDS, SEALS, SLOTS, *SOUND, *MEGATRON_SOUND})


def install_config(module: ModuleType, edits: Edits) -> None:
    def configure(call: Call) -> object:
        # Gym's actor may start before the policy does, and must know by then whether vLLM generates.
        if call["config"].policy.get("is_vlm"):
            capture = getattr(call["config"], "token_capture", None)  # a section of later releases
            carried = capture.get("enabled") if isinstance(capture, Mapping) else getattr(capture, "enabled", False)
            Job(route_of(call["config"].policy, gym=True, carried=bool(carried))).declare()
        return call()

    wrap(edits, module, "setup_nemo_gym_config", configure, "config", report=configure)


def _resolve(call: Call) -> Image.Image:
    """Remembers where an image comes from, because NeMo-RL's decoding drops the transparency that vLLM sees."""
    source, route = call["image_path_or_image"], Job.current().route
    if not (route.gym and route.repairs):
        return call()
    if not isinstance(source, str):
        vars(source).setdefault(_SOURCE, None)
        return call()
    if source.startswith(("http://", "https://")):  # now, since its content may change
        source = call["image_path_or_image"] = _downloaded(source)
    if not settings.reporting():
        return _Undecoded(source, call)
    image = call()
    vars(image)[_SOURCE] = source
    return image


def _downloaded(url: str) -> str:
    try:
        with web.request(url, _DOWNLOAD_SECONDS) as response:
            response.raise_for_status()
            return "data:;base64," + base64.b64encode(response.content).decode()
    except OSError as error:
        summary = f"{printable(url)[:200]} cannot be downloaded: {printable(error)}."
        raise AlignmentError(summary, cause=causes.NOT_DOWNLOADED) from None


def _attach(call: Call, to_data_url: Callable[[Image.Image], str]) -> None:
    message, job = call["message"], Job.current()
    if not (call["images"] and job.route.gym and job.protected_family(call["processor"])):
        return call()
    # With deduplication, the driver attaches a prompt's images before any rollout has given it ids.
    is_prompt = not len(message["token_ids"])
    if all(_SOURCE in vars(image) for image in call["images"]):
        sources = Sources(images=[_as_sent(image, is_prompt, to_data_url) for image in call["images"]])
    else:
        error = AlignmentError("An image was opened in a way that may lose its transparency.", [], causes.NOT_REPORTED)
        sources = Sources(refusal=to_refusal(error))
    if "expected_num_tokens_per_image" in call.parameters:  # a later release, which masks a misfit itself
        sources["exempt"] = True

    if is_prompt:
        message[PROMPT_SOURCES] = pack(json_tensor({"version": VERSION, **sources})).enable_deduplication()
    else:
        carry(message, sources)
    if settings.reporting():
        return call()
    message["pixel_values"], message["imgs_sizes"] = pack(torch.zeros(NO_PIXELS)), pack(torch.tensor([NO_PIXELS]))
    return None


def _as_sent(image: Image.Image, is_prompt: bool, to_data_url: Callable[[Image.Image], str]) -> str | bytes:
    """Returns the file that the generator gets for an image."""
    source = vars(image)[_SOURCE]
    if source is not None and is_inline(source):
        return source
    if source is None or is_prompt:
        return to_data_url(image)  # NeMo-RL encodes a prompt's local files anew, without EXIF and transparency
    with contextlib.suppress(OSError):  # then only this row is refused, once the driver cannot read it either
        return Path(source.removeprefix("file://")).read_bytes()
    return source
