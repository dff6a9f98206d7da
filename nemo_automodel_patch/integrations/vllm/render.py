"""Reads the reply of vLLM's `/v1/chat/completions/render`, without vLLM."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import redacted
from ...media.files import listed
from ...media.image import sources
from ...media.image.settings import ImageSettings
from ...media.pixels import padded
from ...record.record import Record
from ...rollout.batches import ImageBatch
from .front_ends import decode_item
from .images import read_item


def read_render_reply(
    reply: Mapping[str, Any] | str | bytes, settings: ImageSettings, images: Iterable[sources.Source] | None = None
) -> ImageBatch:
    """The pixels that the server made of a request's images, and their record.

    Args:
        reply: the endpoint's JSON, parsed or not. One that is damaged, or holds no pixels, raises `ValueError`.
        images: the request's images. The reply holds no source, so these give the digests. Tiled images need them.
    """
    content = reply if isinstance(reply, Mapping) else json.loads(reply)
    if not isinstance(content, Mapping) or "token_ids" not in content:
        start = redacted(str(content))[:200]
        raise ValueError(f"this is not a reply of vLLM's render endpoint, which has `token_ids`: {start}")
    features = content.get("features") or {}
    places = features.get("mm_placeholders", {}).get("image", [])
    encoded = (features.get("kwargs_data") or {}).get("image") or [None] * len(places)
    given = None if images is None else listed(images)
    if len(encoded) != len(places) or (given is not None and len(given) != len(places)):
        raise ValueError(f"the reply has placeholders for {len(places)} images, not {len(given or encoded)}")

    entries, pixels = [], []
    for index, (item, place) in enumerate(zip(encoded, places, strict=True)):
        fields = decode_item(index, item)
        picture = None if given is None else sources.load(index, given[index], settings)
        if settings.dynamic != ("imgs_sizes" in fields):
            raise ValueError(f"the server and the settings disagree on tiling: pass dynamic={not settings.dynamic}")
        entry, tiles = read_item(index, fields, settings, picture)
        if entry.grid.tokens != place["length"] - 2:  # the range includes the two tokens of the frame
            raise ValueError(
                f"image {index} has {place['length'] - 2} placeholders in the reply, but with these settings its "
                f"pixels give {entry.grid.tokens}"
            )
        assert tiles is not None
        entries.append(dataclasses.replace(entry, sealed=True))  # these very pixels go to the learner
        pixels.append(tiles)
    return ImageBatch(padded([tile for tiles in pixels for tile in tiles]), Record(entries))
