"""The front end of a vLLM server, which is asked over HTTP."""

import json
from typing import Any

from ... import web
from ...errors import redacted
from .front_ends import FrontEnd, Rendered, _messages, decode_item

_SECONDS = 120
_SWITCH_ON = "Fix: start vLLM with `--enable-scale-out`. From 0.30 on, it renders only with that flag."


def front_end(address: str, api_key: str | None) -> FrontEnd:
    """The front end of the server at `address`. Raises `OSError` or `ValueError` if it does not answer."""
    if not address.lower().startswith(("http://", "https://")):
        raise ValueError("a server's address starts with http:// or https://, and this one does not")
    root, mark, query = address.partition("?")
    root = root.rstrip("/").removesuffix("/chat/completions/render").removesuffix("/v1")

    def ask(path: str, body: dict[str, Any] | None = None) -> Any:
        url = f"{root}/v1/{path}{mark}{query}"
        with web.request(url, _SECONDS, body, api_key) as reply:
            if reply.ok:
                return json.loads(reply.content)
            answer = f"{redacted(url)} answered {reply.status_code}: {redacted(reply.text)[:300]!r}"
        is_off = path.endswith("/render") and reply.status_code in (403, 404)
        raise ValueError(f"{answer}\n{_SWITCH_ON}" if is_off else answer)

    model = ask("models")["data"][0]

    def render(modality: str, url: str) -> Rendered:
        reply = ask("chat/completions/render", {"model": model["id"], "messages": _messages(modality, url)})
        (item,), (place,) = (reply["features"][name][modality] for name in ("kwargs_data", "mm_placeholders"))
        ids = reply["token_ids"][place["offset"] : place["offset"] + place["length"]]
        return Rendered(decode_item(0, item, modality), ids, len(ids) - 2)  # the range includes the frame

    return FrontEnd(render, model["max_model_len"])
