"""The front end of a vLLM server, which is asked over HTTP."""

import io
import json
from typing import Any

from PIL import Image

from ... import web
from ...errors import redacted
from .engine import ONE_GRID
from .front_ends import FrontEnd, Rendered, _messages, data_url, decode_item

_SECONDS = 120
_PROBE = 64, 64  # pixels
_SWITCH_ON = "Fix: start vLLM with `--enable-scale-out`. From 0.30 on, it renders only with that flag."


class _Server:
    """Raises `OSError` or `ValueError` whenever the server does not answer."""

    def __init__(self, address: str, api_key: str | None) -> None:
        if not address.lower().startswith(("http://", "https://")):
            raise ValueError("a server's address starts with http:// or https://, and this one does not")
        root, mark, query = address.partition("?")
        self._root = root.rstrip("/").removesuffix("/chat/completions/render").removesuffix("/v1")
        self._query, self._api_key = mark + query, api_key
        self.model = self._ask("models")["data"][0]

    def render(self, modality: str, url: str) -> Any:
        return self._ask("chat/completions/render", {"model": self.model["id"], "messages": _messages(modality, url)})

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url = f"{self._root}/v1/{path}{self._query}"
        with web.request(url, _SECONDS, body, self._api_key) as reply:
            if reply.ok:
                return json.loads(reply.content)
            answer = f"{redacted(url)} answered {reply.status_code}: {redacted(reply.text)[:300]!r}"
        is_off = path.endswith("/render") and reply.status_code in (403, 404)
        raise ValueError(f"{answer}\n{_SWITCH_ON}" if is_off else answer)


def front_end(address: str, api_key: str | None) -> FrontEnd:
    """The front end of the server at `address`. Raises `OSError` or `ValueError` if it does not answer."""
    server = _Server(address, api_key)

    def render(modality: str, url: str) -> Rendered:
        reply = server.render(modality, url)
        (item,), (place,) = (reply["features"][name][modality] for name in ("kwargs_data", "mm_placeholders"))
        ids = reply["token_ids"][place["offset"] : place["offset"] + place["length"]]
        return Rendered(decode_item(0, item, modality), ids, len(ids) - 2)  # the range includes the frame

    return FrontEnd(render, server.model["max_model_len"], one_grid=server.model.get(ONE_GRID, False))


def honours_color_key(address: str, api_key: str | None) -> bool:
    """Whether a server of any family takes a PNG's transparent colour for transparent.

    Raises `ValueError` unless it is seen to lay what is transparent over white.
    """
    server = _Server(address, api_key)

    def seen(mode: str, color: str | int, **options: object) -> str | None:
        Image.new(mode, _PROBE, color).save(file := io.BytesIO(), "PNG", **options)
        reply = server.render("image", data_url("image/png", file.getvalue()))
        return reply["features"]["kwargs_data"]["image"][0]

    white = seen("RGB", "white")
    if white is None or seen("RGBA", 0) != white:
        raise ValueError("it is not seen to lay transparent pixels over white")
    return seen("RGB", "black", transparency=(0, 0, 0)) == white
