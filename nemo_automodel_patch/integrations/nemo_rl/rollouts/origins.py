"""Remembers where each of Gym's images came from, because `resolve_to_image` drops the transparency that vLLM sees."""

import contextlib
import hashlib
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from PIL import Image

from .... import settings, web
from ....activation.edits import Edits
from ....activation.wrapping import Call, Proxy, wrap
from ....media.files import is_inline, is_remote
from ....media.image import sources
from ....media.image.sources import Source
from ..job import Job
from . import cache

_ORIGIN = "_nemo_automodel_patch_origin"  # on an image: its data URL, path or downloaded bytes, or None
_DIGEST = "_nemo_automodel_patch_digest"
_DOWNLOAD_SECONDS = 60
_KEEP_EXIF = ("JPEG", "PNG", "WEBP")  # formats whose orientation outlives NeMo-RL's conversion to RGB

_downloads: ContextVar[list[Any] | None] = ContextVar("downloads", default=None)


@dataclass(frozen=True)
class Origin:
    """One image as the generator receives it. Copies of a message share it, and pickling leaves `decoded` out.

    Attributes:
        decoded: NeMo-RL's own decoding, if that has lost nothing.
        seen: whether it was seen being opened. If not, it may have lost its transparency.
    """

    content: Source
    decoded: Image.Image | None = None
    seen: bool = True

    @property
    def source(self) -> Source:
        return self.decoded or self.content

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.content, None, self.seen)


def install(module: ModuleType, edits: Edits) -> None:
    def get(*args: Any, **kwargs: Any) -> Any:
        response, wanted = requests.get(*args, **kwargs), _downloads.get()
        if wanted is not None:
            wanted.append(response)
        return response

    wrap(edits, module, "resolve_to_image", _resolve, "image_path_or_image", report=_resolve)
    requests: Any = getattr(module, "requests", None)
    if requests:
        edits.set(module, "requests", Proxy(requests, get=get))


def _resolve(call: Call) -> Any:
    given, job = call["image_path_or_image"], Job.current()
    if not isinstance(given, str):
        vars(image := call()).setdefault(_ORIGIN, None)
        return image
    caches = job.vision and job.route.gym and settings.host_cache_bytes() and not settings.reporting()
    digest = hashlib.sha256(given.encode()).digest() if caches and is_inline(given) else None
    known, content = digest and cache.get(digest), given
    if known:
        image = known["image"]
    elif is_remote(given):  # its content may change, so it is fetched each time, as on stock
        token = _downloads.set(responses := list[Any]())
        try:
            image = call()
        finally:
            _downloads.reset(token)
        if responses:
            content = responses[-1].content
            digest = hashlib.sha256(content).digest() if caches else None
    else:
        image = call()
        if digest:
            cache.put(digest, {"image": image})
    vars(image).update({_ORIGIN: content, _DIGEST: digest})
    return image


def digests(images: list[Image.Image]) -> tuple[bytes, ...] | None:
    """What names these images' content, or None unless that is known of each."""
    found = tuple(digest for image in images if (digest := getattr(image, _DIGEST, None)))
    return found if len(found) == len(images) else None


def origin_of(module: ModuleType, image: Image.Image, *, before_rollout: bool) -> Origin:
    """Returns the image as the generator receives it. `module` is NeMo-RL's, which opened it."""
    content = getattr(image, _ORIGIN, None)
    if content is None:
        return Origin(image, seen=hasattr(image, _ORIGIN))
    if isinstance(content, str) and is_remote(content):  # NeMo-RL fetched it in another way
        with web.request(content, _DOWNLOAD_SECONDS) as response:
            response.raise_for_status()
            content = response.content
    elif isinstance(content, str) and before_rollout and not is_inline(content):
        # NeMo-RL re-encodes a prompt's local files, so the generator never sees their rotation or transparency.
        return Origin(module.image_to_data_url(image))
    with contextlib.suppress(*sources.UNREADABLE), sources.opened(content) as header:
        if header.format in _KEEP_EXIF and not sources.has_transparency(header, color_key=True):
            return Origin(content, image)
    return Origin(content)
